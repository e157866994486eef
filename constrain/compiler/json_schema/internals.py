"""Access to the private reference resolver of a `jsonschema` validator."""

from typing import Any


def get_resolver(validator: Any) -> Any:
    return validator._resolver
