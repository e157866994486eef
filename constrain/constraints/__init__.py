"""Constraint classes and their factory functions."""
