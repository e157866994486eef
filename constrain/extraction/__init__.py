"""Structured extraction from texts, files and tables, built on the decoding engine."""
