"""Tracks which activation applies to a call, and propagates activations to threads and tasks."""
