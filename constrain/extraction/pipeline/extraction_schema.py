"""The schema for the model's output: the user's schema with converted fields relaxed to strings.

A model that must generate 2018-06-24 for "24/06/2018" starts with "24" and cannot recover, so it
copies dates as strings that are converted afterwards. A number can also be copied as a string.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from constrain import SchemaView
from constrain.compiler.json_schema.outline import format_json
from constrain.compiler.json_schema.parser.dialects import NUMERIC_STRING_KEYWORD, VERBATIM_KEYWORD
from constrain.compiler.json_schema.view import TEMPORAL_FORMATS, find_reachable_views
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.pipeline.annotated_value import get_column_path
from constrain.extraction.pipeline.examples import FewShotExample, find_abstractive_columns
from constrain.utils.json_lexer import JsonPath

VERBATIM_INSTRUCTION = "exactly as the text writes it"
NUMERIC_KINDS = ("number", "integer", "decimal")

_FIELD_CACHE_SIZE = 1024
# With any of these keywords, a field's validity depends on more than its value.
_CONTEXT_DEPENDENT_KEYWORDS = {
    *("not", "if", "dependentSchemas", "dependencies", "dependentRequired", "minProperties"),
    *("patternProperties", "contains", "prefixItems", "$dynamicRef", "$recursiveRef"),
}
_STRING_CONSTRAINT_KEYWORDS = {"enum", "const", "pattern", "format", VERBATIM_KEYWORD}


class ExtractionField(NamedTuple):
    kind: str | None = None
    """See `SchemaView.kind`."""
    is_nullable: bool = False
    requires_conversion: bool = False
    """True if a string in this field is copied text that must be converted."""
    is_extractive: bool = False
    """True if the value should occur in the text, unlike a summary, a label or a count."""
    is_unconstrained_string: bool = False
    """True if the mask allows any string."""
    formats: frozenset[str] = frozenset()
    is_verbatim: bool = False


def _is_simple_union(view: SchemaView) -> bool:
    """Return True if `view` is only a union of its alternatives, with no other applicators."""
    for alternative in view.ways:
        is_intersection = len(alternative.branches("allOf")) > 1 or (
            alternative.ways[1:] and alternative.types
        )
        if (
            alternative.is_boolean
            or is_intersection
            or alternative.keywords.keys() & _CONTEXT_DEPENDENT_KEYWORDS
        ):
            return False
    return all(
        alternative.types or alternative.properties
        for alternative in view.ways
        if not alternative.ways[1:]
    )


def _get_member_views(view: SchemaView) -> list[SchemaView] | None:
    """Return the member views if `view` is one optionally nullable container, or else None."""
    containers = [
        alternative
        for alternative in view.ways
        if alternative.properties or not alternative.ways[1:]
    ]
    containers = [alternative for alternative in containers if alternative.types != ["null"]]
    if len(containers) != 1 or not _is_simple_union(view):
        return None
    (container,) = containers
    unnamed_members = filter(None, (container.items, container.additional_properties))
    return [*container.properties.values(), *unnamed_members]


class ExtractionSchema:
    def __init__(self, constraint: JsonConstraint, examples: list[FewShotExample]) -> None:
        self._constraint = constraint
        self._abstractive_columns = find_abstractive_columns(examples)
        self._converted_views = set(self._find_converted_views())
        self._get_cached_field = functools.lru_cache(_FIELD_CACHE_SIZE)(self._create_field)

        prompt_subschemas = {
            view.pointer: self._create_prompt_subschema(view) for view in self._converted_views
        }
        mask_subschemas = {
            view.pointer: self._create_mask_subschema(view) for view in self._converted_views
        }
        replacements = {
            pointer: subschema for pointer, subschema in prompt_subschemas.items() if subschema
        }
        self.prompt_constraint = (
            constraint.replace_subschemas(replacements) if replacements else constraint
        )
        """The schema that the prompt describes."""
        self.mask_constraint = constraint.replace_subschemas(mask_subschemas)
        """The schema that the mask enforces."""

    def get_field(self, path: JsonPath) -> ExtractionField:
        return self._get_cached_field(get_column_path(path))

    def get_conversion_schema(self, path: JsonPath) -> dict[str, Any]:
        """Return the user's schema for the converted field at `path`, without its bounds."""
        field = self.get_field(path)
        if field.kind in NUMERIC_KINDS:
            return {"type": ["integer" if field.kind == "integer" else "number", "null"]}
        # The time zone is adjusted after the conversion.
        return {"type": ["string", "null"], "format": max(field.formats, key=len)}

    def _create_field(self, column: JsonPath) -> ExtractionField:
        view = self._constraint.view.at(column)
        if view is None:
            return ExtractionField(is_extractive=True)
        keywords = {keyword for alternative in view.ways for keyword in alternative.keywords}
        is_converted = view in self._converted_views
        is_temporal = view.kind in TEMPORAL_FORMATS
        is_abstractive = column in self._abstractive_columns or self._constraint.is_composed_value(
            column
        )
        is_enum = bool(keywords & {"enum", "const"})
        formats = re.findall(
            r'"format": "((?:date|time|duration)[\w-]*)"', self._serialize_enforced_schema(view)
        )
        return ExtractionField(
            kind=view.kind,
            is_nullable="null" in view.all_types,
            requires_conversion=is_converted,
            is_extractive=is_converted if is_temporal else not (is_enum or is_abstractive),
            is_unconstrained_string=(is_converted and is_temporal)
            or (view.kind == "string" and not keywords & _STRING_CONSTRAINT_KEYWORDS),
            formats=frozenset(formats or [str(view.kind)]) if is_temporal else frozenset(),
            is_verbatim=VERBATIM_KEYWORD in keywords,
        )

    def _serialize_enforced_schema(self, view: SchemaView) -> str:
        """Return the enforced subschemas of `view` as JSON, or "" if they are in another file."""
        subschemas = [
            self._constraint.get_enforced_subschema(alternative.pointer)
            for alternative in view.ways
        ]
        return "" if subschemas[0] is None else format_json(subschemas)

    def _is_convertible(self, view: SchemaView) -> bool:
        if view.kind not in (*NUMERIC_KINDS, *TEMPORAL_FORMATS) or not _is_simple_union(view):
            return False
        if any(
            alternative.values is not None or alternative.keywords.get(VERBATIM_KEYWORD)
            for alternative in view.ways
        ):
            return False
        # A union of number and string is numeric only if it comes from Pydantic's Decimal.
        schema_json = self._serialize_enforced_schema(view)
        return (
            NUMERIC_STRING_KEYWORD in schema_json if view.kind == "decimal" else bool(schema_json)
        )

    def _find_converted_views(self) -> Iterator[SchemaView]:
        """Yield the views of the numeric and temporal fields that can be copied and converted."""
        queue = [self._constraint.view]
        visited_views = set(queue)
        convertible_views = []
        shared_views: set[SchemaView] = set()
        for view in queue:
            if self._is_convertible(view):
                convertible_views.append(view)
            elif (members := _get_member_views(view)) is not None:
                queue += [member for member in members if member not in visited_views]
                visited_views.update(members)
            else:
                # A definition that an unconverted subschema also references must not change.
                shared_views |= find_reachable_views(view)
        return (view for view in convertible_views if view not in shared_views)

    def _create_prompt_subschema(self, view: SchemaView) -> dict[str, Any] | None:
        null_types = ["null"] if "null" in view.all_types else []
        if view.kind == "decimal":
            return {"type": ["number", *null_types], "description": view.description}
        if view.kind in NUMERIC_KINDS:
            return None
        type_name = "date and time" if view.kind == "date-time" else view.kind
        description = "; ".join(
            filter(None, [view.description, f"a {type_name}, {VERBATIM_INSTRUCTION}"])
        )
        return {"type": ["string", *null_types], "description": description}

    def _create_mask_subschema(self, view: SchemaView) -> dict[str, Any] | None:
        if view.kind not in ("number", "integer"):
            prompt_subschema = self._create_prompt_subschema(view) or {}
            return {"type": list(dict.fromkeys([*prompt_subschema["type"], "string"]))}
        return {
            "anyOf": [self._constraint.get_enforced_subschema(view.pointer), {"type": "string"}]
        }
