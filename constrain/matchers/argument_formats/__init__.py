"""Incremental conversion of tool call arguments from model-specific formats to JSON."""
