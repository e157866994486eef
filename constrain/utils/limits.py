"""Size and complexity limits for constraints and inputs."""

import sys

MAX_SCHEMA_BYTES = 8 << 20
MAX_GRAMMAR_BYTES = 1 << 20
MAX_NESTING_DEPTH = 200
MAX_COMPILE_STEPS = 1_200_000
COMPILE_STEPS_PER_CHARACTER = 60
"""Added to `MAX_COMPILE_STEPS`, so that a large but simple constraint stays within the budget."""
MAX_IMAGE_PIXELS = 50_000_000
"""The limit for all images of one prompt combined, and for one OCR page."""


def ensure_recursion_limit(nesting_depth: int) -> None:
    """Increase Python's recursion limit if input of `nesting_depth` levels could exceed it."""
    if nesting_depth > 40:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 25 * MAX_NESTING_DEPTH))
