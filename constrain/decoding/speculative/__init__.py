"""Speculative decoding: draft token proposers, and the choice of the draft length."""
