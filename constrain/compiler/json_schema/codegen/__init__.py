"""Generates a grammar from normalized schemas."""
