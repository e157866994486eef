"""Wraps a scalar return type (number, boolean or string) in an object with one field.

The object is faster to generate than a sentence, and a small model refuses less often when it is
prompted for JSON.
"""

import dataclasses
import functools
import re
from typing import Any

import pydantic

from constrain.compiler.json_schema.normalize.ir import CONTAINER_KINDS
from constrain.constraints.base import MAX_CACHED_CONSTRAINTS, Constraint
from constrain.constraints.conversion import as_constraint
from constrain.constraints.json_schema import JsonConstraint, is_type
from constrain.results import Chunk, Generation

# A remote server can format its JSON with different whitespace.
_WRAPPER_PREFIX = re.compile(r'\s*\{\s*"value"\s*:\s*')


def requires_scalar_wrapper(user_constraint: object, constraint: Constraint) -> bool:
    """Return True for a scalar Python type. A constraint built by the user is never wrapped."""
    if not is_type(user_constraint) or not isinstance(constraint, JsonConstraint):
        return False
    return not any(
        schema.kind in CONTAINER_KINDS for schema in constraint.get_normalized_schemas(())
    )


@functools.lru_cache(MAX_CACHED_CONSTRAINTS)
def wrap_scalar(scalar: Constraint) -> Constraint:
    """Return the constraint for an object whose `value` field has the type of `scalar`."""
    wrapper = as_constraint(pydantic.create_model("Answer", value=(scalar.value_type, ...)))
    # `str` allows any text, so a free answer before it could only mislead the model.
    wrapper.wrapped_scalar = None if scalar.value_type is str else scalar
    return wrapper


def _strip_wrapper_suffix(text: str) -> str:
    return text.rstrip().removesuffix("}").rstrip()


def unwrap_scalar(generation: Generation) -> Generation:
    """Return `generation` with the wrapper removed from its text, value and pointers."""
    return dataclasses.replace(
        generation,
        text=_strip_wrapper_suffix(_WRAPPER_PREFIX.sub("", generation.text, count=1)),
        value=generation.value.value,
        overruled={
            pointer.removeprefix("/value"): probability
            for pointer, probability in generation.overruled.items()
        },
    )


class ChunkUnwrapper:
    """Removes the scalar wrapper from the chunks of one stream."""

    def __init__(self) -> None:
        self._is_prefix_removed = False
        self._buffer = ""

    def unwrap_chunk(self, chunk: Chunk) -> Chunk:
        self._buffer += chunk.text
        prefix_match = None if self._is_prefix_removed else _WRAPPER_PREFIX.match(self._buffer)
        if prefix_match is not None and prefix_match.end() < len(self._buffer):
            self._is_prefix_removed = True
            self._buffer = self._buffer[prefix_match.end() :]
        # Buffer any text that could be the wrapper's closing brace until more arrives.
        text = _strip_wrapper_suffix(self._buffer) if self._is_prefix_removed else ""
        self._buffer = self._buffer[len(text) :]
        partial: Any = (chunk.partial or {}).get("value")
        generation = chunk.generation and unwrap_scalar(chunk.generation)
        return dataclasses.replace(chunk, text=text, partial=partial, generation=generation)
