"""Hooks that apply the current activation to the methods of a `Llama`."""
