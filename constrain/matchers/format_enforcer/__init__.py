"""Adapters between matchers and lm-format-enforcer parsers."""
