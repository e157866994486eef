"""Inference backends. Each heavy library is imported lazily, and only by its own subpackage."""
