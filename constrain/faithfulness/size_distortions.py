"""Detects arrays and objects that the mask truncated or padded to satisfy a size limit."""

import bisect
import functools
import json
import operator
import re
from dataclasses import dataclass, field
from typing import Any

from constrain.constraints.json_schema import JsonConstraint
from constrain.faithfulness.steps import DivergentStep
from constrain.results import Spoil
from constrain.utils.json_lexer import JsonLeaf, JsonPath, tokenize_json
from constrain.utils.json_pointer import format_pointer

_STRING_REMAINDER = re.compile(rb'(?:[^"\\]|\\.)*"', re.DOTALL)
_SCALAR_REMAINDER = re.compile(rb"[-+.\w]*")
_DELIMITERS = re.compile(rb"[\s\]}]*,?")


@dataclass
class _Container:
    parent: _Container | None
    path: JsonPath
    is_list: bool
    member_starts: list[int] = field(default_factory=list)


class ContainerSizeChecker:
    """Checks the masked steps of the complete JSON `text` against its containers' size limits."""

    def __init__(self, constraint: JsonConstraint, text: bytes, leaves: list[JsonLeaf]) -> None:
        self._constraint = constraint
        self._text = text
        self._root = json.loads(text)
        self._tokens, _ = tokenize_json(text + b" ")
        self._scalar_starts = [leaf.start for leaf in leaves if leaf.value not in ([], {})]
        self._containers_after_token: list[_Container | None] = []
        self._end_offsets: dict[JsonPath, int] = {}
        self._find_containers()

    def _find_containers(self) -> None:
        container: _Container | None = None
        key: str | None = None
        for token in self._tokens:
            if token.text in b"]}":
                assert container is not None
                self._end_offsets[container.path] = token.end
                container = container.parent
            elif container is not None and not container.is_list and key is None:
                key = json.loads(token.text)
                container.member_starts.append(token.start)
            else:
                path: JsonPath = ()
                if container is not None:
                    path = (*container.path, len(container.member_starts) if key is None else key)
                    if container.is_list:
                        container.member_starts.append(token.start)
                key = None
                if token.text in b"[{":
                    container = _Container(container, path, is_list=token.text == b"[")
            self._containers_after_token.append(container)

    def find_distortion(self, step: DivergentStep) -> Spoil | None:
        offset = step.offset
        index = bisect.bisect_left(self._tokens, offset, key=lambda token: token.start) - 1
        if index < 0 or self._text[self._tokens[index].end : offset].strip():
            # After a comma or a colon, a member must follow.
            return None
        last_token = self._tokens[index]
        is_in_string = last_token.text.startswith(b'"') and offset < last_token.end
        remainder = (_STRING_REMAINDER if is_in_string else _SCALAR_REMAINDER).match(step.piece)
        container = self._containers_after_token[index]
        if (
            remainder is None
            or (remainder[0] and last_token.text in b"[{")
            or not self._is_at_size_limit(container, offset)
        ):
            return None

        # Look past the delimiters, to detect a trailing comma and the text after a line break.
        stop_pattern = re.compile(
            rb".{%d}\s*+(?:[\]}]\s*+)*+,?+\s*+\S" % remainder.end(), re.DOTALL
        )
        continuation = step.get_unconstrained_text(b"", stop_pattern)[remainder.end() :]
        delimiters = _DELIMITERS.match(continuation)
        assert delimiters is not None
        has_next_member = not continuation[delimiters.end() :].lstrip().startswith((b"]", b"}"))
        for delimiter in re.sub(rb"\s", b"", delimiters[0]).decode():
            if container is None or delimiter == ("}" if container.is_list else "]"):
                return None
            if delimiter == ",":
                return self._check_truncation(container, offset) if has_next_member else None
            if distortion := self._check_padding(container, offset):
                return distortion
            container = container.parent
        return None

    def _is_at_size_limit(self, container: _Container | None, offset: int) -> bool:
        """Return True if a size limit forces `container` or an ancestor to end or continue here."""
        while container is not None:
            count = bisect.bisect_left(container.member_starts, offset)
            min_size, max_size = self._get_size_limits(container)
            if count == max_size or (
                count < min_size and self._has_scalar_padding(container, count)
            ):
                return True
            container = container.parent
        return False

    def _get_size_limits(self, container: _Container) -> tuple[int, int | None]:
        kind = "array" if container.is_list else "object"
        schemas = [
            schema
            for schema in self._constraint.get_normalized_schemas(container.path)
            if schema.kind == kind
        ]
        max_sizes = [schema.max_size for schema in schemas if schema.max_size is not None]
        min_size = min((schema.min_size for schema in schemas), default=0)
        return min_size, max(max_sizes) if max_sizes and len(max_sizes) == len(schemas) else None

    def _has_scalar_padding(self, container: _Container, count: int) -> bool:
        """Return True if the members after the first `count` have a scalar, and thus add data."""
        if count >= len(container.member_starts):
            return False
        index = bisect.bisect_left(self._scalar_starts, container.member_starts[count])
        return bool(self._scalar_starts[index : index + 1]) and (
            self._scalar_starts[index] < self._end_offsets[container.path]
        )

    def _get_value(self, container: _Container) -> Any:
        return functools.reduce(operator.getitem, container.path, self._root)

    def _check_truncation(self, container: _Container, offset: int) -> Spoil | None:
        count = bisect.bisect_left(container.member_starts, offset)
        if count != self._get_size_limits(container)[1]:
            return None
        value = self._get_value(container)
        reason = f"the model was writing a further item, but the maximum is {count}"
        return Spoil(format_pointer(*container.path), value, value, reason)

    def _check_padding(self, container: _Container, offset: int) -> Spoil | None:
        count = bisect.bisect_left(container.member_starts, offset)
        min_size, _ = self._get_size_limits(container)
        if count >= min_size or not self._has_scalar_padding(container, count):
            return None
        value = self._get_value(container)
        expected = value[:count] if container.is_list else dict(list(value.items())[:count])
        reason = f"the model had ended after {count} items, but the minimum is {min_size}"
        return Spoil(format_pointer(*container.path), expected, value, reason)
