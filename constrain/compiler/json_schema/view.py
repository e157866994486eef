"""A read-only view of a schema, for consumers such as prompts and table columns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from constrain.compiler.json_schema.parser.document import Subschema

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
TEMPORAL_FORMATS = ("date", "time", "date-time", "duration")


@dataclass(frozen=True)
class SchemaView:
    """A read-only subschema of a JSON Schema, with references resolved. See `Constraint.view`.

    The views of a recursive schema form a cyclic graph. Views of the same subschema are equal.
    """

    _subschema: Subschema

    @property
    def pointer(self) -> str:
        """The JSON pointer of this subschema."""
        return self._subschema.pointer

    @property
    def keywords(self) -> Mapping[str, Any]:
        """The original keywords, including annotations. Do not mutate their values."""
        return {} if self.is_boolean else dict(self._subschema.contents)

    @property
    def is_boolean(self) -> bool:
        """True if this subschema is the boolean schema `true` or `false`."""
        return isinstance(self._subschema.contents, bool)

    @property
    def types(self) -> list[str] | None:
        """The type names in `type`, or None if the keyword is absent."""
        type_value = self.keywords.get("type")
        return [type_value] if isinstance(type_value, str) else type_value

    @property
    def values(self) -> list[Any] | None:
        """The values in `const` or `enum`, or None if both keywords are absent."""
        keywords = self.keywords
        return [keywords["const"]] if "const" in keywords else keywords.get("enum")

    @property
    def target(self) -> SchemaView | None:
        """The subschema to which `$ref` resolves, or None if the keyword is absent."""
        return self._get_child("$ref")

    @property
    def properties(self) -> dict[str, SchemaView]:
        """The subschemas in `properties`, by key, in declaration order."""
        subschema_by_key = self._subschema.keywords.get("properties", {})
        return {key: SchemaView(subschema) for key, subschema in subschema_by_key.items()}

    @property
    def additional_properties(self) -> SchemaView | None:
        """The subschema in `additionalProperties`, or None if the keyword is absent."""
        return self._get_child("additionalProperties")

    @property
    def items(self) -> SchemaView | None:
        """The subschema of an array's items, or None unless one subschema applies to all items."""
        return None if "prefixItems" in self.keywords else self._get_child("items")

    def branches(self, keyword: str) -> list[SchemaView]:
        """Return the subschemas in `keyword`, which is "anyOf", "oneOf" or "allOf"."""
        return [SchemaView(subschema) for subschema in self._subschema.keywords.get(keyword, ())]

    @property
    def ways(self) -> list[SchemaView]:
        """This subschema and those reachable through `$ref`, `anyOf`, `oneOf` and `allOf`."""
        visited = {self: None}
        views = [self]
        for view in views:
            branches = [
                branch
                for keyword in ("anyOf", "oneOf", "allOf")
                for branch in view.branches(keyword)
            ]
            for child in filter(None, (view.target, *branches)):
                if child not in visited:
                    visited[child] = None
                    views.append(child)
        return views

    @property
    def all_types(self) -> set[str]:
        """The JSON types that the subschemas in `ways` declare, or that their `values` have."""
        declared_types = {
            name for view in self.ways if view.values is None for name in view.types or ()
        }
        values = (value for view in self.ways for value in view.values or ())
        return declared_types | {_JSON_TYPES.get(type(value), "other") for value in values}

    @property
    def kind(self) -> str | None:
        """The type of the non-null values: a JSON type, "decimal", or a format such as "date".

        None if there is no single type. A decimal is a number that can also be encoded as a string.
        """
        types = self.all_types - {"null"}
        if types == {"integer", "number"}:
            return "number"
        if types == {"number", "string"}:
            return "decimal"
        if types == {"string"}:
            string_views = [view for view in self.ways if "string" in (view.types or ())]
            formats = {
                str(view.keywords.get("format")).removesuffix("-local") for view in string_views
            }
            if len(formats) == 1 and formats <= set(TEMPORAL_FORMATS):
                return formats.pop()
        return types.pop() if len(types) == 1 else None

    @property
    def description(self) -> str:
        """The distinct descriptions of the subschemas in `ways`, joined with semicolons."""
        descriptions = (view.keywords.get("description") for view in self.ways)
        return "; ".join(
            dict.fromkeys(str(description) for description in descriptions if description)
        )

    @property
    def all_properties(self) -> dict[str, SchemaView]:
        """The merged `properties` of the subschemas in `ways`."""
        return {key: child for view in self.ways for key, child in view.properties.items()}

    def at(self, path: Iterable[str | int]) -> SchemaView | None:
        """Return the subschema of the value at `path`, a sequence of keys and indexes, or None."""
        current_view: SchemaView | None = self
        for segment in path:
            if current_view is None:
                break
            if isinstance(segment, int):
                candidates = [view.items for view in current_view.ways]
            else:
                candidates = [current_view.all_properties.get(segment)]
                candidates += [view.additional_properties for view in current_view.ways]
            current_view = next(filter(None, candidates), None)
        return current_view

    def _get_child(self, keyword: str) -> SchemaView | None:
        child = self._subschema.keywords.get(keyword)
        return SchemaView(child) if isinstance(child, Subschema) else None


def find_reachable_views(view: SchemaView) -> set[SchemaView]:
    """Return `view` and every subschema that it contains or references, transitively."""
    subschemas = [view._subschema]  # noqa: SLF001
    visited = set(subschemas)
    for subschema in subschemas:
        unvisited_children = {
            child for keyword in subschema.keywords for child in subschema.get_children(keyword)
        } - visited
        visited |= unvisited_children
        subschemas += unvisited_children
    return set(map(SchemaView, subschemas))
