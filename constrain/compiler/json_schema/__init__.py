"""Compiles a JSON Schema to a grammar and residual checks. Independent of any tokenizer."""
