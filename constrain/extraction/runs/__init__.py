"""Extraction runs from input rows to a journal of records: resume, update, retry and scoring."""
