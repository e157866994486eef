"""Conversion of prompts and chat messages to tokens."""
