"""Relaxes a schema for one chunk of a document, which can omit values that the schema requires."""

from typing import Any

# These keywords can only be evaluated on the merged value of all chunks.
_AGGREGATE_KEYWORDS = (
    *("minItems", "contains", "minContains", "minProperties", "dependentRequired"),
    *("dependentSchemas", "dependencies", "if", "then", "else", "not"),
)
_METADATA_KEYWORDS = ("$schema", "$id", "id", "$defs", "definitions", "title", "description")
_MAX_INLINED_DEFINITIONS = 200
"""A definition is inlined at each reference, which can grow the schema exponentially."""


def relax_schema(schema: Any) -> Any:
    """Return `schema` with nullable fields and possibly empty arrays. Items are not relaxed."""
    return _SchemaRelaxer(schema).relax_subschema(schema, reference_stack=("#",))


class _SchemaRelaxer:
    def __init__(self, root_schema: Any) -> None:
        self._root_schema = root_schema
        self._inlined_count = 0

    def relax_subschema(self, subschema: Any, reference_stack: tuple[str, ...]) -> Any:
        if not isinstance(subschema, dict):
            return subschema
        reference = subschema.get("$ref")
        if reference not in reference_stack and (
            definition := self._try_inline_definition(reference)
        ):
            sibling_keywords = {key: value for key, value in subschema.items() if key != "$ref"}
            return self.relax_subschema(
                definition | sibling_keywords, (*reference_stack, str(reference))
            )

        relaxed_schema = {
            key: value for key, value in subschema.items() if key not in _AGGREGATE_KEYWORDS
        }
        if "properties" in subschema and subschema.get("type", "object") == "object":
            properties = subschema["properties"].items()
            relaxed_schema["properties"] = {
                name: self.relax_subschema(child, reference_stack) for name, child in properties
            }
            return relaxed_schema
        if subschema.get("type") == "array":
            return relaxed_schema
        if subschema.keys() <= {"anyOf", "default", *_METADATA_KEYWORDS} and "anyOf" in subschema:
            branches = [
                self._relax_branch(branch, reference_stack) for branch in subschema["anyOf"]
            ]
            return subschema | {
                "anyOf": branches if {"type": "null"} in branches else [*branches, {"type": "null"}]
            }
        return _make_nullable(subschema)

    def _relax_branch(self, branch: Any, reference_stack: tuple[str, ...]) -> Any:
        is_container = isinstance(branch, dict) and branch.keys() & {"$ref", "properties", "items"}
        return self.relax_subschema(branch, reference_stack) if is_container else branch

    def _try_inline_definition(self, reference: object) -> dict[str, Any] | None:
        """Return the top-level definition at `reference`, and count it against the inlining limit.

        Return None if `reference` points elsewhere or the limit is reached.
        """
        _, _, path = str(reference).partition("#/")
        keyword, _, name = path.partition("/")
        is_local_definition = str(reference).startswith("#/") and keyword in (
            "$defs",
            "definitions",
        )
        definition = self._root_schema.get(keyword, {}).get(name) if is_local_definition else None
        if not isinstance(definition, dict) or self._inlined_count >= _MAX_INLINED_DEFINITIONS:
            return None
        self._inlined_count += 1
        return definition


def _make_nullable(subschema: dict[str, Any]) -> dict[str, Any]:
    type_names = subschema.get("type")
    is_nullable = None in subschema["enum"] if "enum" in subschema else "null" in (type_names or ())
    if is_nullable:
        return subschema
    metadata = {key: value for key, value in subschema.items() if key in _METADATA_KEYWORDS}
    non_null_branch = {
        key: value for key, value in subschema.items() if key not in _METADATA_KEYWORDS
    }
    return metadata | {"anyOf": [non_null_branch, {"type": "null"}]}
