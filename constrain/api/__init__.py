"""The implementation of the public functions."""
