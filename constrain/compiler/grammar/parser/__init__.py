"""Parsers that translate a regex or a grammar to expressions."""
