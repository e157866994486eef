"""The unpatched methods of `Llama`. This module does not import llama-cpp-python."""

from collections.abc import Callable
from typing import Any

COMPLETION_METHOD = "_create_completion"
"""The generator method that every public completion and chat method calls."""

ORIGINAL_METHODS: dict[str, Callable[..., Any]] = {}
