"""Matchers, which track one output and compute the tokens that can follow it."""
