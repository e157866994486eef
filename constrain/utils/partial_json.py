"""An incremental parser that returns the value of a JSON prefix, and scans each fragment once."""

import json
from collections.abc import Callable
from typing import Any

from constrain.utils.json_lexer import (
    JsonPath,
    get_string_prefix,
    has_unterminated_string,
    tokenize_json,
    validate_partial_token,
)

_NO_VALUE: Any = object()


class PartialJsonParser:
    """Parses streamed JSON. Returned values share their complete parts and are never mutated."""

    def __init__(self, is_atomic_string: Callable[[JsonPath], bool]) -> None:
        self._is_atomic_string = is_atomic_string
        """Returns True for the path of a string that must be omitted until it is complete."""
        self._buffer = b""
        self._container_stack: list[Any] = []
        """The open lists and dicts, outermost first."""
        self._key_stack: list[str | None] = []
        """The key of the current value in each open container, or None."""
        self._root_value: Any = None
        self._string_prefix = ""
        """The decoded part of the unterminated string, already removed from `_buffer`."""

    def feed_text(self, text: str, is_final: bool = False) -> Any:
        """Append `text`, and return the partial value, or None if no value has started.

        A trailing number is omitted unless `is_final` is true.
        """
        # The trailing space terminates a number.
        data = self._buffer + text.encode() + (b" " if is_final else b"")
        tokens, partial_token_offset = tokenize_json(data)
        for token in tokens:
            self._consume_token(token.text)
        self._buffer = data[partial_token_offset:]
        validate_partial_token(self._buffer)
        if not self._buffer.startswith(b'"'):
            return self._build_snapshot(_NO_VALUE)
        encoded_prefix = get_string_prefix(self._buffer)
        self._string_prefix += json.loads(encoded_prefix + b'"')
        self._buffer = b'"' + self._buffer[len(encoded_prefix) :]
        is_omitted = self._is_key_expected or self._is_atomic_string(self._current_path)
        return self._build_snapshot(_NO_VALUE if is_omitted else self._string_prefix)

    @property
    def _current_path(self) -> JsonPath:
        frames = zip(self._container_stack, self._key_stack, strict=True)
        return tuple(len(container) if key is None else key for container, key in frames)

    @property
    def _is_key_expected(self) -> bool:
        return (
            bool(self._container_stack)
            and isinstance(self._container_stack[-1], dict)
            and self._key_stack[-1] is None
        )

    def _consume_token(self, token: bytes) -> None:
        if token in b"[{":
            self._container_stack.append([] if token == b"[" else {})
            self._key_stack.append(None)
            return
        if token in b"]}":
            if not self._container_stack:
                raise ValueError(f"{token.decode()!r} has no matching opening bracket")
            self._key_stack.pop()
            self._add_value(self._container_stack.pop())
            return
        value = json.loads(token)
        if isinstance(value, str):
            value = self._string_prefix + value
            self._string_prefix = ""
        if not self._is_key_expected:
            self._add_value(value)
        elif isinstance(value, str):
            self._key_stack[-1] = value
        else:
            raise ValueError(f"an object key must be a string, not {token.decode()!r}")

    def _add_value(self, value: Any) -> None:
        if not self._container_stack:
            self._root_value = value
        elif isinstance(self._container_stack[-1], list):
            self._container_stack[-1].append(value)
        else:
            self._container_stack[-1][self._key_stack[-1]] = value
            self._key_stack[-1] = None

    def _build_snapshot(self, value: Any) -> Any:
        """Return the partial `value` nested in shallow copies of the open containers."""
        for container, key in zip(
            reversed(self._container_stack), reversed(self._key_stack), strict=True
        ):
            container_copy = container.copy()
            if value is not _NO_VALUE and isinstance(container_copy, list):
                container_copy.append(value)
            elif value is not _NO_VALUE:
                container_copy[key] = value
            value = container_copy
        return self._root_value if value is _NO_VALUE else value


def parse_partial_json(text: str) -> Any:
    """Return the value of the JSON prefix `text`, or None. An unterminated number is omitted."""
    return PartialJsonParser(lambda _: False).feed_text(text)


def find_current_path(data: bytes) -> JsonPath:
    """Return the path of the last value, complete or partial, in the JSON prefix `data`."""
    parser = PartialJsonParser(lambda _: False)
    value = parser.feed_text(
        data.decode(errors="ignore"), is_final=not has_unterminated_string(data)
    )
    path = []
    while value and isinstance(value, list | dict):
        path.append(next(reversed(value)) if isinstance(value, dict) else len(value) - 1)
        value = value[path[-1]]
    return tuple(path)
