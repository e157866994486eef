"""Loads a schema from a Python value, text or a file, and enforces the size limits."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel import yaml
from ruamel.yaml.error import YAMLError

from constrain.errors import InvalidConstraint
from constrain.utils.limits import MAX_NESTING_DEPTH, MAX_SCHEMA_BYTES, ensure_recursion_limit

_BYTES_PER_YAML_NODE = 16
"""The size charged per node. It exceeds the JSON size, because YAML nodes are slow to parse."""
_SCHEMA_MAP_KEYWORDS = frozenset(
    ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
)


def _create_size_error() -> InvalidConstraint:
    return InvalidConstraint(f"the schema is larger than {MAX_SCHEMA_BYTES >> 20} MB", pointer="")


def _create_depth_error() -> InvalidConstraint:
    return InvalidConstraint(
        f"the schema is nested more than {MAX_NESTING_DEPTH} levels deep", pointer=""
    )


def _convert_mapping(value: object) -> dict[Any, Any]:
    """Convert a Mapping for `json.dumps`, which serializes only dict."""
    if not isinstance(value, Mapping):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return dict(value)


def serialize_schema(schema: Any) -> str:
    """Return `schema` as JSON text, which serves as a cache key and as a defensive copy.

    Raises:
        InvalidConstraint: `schema` is not JSON serializable, or exceeds a size or depth limit.
    """
    level_values = [schema]
    estimated_size = 0
    depth = 0
    # Measure breadth-first before serializing: a Python value can be cyclic, and shared references
    # can expand exponentially.
    while containers := [
        value for value in level_values if isinstance(value, Mapping | list | tuple)
    ]:
        depth += 1
        estimated_size += 2 * sum(map(len, containers))
        if depth > 2 * MAX_NESTING_DEPTH + 2:
            raise _create_depth_error()
        if estimated_size > MAX_SCHEMA_BYTES:
            raise _create_size_error()
        level_values = [
            item
            for value in containers
            for item in (value.values() if isinstance(value, Mapping) else value)
        ]
        keys = [key for value in containers if isinstance(value, Mapping) for key in value]
        estimated_size += sum(len(text) for text in (*keys, *level_values) if isinstance(text, str))
        if estimated_size > MAX_SCHEMA_BYTES:
            raise _create_size_error()
    ensure_recursion_limit(depth)
    try:
        text = json.dumps(
            schema,
            ensure_ascii=False,
            allow_nan=False,
            separators=(",", ":"),
            default=_convert_mapping,
        )
    except (TypeError, ValueError) as error:
        raise InvalidConstraint(
            f"the schema is not JSON serializable: {error}", pointer=""
        ) from None
    if len(text.encode(errors="surrogatepass")) > MAX_SCHEMA_BYTES:
        raise _create_size_error()
    if depth > MAX_NESTING_DEPTH and _compute_nesting_depth(schema) > MAX_NESTING_DEPTH:
        raise _create_depth_error()
    return text


def _compute_nesting_depth(value: Any) -> int:
    """Return the subschema depth of `value`. A `properties` map or `allOf` list adds no level."""
    if not isinstance(value, Mapping):
        return (
            max(map(_compute_nesting_depth, value), default=0)
            if isinstance(value, list | tuple)
            else 0
        )
    children = [
        list(item.values()) if key in _SCHEMA_MAP_KEYWORDS and isinstance(item, Mapping) else item
        for key, item in value.items()
    ]
    return 1 + _compute_nesting_depth(children)


def parse_schema_text(text: str | bytes) -> Any:
    if len(text) > MAX_SCHEMA_BYTES:
        raise _create_size_error()
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except json.JSONDecodeError as error:
        reason = f"the schema is not valid JSON: {error.msg}"
        raise InvalidConstraint(reason, line=error.lineno, column=error.colno) from None
    except RecursionError:
        raise _create_depth_error() from None
    except UnicodeDecodeError:
        raise InvalidConstraint("the schema is not UTF-8 or UTF-16; save it as UTF-8") from None


def _estimate_expanded_size(node: yaml.Node, cache: dict[int, float]) -> float:
    """Return the approximate size of `node` in bytes, after expanding aliases and merge keys."""
    if id(node) not in cache:
        # A recursive alias finds this entry, and has infinite size.
        cache[id(node)] = math.inf
        children = node.value if isinstance(node.value, list) else []
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in children for child in pair]
        node_size = _BYTES_PER_YAML_NODE + (0 if children else len(node.value))
        cache[id(node)] = node_size + sum(
            _estimate_expanded_size(child, cache) for child in children
        )
    return cache[id(node)]


def load_schema_file(path: Path) -> Any:
    """Parse the file at `path` as YAML if its suffix is .yaml or .yml, and otherwise as JSON."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SCHEMA_BYTES + 1)
    except OSError as error:
        raise InvalidConstraint(f"cannot read the schema {path}: {error.strerror}") from None
    if path.suffix.lower() not in (".yaml", ".yml") or len(data) > MAX_SCHEMA_BYTES:
        return parse_schema_text(data)
    # In YAML 1.2, unquoted yes and no in an enum are strings, not booleans.
    yaml_loader = yaml.YAML(typ="safe", pure=True)

    class StringTimestampConstructor(yaml_loader.Constructor):  # type: ignore[name-defined,misc]
        pass

    StringTimestampConstructor.add_constructor(
        "tag:yaml.org,2002:timestamp", lambda _, node: node.value
    )
    yaml_loader.Constructor = StringTimestampConstructor
    try:
        root = yaml_loader.compose(data)
        if root is None:
            return None
        if _estimate_expanded_size(root, {}) > MAX_SCHEMA_BYTES:
            raise _create_size_error()
        return yaml_loader.constructor.construct_document(root)
    except RecursionError:
        raise _create_depth_error() from None
    except YAMLError as error:
        error_position = getattr(error, "problem_mark", None)
        raise InvalidConstraint(
            f"the schema is not valid YAML: {getattr(error, 'problem', None) or error}",
            line=error_position and error_position.line + 1,
            column=error_position and error_position.column + 1,
        ) from None
