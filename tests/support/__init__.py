"""Scripted models, servers and sample files that the tests share."""
