"""Converts a schema to disjunctive normal form: a union of `NormalizedSchema` objects."""
