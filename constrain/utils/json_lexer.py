"""A lexer for complete and partial JSON text.

The token mask guarantees valid syntax, so the lexer does not validate it.
"""

import bisect
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

type JsonPath = tuple[str | int, ...]

_SEPARATORS = re.compile(rb"[\s,:]*+")
_TOKEN = re.compile(
    rb"""
      "(?:[^"\\]++|\\.)*+"
    | [\[\]{}]
    | true | false | null
    | [-0-9][-+.0-9eE]*+ (?=[\s,\]}])  # Only the byte after a number shows that it has ended.
    """,
    re.VERBOSE,
)
_COMPLETE_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_STRING_PREFIX = re.compile(
    rb"""
    "(?: [^"\\]++
       | \\[^u]
       | \\u[dD][89abAB]\w\w \\u\w{4}  # Half of a surrogate pair is not yet a character.
       | \\u(?![dD][89abAB])\w{4}
    )*+
    """,
    re.VERBOSE,
)
_PARTIAL_TOKEN = re.compile(rb'|".*|[-0-9][-+.0-9eE]*|t|tr|tru|f|fa|fal|fals|n|nu|nul', re.DOTALL)


class JsonToken(NamedTuple):
    """A bracket, a key or a scalar."""

    text: bytes
    start: int
    end: int


def tokenize_json(data: bytes, start: int = 0) -> tuple[list[JsonToken], int]:
    """Return the complete tokens from offset `start`, and the offset of the partial next token."""
    tokens: list[JsonToken] = []
    while True:
        separator_match = _SEPARATORS.match(data, start)
        assert separator_match is not None
        match = _TOKEN.match(data, separator_match.end())
        if match is None:
            return tokens, separator_match.end()
        tokens.append(JsonToken(match[0], match.start(), match.end()))
        start = match.end()


class JsonLeaf(NamedTuple):
    """A scalar or an empty container, with its path and its byte offsets."""

    path: JsonPath
    value: Any
    start: int
    end: int


def iterate_leaves(data: bytes) -> Iterator[JsonLeaf]:
    """Yield the leaves of the complete JSON text `data`, in order."""
    # The trailing space terminates a top-level number.
    tokens, _ = tokenize_json(data + b" ")
    # The last path segment is None while an object key is expected.
    path: list[Any] = []
    for index, token in enumerate(tokens):
        if token.text in b"[{":
            path.append(0 if token.text == b"[" else None)
            continue
        if token.text in b"]}":
            path.pop()
            previous_token = tokens[index - 1]
            if previous_token.text in b"[{":
                empty_container = json.loads(previous_token.text + token.text)
                yield JsonLeaf(tuple(path), empty_container, previous_token.start, token.end)
        elif path and path[-1] is None:
            path[-1] = json.loads(token.text)
            continue
        else:
            yield JsonLeaf(tuple(path), json.loads(token.text), token.start, token.end)
        if path:
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None


def find_leaf_at_offset(offset: int, text: bytes, json_leaves: list[JsonLeaf]) -> JsonLeaf | None:
    """Return the leaf that a model token at `offset` starts, continues or immediately follows."""
    # The first model token of a value can include leading whitespace.
    value_offset = offset
    while text[value_offset : value_offset + 1].isspace():
        value_offset += 1
    started_leaf_count = bisect.bisect_right(json_leaves, value_offset, key=lambda leaf: leaf.start)
    if not started_leaf_count:
        return None
    leaf = json_leaves[started_leaf_count - 1]
    has_comma = text[leaf.end : leaf.end + 1] == b","
    return leaf if offset <= leaf.end + has_comma else None


def has_unterminated_string(data: bytes) -> bool:
    return b'"' in _COMPLETE_STRING.sub(b"", data)


def get_string_prefix(data: bytes) -> bytes:
    """Return the opening quote and the complete characters of the unterminated string `data`."""
    match = _STRING_PREFIX.match(data.decode(errors="ignore").encode())
    assert match is not None
    return match[0]


def validate_partial_token(partial_token: bytes) -> None:
    if not _PARTIAL_TOKEN.fullmatch(partial_token):
        raise ValueError(
            f"{partial_token[:20].decode(errors='replace')!r} is not a prefix of a JSON token"
        )
