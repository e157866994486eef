"""Constraints for JSON output, built from a JSON Schema or a Python type."""

import copy
import datetime
import functools
import json
import os
import re
import typing
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, overload

import pydantic

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.grammar import Grammar
from constrain.compiler.grammar.step_budget import limit_compile_steps
from constrain.compiler.json_schema import explain, outline, relaxation
from constrain.compiler.json_schema.codegen.compiler import CompiledSchema
from constrain.compiler.json_schema.codegen.layout import JsonLayout, KeyOrder, Whitespace
from constrain.compiler.json_schema.normalize.ir import (
    CONTAINER_KINDS,
    NormalizedSchema,
    get_json_kind,
)
from constrain.compiler.json_schema.parser import conventions, formats, loader
from constrain.compiler.json_schema.parser.dialects import COMPOSED_VALUE_KEYWORD, VERBATIM_KEYWORD
from constrain.compiler.json_schema.parser.document import SchemaDocument
from constrain.compiler.json_schema.parser.python_types import PythonType
from constrain.compiler.json_schema.validator import SchemaValidator
from constrain.compiler.json_schema.view import SchemaView
from constrain.constraints.base import MAX_CACHED_CONSTRAINTS, Constraint
from constrain.errors import InvalidConstraint, InvalidOutput
from constrain.matchers.base import Matcher
from constrain.matchers.llguidance_matcher import CompiledGrammar
from constrain.matchers.validating_matcher import ValidatingMatcher
from constrain.matchers.vocabulary import Vocabulary, get_byte_vocabulary
from constrain.results import Explanation
from constrain.utils import json_lexer
from constrain.utils.caching import BoundedCache
from constrain.utils.json_pointer import format_pointer
from constrain.utils.partial_json import PartialJsonParser, find_current_path

_load_document = functools.lru_cache(MAX_CACHED_CONSTRAINTS)(SchemaDocument)


def _compile_schema(
    document: SchemaDocument, layout: JsonLayout, source: str | None
) -> tuple[CompiledSchema, CompiledGrammar]:
    with limit_compile_steps("schema", document.character_count + len(source or "")):
        compiled_schema = CompiledSchema(SchemaValidator(document, source), layout)
    if compiled_schema.grammar.shortest_match is None:
        raise explain.create_unsatisfiable_error(compiled_schema)
    return compiled_schema, CompiledGrammar(compiled_schema.grammar)


_compile_schema_cached = functools.lru_cache(MAX_CACHED_CONSTRAINTS)(_compile_schema)


class JsonConstraint[T = Any](Constraint[T]):
    """A compiled JSON Schema, and optionally the Python type that its values convert to."""

    is_json = True
    validation_context: Any = None

    def __init__(
        self,
        document: SchemaDocument,
        layout: JsonLayout,
        source: str | None,
        python_type: PythonType | None,
    ) -> None:
        self._schema_document = document
        self.layout = layout
        self._python_type = python_type
        # A source text is rarely reused, so caching it would only evict reusable schemas.
        compile_schema = _compile_schema_cached if source is None else _compile_schema
        self._compiled_schema, self._compiled_grammar = compile_schema(document, layout, source)
        self._validator = self._compiled_schema.validator
        if python_type is not None:
            # Pydantic accepts more variants of these formats than the standard does, and validates
            # them itself.
            checked_formats = formats.SUPPORTED_FORMATS - {
                "date-time",
                "time",
                "duration",
                "uri",
                "email",
            }
            lenient_document = _load_document(loader.serialize_schema(python_type.lenient_schema))
            self._validator = SchemaValidator(lenient_document, source, checked_formats)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self._schema_document, self.layout, self._validator.source, self._python_type)
        return JsonConstraint, arguments, {"reasoning_options": self.reasoning_options}

    def __copy__(self) -> Self:
        # The default implementation uses `__reduce__`, which would recompile the schema.
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    @property
    def schema(self) -> Any:
        return copy.deepcopy(
            self._python_type.schema if self._python_type else self.prompt_document.schema
        )

    @property
    def enforced_schema(self) -> Any:
        """The schema that the mask enforces. For a Python type, it is closer to Pydantic."""
        return self._schema_document.schema if self._python_type else self.schema

    def restrict_to_value(self, text: str) -> JsonConstraint[Any]:
        """Return a constraint that accepts only the JSON value in `text`."""
        value = json.loads(text)
        kind = get_json_kind(value)
        document = _load_document(loader.serialize_schema({"type": kind, "enum": [value]}))
        return JsonConstraint(document, self.layout, None, None)

    @property
    def view(self) -> SchemaView:
        return SchemaView(self.prompt_document.root)

    @functools.cached_property
    def prompt_document(self) -> SchemaDocument:
        """The schema document that prompts show to the model."""
        if self._python_type is None:
            return self._schema_document
        return _load_document(loader.serialize_schema(self._python_type.schema))

    @functools.cached_property
    def verbatim_pointers(self) -> list[str]:
        """The pointers of the subschemas that require a span of the source text."""
        return [
            subschema.pointer
            for subschema in self._schema_document.subschemas
            if subschema.keywords.get(VERBATIM_KEYWORD)
        ]

    @property
    def is_source_missing(self) -> bool:
        return bool(self.verbatim_pointers) and self._validator.source is None

    @functools.cached_property
    def has_size_limits(self) -> bool:  # type: ignore[override]
        container_schemas = (
            normalized_schema
            for normalized_schema in self._compiled_schema.iterate_normalized_schemas()
            if normalized_schema.kind in CONTAINER_KINDS
        )
        return any(
            normalized_schema.min_size or normalized_schema.max_size is not None
            for normalized_schema in container_schemas
        )

    @functools.cached_property
    def has_composed_values(self) -> bool:  # type: ignore[override]
        views = map(SchemaView, self.prompt_document.subschemas)
        return any(view.keywords.get(COMPOSED_VALUE_KEYWORD) for view in views)

    def is_composed_value(self, path: json_lexer.JsonPath) -> bool:
        """Return True if the value at `path`, or an ancestor, is marked as `OwnWords`."""
        if not self.has_composed_values:
            return False
        views = filter(None, (self.view.at(path[:size]) for size in range(len(path) + 1)))
        return any(
            alternative.keywords.get(COMPOSED_VALUE_KEYWORD)
            for view in views
            for alternative in view.ways
        )

    def get_normalized_schemas(self, path: Iterable[str | int]) -> list[NormalizedSchema]:
        return self._compiled_schema.find_normalized_schemas(path)

    def is_verbatim(self, path: Iterable[str | int]) -> bool:
        """Return True if the mask restricts the string at `path` to a span of the source."""
        string_schemas = (
            normalized_schema
            for normalized_schema in self._compiled_schema.find_normalized_schemas(path)
            if normalized_schema.kind == "string"
        )
        nodes = ex.collect_nodes(
            *(
                language
                for normalized_schema in string_schemas
                for language in normalized_schema.languages
            )
        )
        return any(isinstance(node, ex.Substring) for node in nodes)

    @property
    def field_names(self) -> list[str]:
        """The property names that the root object declares."""
        object_schemas = (
            normalized_schema
            for normalized_schema in self._compiled_schema.root.alternatives
            if normalized_schema.kind == "object"
        )
        keys = (
            key
            for normalized_schema in object_schemas
            for members in normalized_schema.members
            for key in members.term_by_key
        )
        return list(dict.fromkeys(map(str, keys)))

    @property
    def schema_identity(self) -> list[Any]:
        """The original schema, followed by the external schemas that it references."""
        return [self.schema, *self._schema_document.external_schemas]

    @property
    def has_file_references(self) -> bool:
        return bool(self._schema_document.external_schemas)

    @property
    def grammar(self) -> Grammar:
        return self._compiled_schema.grammar

    @property
    def min_output_length(self) -> int:
        return len(self._compiled_schema.grammar.shortest_match or "")

    @property
    def value_type(self) -> Any:
        return Any if self._python_type is None else self._python_type.annotation

    def create_partial_parser(self) -> PartialJsonParser:
        return PartialJsonParser(self._requires_complete_value)

    def _requires_complete_value(self, path: json_lexer.JsonPath) -> bool:
        """Return True if a partial string at `path` would be misleading.

        A prefix of an enum member is not a member, and a prefix of a numeric string is a different
        number.
        """
        normalized_schemas = self.get_normalized_schemas(path)
        string_schemas = [
            normalized_schema
            for normalized_schema in normalized_schemas
            if normalized_schema.kind == "string"
        ]
        is_enum = bool(string_schemas) and all(
            normalized_schema.values is not None for normalized_schema in string_schemas
        )
        return is_enum or {normalized_schema.kind for normalized_schema in normalized_schemas} - {
            "null"
        } == {"string", "number"}

    def is_valid(self, text: str) -> bool:
        """Return True if the schema accepts `text`. Python validators are not run."""
        try:
            self._validator.parse_output(text)
        except InvalidOutput:
            return False
        return True

    def collect_validation_errors(
        self, value: Any, error: InvalidOutput | None = None
    ) -> dict[str, str]:
        """Return all validation error messages for the JSON `value`, by pointer.

        Pass the `error` that `parse` raised for `value` to avoid running validators again.
        """
        if error is None:
            try:
                self.parse(outline.format_json(value))
            except InvalidOutput as parse_error:
                return self.collect_validation_errors(value, parse_error)
            return {}
        if isinstance(error.__cause__, pydantic.ValidationError):
            return {
                format_pointer(*detail["loc"]): detail["msg"] for detail in error.__cause__.errors()
            }
        return self._validator.collect_errors(value) or {"": str(error)}

    def is_valid_under_mask(self, text: str) -> bool:
        """Return True if `text` satisfies the enforced schema, ignoring Python validators."""
        return self._compiled_schema.validator.is_valid(
            self._schema_document.root, json.loads(text)
        )

    def bind_source(self, source: str) -> JsonConstraint[T]:
        """Return a constraint whose verbatim fields must be spans of `source`."""
        bound_constraint = JsonConstraint[T](
            self._schema_document, self.layout, source, self._python_type
        )
        return bound_constraint.apply_reasoning_options(*self.reasoning_options)

    def bind_validation_context(self, context: Any) -> Self:
        clone = copy.copy(self)
        clone.validation_context = context
        return clone

    def disable_source_requirement(self) -> JsonConstraint[T]:
        """Return a copy that accepts any string in verbatim fields, for testing a model."""
        clone = copy.copy(self)
        clone.verbatim_pointers = []
        return clone

    def strip_verbatim(self) -> JsonConstraint[Any]:
        """Return the constraint without verbatim keywords, which remote servers do not support."""
        if not self.verbatim_pointers:
            return self

        def remove_verbatim_keyword(value: Any) -> Any:
            if isinstance(value, dict):
                return {
                    key: remove_verbatim_keyword(item)
                    for key, item in value.items()
                    if key != VERBATIM_KEYWORD
                }
            return list(map(remove_verbatim_keyword, value)) if isinstance(value, list) else value

        return self._derive_constraint(
            lambda document: document.apply_transform(remove_verbatim_keyword)
        )

    def get_enforced_subschema(self, pointer: str) -> Any:
        """Return the subschema that the mask enforces at `pointer`, or None."""
        return self._schema_document.find_subschema_contents(pointer)

    def replace_subschemas(self, subschemas: Mapping[str, Any]) -> JsonConstraint[Any]:
        """Return an untyped JSON constraint with `subschemas` substituted at their pointers."""
        return self._derive_constraint(lambda document: document.replace_subschemas(subschemas))

    def relax_schema(self) -> JsonConstraint[Any]:
        """Return an untyped JSON constraint that can omit values missing from one text chunk."""
        return self._derive_constraint(
            lambda document: document.apply_transform(relaxation.relax_schema)
        )

    def _derive_constraint(
        self, transform: Callable[[SchemaDocument], SchemaDocument]
    ) -> JsonConstraint[Any]:
        enforced_document = transform(self._schema_document)
        constraint = JsonConstraint[Any](
            enforced_document, self.layout, self._validator.source, None
        )
        if self.prompt_document is not self._schema_document:
            constraint.prompt_document = transform(self.prompt_document)
        return constraint.apply_reasoning_options(*self.reasoning_options)

    def explain(self) -> Explanation:
        return Explanation(explain.explain_keywords(self._compiled_schema))

    def create_matcher(self, vocabulary: Vocabulary) -> Matcher:
        if self.is_source_missing and vocabulary is not get_byte_vocabulary():
            message = "a verbatim field requires a source text; use extract, or pass source="
            raise InvalidConstraint(message, pointer=self.verbatim_pointers[0])
        if (
            self._python_type is not None
            and self._python_type.creation_date != datetime.date.today()
        ):
            current_constraint = _create_type_constraint(
                self._python_type.annotation, self.layout, self._validator.source
            )
            return current_constraint.instantiate_matcher(vocabulary)
        return self.instantiate_matcher(vocabulary)

    def instantiate_matcher(self, vocabulary: Vocabulary) -> Matcher:
        grammar_matcher = self._compiled_grammar.create_matcher(vocabulary)
        requires_validation = (
            self._compiled_schema.root.has_check_in_subtree or self._compiled_schema.can_repeat_keys
        )
        return (
            ValidatingMatcher(grammar_matcher, self._compiled_schema)
            if requires_validation
            else grammar_matcher
        )

    def can_truncate_value(self, answer: bytes) -> bool:
        ends_in_number = answer.removesuffix(b",")[-1:].isdigit()
        if not (
            ends_in_number or answer.endswith(b'"') or json_lexer.has_unterminated_string(answer)
        ):
            return False
        normalized_schemas = self._compiled_schema.find_normalized_schemas(
            find_current_path(answer)
        )
        return any(
            normalized_schema.kind in ("string", "number") and normalized_schema.values is None
            for normalized_schema in normalized_schemas
        )

    def build_instruction(self) -> str:
        return outline.describe_schema(self.view, self.schema)

    def validate_text(self, text: str) -> Any:
        value = self._validator.parse_output(text)
        if self._python_type is None:
            return value
        try:
            return self._python_type.adapter.validate_json(text, context=self.validation_context)
        except pydantic.ValidationError as error:
            error_messages = (
                f"{format_pointer(*detail['loc']) or '(root)'}: {detail['msg']}"
                for detail in error.errors()
            )
            raise InvalidOutput("; ".join(error_messages), text) from error
        except StopIteration as error:
            # StopIteration would silently end a batch loop, and asyncio cannot propagate it.
            raise RuntimeError("a validator raised StopIteration") from error


_constraint_cache: BoundedCache[JsonConstraint[Any]] = BoundedCache(MAX_CACHED_CONSTRAINTS)


def is_type(value: object) -> bool:
    """Return True if `value` is a class, a generic alias, a `NewType` or a type alias."""
    # On Python 3.14, typing_extensions.TypeAliasType is not typing.TypeAliasType.
    is_named = isinstance(value, typing.NewType) or type(value).__name__ == "TypeAliasType"
    return is_named or isinstance(value, type) or typing.get_origin(value) is not None


def _compute_cache_key(annotation: object) -> Hashable:
    """Return a key that is equal only for structurally identical annotations.

    Annotation equality is unsuitable: it ignores the order of a union and fails on unhashable
    metadata. The cached constraint keeps the annotation alive, so its `id` is never reused.
    """
    origin = typing.get_origin(annotation)
    if origin is not None:
        return (origin, *map(_compute_cache_key, typing.get_args(annotation)))
    if isinstance(annotation, str | int | bytes):
        return repr(annotation)
    return id(annotation)


def _create_type_constraint(
    annotation: object, layout: JsonLayout, source: str | None
) -> JsonConstraint[Any]:
    def build_constraint() -> JsonConstraint[Any]:
        python_type = PythonType(annotation)
        document = _load_document(loader.serialize_schema(python_type.exact_schema))
        return JsonConstraint(document, layout, source, python_type)

    return _constraint_cache.get_or_create(
        (_compute_cache_key(annotation), layout, source, datetime.date.today()), build_constraint
    )


def _read_document(schema: object) -> SchemaDocument:
    if isinstance(schema, os.PathLike):
        # Do not cache this document, because the files that it references can change.
        contents = conventions.unwrap_schema(loader.load_schema_file(Path(schema)))
        return SchemaDocument(loader.serialize_schema(contents), Path(schema))
    if isinstance(schema, str) and re.fullmatch(r"[^{\n]{1,999}\.(json|ya?ml)", schema):
        raise InvalidConstraint(
            f"schema={schema!r} is a str, which is parsed as JSON text; to load a file, pass "
            f"Path({schema!r})"
        )
    if isinstance(schema, str | bytes):
        schema = loader.parse_schema_text(schema)
    return _load_document(loader.serialize_schema(conventions.unwrap_schema(schema)))


class _SchemaOptions(TypedDict, total=False):
    extra_keys: bool
    key_order: KeyOrder
    whitespace: Whitespace
    source: str | None
    after: str | None
    max_reasoning_tokens: int | None


@overload
def json_schema[T](schema: type[T], **options: Unpack[_SchemaOptions]) -> Constraint[T]: ...
@overload
def json_schema(schema: object, **options: Unpack[_SchemaOptions]) -> Constraint[Any]: ...
def json_schema(
    schema: object,
    *,
    extra_keys: bool = False,
    key_order: KeyOrder = "declared",
    whitespace: Whitespace = "spaced",
    source: str | None = None,
    after: str | None = None,
    max_reasoning_tokens: int | None = None,
) -> Constraint[Any]:
    """Create a constraint for JSON that conforms to a JSON Schema or a Python type.

    Args:
        schema: A mapping, JSON text, the `Path` of a JSON or YAML file, or a type that Pydantic
            supports.
        extra_keys: Allow keys that the schema does not declare, unless it forbids them.
        key_order: "declared" for the schema's order, or "any".
        whitespace: "spaced" (the style of `json.dumps`), "compact" or "flexible".
        source: The text from which verbatim fields are copied.
        after: A marker, such as "Answer:". The text before it is unconstrained reasoning.
        max_reasoning_tokens: The token limit for the model's reasoning or the text before `after`.
    """
    layout = JsonLayout(extra_keys, key_order, whitespace)
    if is_type(schema):
        constraint = _create_type_constraint(schema, layout, source)
    else:
        document = _read_document(schema)
        conventions.warn_on_missing_assertions(document.schema)
        constraint = _constraint_cache.get_or_create(
            (document, layout, source), lambda: JsonConstraint(document, layout, source, None)
        )
    return constraint.apply_reasoning_options(after, max_reasoning_tokens)
