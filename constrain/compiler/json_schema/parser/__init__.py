"""Loads a schema from text, a file or a Python type, and resolves its references."""
