"""Renders a schema as a commented JSON outline, which small models follow better than a schema."""

import json
import re
from typing import Any, NamedTuple

from constrain.compiler.json_schema.parser.dialects import COMPOSED_VALUE_KEYWORD, VERBATIM_KEYWORD
from constrain.compiler.json_schema.view import SchemaView

_MAX_RENDERED_SUBSCHEMAS = 2000
# These keywords are omitted or rendered separately, never as a `keyword: value` comment.
_METADATA_KEYWORDS = (
    "$schema",
    "$defs",
    "definitions",
    "$comment",
    "default",
    "title",
    "description",
    COMPOSED_VALUE_KEYWORD,
)
_EMPTY_VALUES_BY_TYPE: dict[str, list[Any]] = {"null": [None], "string": [""], "array": [[]]}

type _Ancestors = tuple[SchemaView, ...]


class Outline(NamedTuple):
    text: str
    comments: list[str]
    """The comments that are not yet rendered in `text`."""
    empty_values: list[Any]
    """Values that contain no information, such as null or "". They can still violate a keyword."""


class _UnrenderableSchema(Exception):
    """The schema cannot be rendered as an outline."""


def format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def create_outline(schema: SchemaView) -> Outline | None:
    """Return the outline of `schema`, or None if JSON Schema is clearer, as for recursion."""
    try:
        outline = _OutlineRenderer().render_schema(schema, "", ())
    except _UnrenderableSchema:
        return None
    text = "".join(f"// {comment}\n" for comment in outline.comments) + outline.text
    # A definition is inlined at each reference, which can make the outline much longer.
    is_too_long = len(text) >= 2 * len(format_json(schema.keywords))
    return None if is_too_long else Outline(text, [], outline.empty_values)


def describe_schema(schema: SchemaView, original_schema: Any) -> str:
    """Return prompt text with the outline of `schema`, or `original_schema` if it has none."""
    if outline := create_outline(schema):
        return f"The JSON must have this form:\n{outline.text}"
    return f"The JSON must follow this schema:\n{format_json(original_schema)}"


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _render_literal(value: Any) -> Outline:
    return Outline(format_json(value), comments=[], empty_values=[None] if value is None else [])


def _join_alternatives(outlines: list[Outline]) -> Outline:
    return Outline(
        " | ".join(outline.text for outline in outlines),
        [comment for outline in outlines for comment in outline.comments],
        [value for outline in outlines for value in outline.empty_values],
    )


def _label_object_branch(outline: Outline, branch: SchemaView) -> Outline:
    """Add the class name and description of `branch`, to distinguish the objects of a union."""
    if not outline.text.startswith("{\n"):
        return outline
    title = (branch.target or branch).keywords.get("title")
    name = title or (branch.target.pointer.rpartition("/")[2] if branch.target else "")
    labels = dict.fromkeys(filter(None, [" ".join(str(name).split()), *outline.comments]))
    comment = f"  // {'; '.join(labels)}" if labels else ""
    return Outline("{" + comment + outline.text[1:], [], outline.empty_values)


class _OutlineRenderer:
    """Renders subschemas. Each method removes the keywords it renders from `pending_keywords`."""

    def __init__(self) -> None:
        self._rendered_count = 0

    def render_schema(self, schema: SchemaView, name: str, ancestors: _Ancestors) -> Outline:
        self._rendered_count += 1
        if (
            schema.is_boolean
            or schema in ancestors
            or self._rendered_count > _MAX_RENDERED_SUBSCHEMAS
        ):
            raise _UnrenderableSchema
        pending_keywords = {
            key: value for key, value in schema.keywords.items() if key not in _METADATA_KEYWORDS
        }
        pending_keywords.pop("$id", None)
        outline = self._render_structure(schema, pending_keywords, name, (*ancestors, schema))
        if re.search(r'"\$(ref|dynamicRef|recursiveRef)"', format_json(pending_keywords)):
            raise _UnrenderableSchema

        comments = []
        title = str(schema.keywords.get("title", ""))
        # Pydantic derives a title from every field name, and such a title is redundant.
        if _normalize_name(title) != _normalize_name(name):
            comments.append(title)
        comments.append(str(schema.keywords.get("description") or ""))
        if pending_keywords.pop(VERBATIM_KEYWORD, False):
            comments.append("copied from the text")
        comments += [f"{key}: {format_json(value)}" for key, value in pending_keywords.items()]
        single_line_comments = [" ".join(comment.split()) for comment in comments if comment]
        return outline._replace(comments=single_line_comments + outline.comments)

    def _render_structure(
        self, schema: SchemaView, pending_keywords: dict[str, Any], name: str, ancestors: _Ancestors
    ) -> Outline:
        if schema.target is not None:
            del pending_keywords["$ref"]
            definition_name = schema.target.pointer.rpartition("/")[2]
            return self.render_schema(schema.target, definition_name, ancestors)
        if schema.values is not None:
            pending_keywords.pop("type", None)
            del pending_keywords["const" if "const" in pending_keywords else "enum"]
            return _join_alternatives([_render_literal(value) for value in schema.values])
        for union_keyword in ("anyOf", "oneOf"):
            if (
                union_keyword in pending_keywords
                and "type" not in pending_keywords
                and "properties" not in pending_keywords
            ):
                del pending_keywords[union_keyword]
                return self._render_union(schema.branches(union_keyword), name, ancestors)
        pending_keywords.pop("type", None)
        type_names = schema.types or ["object" if "properties" in pending_keywords else "any"]
        return _join_alternatives(
            [
                self._render_type(type_name, schema, pending_keywords, ancestors)
                for type_name in type_names
            ]
        )

    def _render_union(
        self, branches: list[SchemaView], name: str, ancestors: _Ancestors
    ) -> Outline:
        outlines = [self.render_schema(branch, name, ancestors) for branch in branches]
        if sum(outline.text.startswith("{\n") for outline in outlines) > 1:
            outlines = [
                _label_object_branch(outline, branch)
                for outline, branch in zip(outlines, branches, strict=True)
            ]
        return _join_alternatives(outlines)

    def _render_type(
        self,
        type_name: str,
        schema: SchemaView,
        pending_keywords: dict[str, Any],
        ancestors: _Ancestors,
    ) -> Outline:
        if type_name == "array" and schema.items is not None and not schema.items.is_boolean:
            del pending_keywords["items"]
            item = self.render_schema(schema.items, "", ancestors)
            return Outline(
                f"[{item.text}, ...]", [f"each: {comment}" for comment in item.comments], [[]]
            )
        if type_name == "object" and schema.properties:
            return self._render_object(schema, pending_keywords, ancestors)
        return Outline(type_name, [], _EMPTY_VALUES_BY_TYPE.get(type_name, []))

    def _render_object(
        self, schema: SchemaView, pending_keywords: dict[str, Any], ancestors: _Ancestors
    ) -> Outline:
        properties = schema.properties
        del pending_keywords["properties"]
        required_keys = pending_keywords.pop("required", [])
        if undeclared_keys := [key for key in required_keys if key not in properties]:
            pending_keywords["required"] = undeclared_keys
        if pending_keywords.get("additionalProperties") is False:
            del pending_keywords["additionalProperties"]

        lines = []
        empty_object = {}
        for position, (key, property_schema) in enumerate(properties.items(), start=1):
            outline = self.render_schema(property_schema, key, ancestors)
            line = f"{format_json(key)}: {outline.text}"
            if position < len(properties):
                line += ","
            comments = outline.comments if key in required_keys else ["optional", *outline.comments]
            if comments:
                line += f"  // {'; '.join(comments)}"
            lines += line.split("\n")
            if outline.empty_values:
                empty_object[key] = (
                    None if None in outline.empty_values else outline.empty_values[0]
                )
        return Outline("\n  ".join(["{", *lines]) + "\n}", [], [empty_object])
