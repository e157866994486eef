"""The extraction pipeline, which converts one text to one record."""
