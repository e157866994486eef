"""Hashable JSON values."""

import json
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any


def _create_comparison_key(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _create_comparison_key(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_create_comparison_key, value))
    return json.dumps(value).encode() if isinstance(value, bool) else value


@dataclass(frozen=True)
class HashableJson:
    """A JSON value with JSON Schema equality: 1 equals 1.0, but does not equal true."""

    comparison_key: Hashable
    data: Any = field(compare=False)

    @classmethod
    def from_data(cls, data: Any) -> HashableJson:
        return cls(_create_comparison_key(data), data)
