"""Parses regexes and grammars to expressions, and serializes them. Independent of any tokenizer."""
