"""Conversion of tables and directories to input rows. This package uses no language model."""
