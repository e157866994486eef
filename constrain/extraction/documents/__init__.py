"""Readers that convert files to text with word positions. This package uses no language model."""
