"""The syntax of tool call arguments for model families that do not use standard JSON."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple


class ArgumentFormat(NamedTuple):
    """An argument syntax, defined by member templates with `$key` and `$value` placeholders.

    All templates must be identical up to the end of the key.
    """

    member_templates: tuple[str, ...]
    """The templates for a value in JSON or Python literal syntax."""
    terminator: str
    """The text after the last member."""
    raw_member_templates: tuple[str, ...] = ()
    """The templates for a raw string, which has no quotes or escapes."""
    separator: str = ""
    raw_quote: str = ""
    """If set, the delimiter around each string. Strings then have no escapes and keys no quotes."""

    @property
    def raw_string_terminators(self) -> list[bytes]:
        """The tags that end a raw string."""
        terminators = [
            template.partition("$value")[2].strip() for template in self.raw_member_templates
        ]
        return [terminator.encode() for terminator in (*terminators, self.raw_quote) if terminator]

    def serialize_arguments(self, arguments: Mapping[str, Any]) -> str:
        members = [self._serialize_member(key, value) for key, value in arguments.items()]
        return self.separator.join(members) + self.terminator

    def _serialize_member(self, key: str, value: Any) -> str:
        is_raw = isinstance(value, str) and bool(self.raw_member_templates)
        prefix, _, suffix = (
            self.raw_member_templates[-1] if is_raw else self.member_templates[0]
        ).partition("$value")
        return (
            prefix.replace("$key", key)
            + (value if is_raw else self._serialize_value(value))
            + suffix
        )

    def _serialize_value(self, value: Any) -> str:
        if self.raw_quote and isinstance(value, str):
            return self.raw_quote + value + self.raw_quote
        if self.raw_quote and isinstance(value, list):
            return f"[{','.join(map(self._serialize_value, value))}]"
        if self.raw_quote and isinstance(value, dict):
            members = (f"{key}:{self._serialize_value(item)}" for key, item in value.items())
            return f"{{{','.join(members)}}}"
        return json.dumps(value, ensure_ascii=False)
