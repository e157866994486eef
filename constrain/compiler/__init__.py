"""Compiles JSON Schemas, regexes and grammars to the grammar that llguidance runs."""
