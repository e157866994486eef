"""A `jsonschema` validator whose `pattern`, `format` and `multipleOf` agree with the grammar."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import jsonschema
from jsonschema import ValidationError
from referencing.jsonschema import lookup_recursive_ref

from constrain.compiler.json_schema import verbatim
from constrain.compiler.json_schema.internals import get_resolver
from constrain.compiler.json_schema.parser import dialects, formats, patterns
from constrain.compiler.json_schema.parser.dialects import Dialect
from constrain.compiler.json_schema.parser.document import SchemaDocument, Subschema
from constrain.compiler.json_schema.values import HashableJson
from constrain.errors import InvalidOutput
from constrain.utils.json_pointer import format_pointer

type ErrorIterator = Iterator[ValidationError]
_MIN_INDEXED_BRANCHES = 8
"""A union with at least this many branches is indexed by constant, to avoid a linear scan."""


def to_exact_fraction(number: float) -> Fraction:
    """Return the value of the decimal representation of `number`, not its binary approximation."""
    return Fraction(repr(number))


class SchemaValidator:
    """Validates values against `document`. `source` is the text for `x-verbatim` strings."""

    def __init__(
        self,
        document: SchemaDocument,
        source: str | None,
        asserted_formats: frozenset[str] = formats.SUPPORTED_FORMATS,
    ) -> None:
        self.document = document
        self.source = source
        self.asserted_formats = asserted_formats
        # Both caches are keyed by the id of a list, which `document` keeps alive.
        self._enum_cache: dict[int, frozenset[HashableJson]] = {}
        self._branch_index_cache: dict[int, dict[HashableJson | None, list[Any]]] = {}

    def find_first_error(self, subschema: Subschema, value: Any) -> ValidationError | None:
        return next(iter(self._run_validation(subschema, value, max_errors=1)), None)

    def collect_errors(self, value: Any) -> dict[str, str]:
        """Return the validation error messages for `value`, keyed by JSON pointer."""
        errors = self._run_validation(self.document.root, value, max_errors=None)
        best_matches = (jsonschema.exceptions.best_match([error]) for error in errors)
        return {format_pointer(*error.absolute_path): error.message[:300] for error in best_matches}

    def _run_validation(
        self, subschema: Subschema, value: Any, max_errors: int | None
    ) -> list[ValidationError]:
        validator = _get_validator_class(subschema.dialect)(
            subschema.contents, _resolver=subschema.resolver
        )
        token = _current_context.set(_ValidationContext(self))
        try:
            return list(itertools.islice(validator.iter_errors(value), max_errors))
        except BaseException as error:
            # jsonschema's Rust maps panic if the recursion limit is reached inside them.
            if type(error).__name__ == "PanicException" and "RecursionError" in str(error):
                raise RecursionError from None
            raise
        finally:
            _current_context.reset(token)

    def is_valid(self, subschema: Subschema, value: Any) -> bool:
        return self.find_first_error(subschema, value) is None

    def get_enum_values(self, enum: list[Any]) -> frozenset[HashableJson]:
        if id(enum) not in self._enum_cache:
            self._enum_cache[id(enum)] = frozenset(map(HashableJson.from_data, enum))
        return self._enum_cache[id(enum)]

    def select_candidate_branches(self, branches: list[Any], instance: Any) -> list[Any]:
        """Return `branches` without those whose `const` or `enum` excludes `instance`."""
        if id(branches) not in self._branch_index_cache:
            branches_by_constant: dict[HashableJson | None, list[Any]] = {}
            for branch in branches:
                for constant in _get_branch_constants(branch):
                    branches_by_constant.setdefault(constant, []).append(branch)
            self._branch_index_cache[id(branches)] = branches_by_constant
        branches_by_constant = self._branch_index_cache[id(branches)]
        return branches_by_constant.get(
            HashableJson.from_data(instance), []
        ) + branches_by_constant.get(None, [])

    def parse_output(self, text: str) -> Any:
        """Return the value of the JSON `text`. Raise `InvalidOutput` if malformed or invalid."""
        try:
            value = json.loads(
                text,
                parse_constant=_reject_non_json_constant,
                object_pairs_hook=_build_unique_key_dict,
            )
            error = self.find_first_error(self.document.root, value)
        except RecursionError:
            raise InvalidOutput("the output is nested too deeply to validate", text) from None
        except (ValueError, OverflowError) as decode_error:
            raise InvalidOutput(f"the output is not valid JSON: {decode_error}", text) from None
        if error is not None:
            error = jsonschema.exceptions.best_match([error])
            pointer = format_pointer(*error.absolute_path) or "(root)"
            raise InvalidOutput(f"{pointer}: {error.message[:300]}", text)
        return value


def _get_branch_constants(branch: Any) -> set[HashableJson] | list[None]:
    """Return the `const` or `enum` values of `branch`, or `[None]` if it has neither."""
    if not isinstance(branch, dict) or "$ref" in branch or "$schema" in branch:
        return [None]
    if isinstance(branch.get("enum"), list):
        return set(map(HashableJson.from_data, branch["enum"]))
    return {HashableJson.from_data(branch["const"])} if "const" in branch else [None]


def _reject_non_json_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _build_unique_key_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} is repeated")
        members[key] = value
    return members


@dataclass
class _ValidationContext:
    """The state of one validation, for keyword functions, to which jsonschema passes no context."""

    validator: SchemaValidator
    reference_errors: dict[tuple[int, int], tuple[str, list[Any]] | None] = field(
        default_factory=dict
    )


_current_context: ContextVar[_ValidationContext] = ContextVar("constrain_validation")


def _validate_ref(validator: Any, ref: str, instance: Any, _: Any) -> ErrorIterator:
    """Validate `$ref` with memoization, without which a recursive union takes exponential time."""
    context = _current_context.get()
    target = get_resolver(validator).lookup(ref)
    key = (id(target.contents), id(instance))
    if key not in context.reference_errors or context.validator.document.is_dynamic:
        target_validator = validator.evolve(schema=target.contents, _resolver=target.resolver)
        error = next(target_validator.iter_errors(instance), None)
        context.reference_errors[key] = error and (error.message, list(error.path))
    if cached_error := context.reference_errors[key]:
        yield ValidationError(cached_error[0], path=cached_error[1])


def _validate_enum(_: Any, enum: list[Any], instance: Any, __: Any) -> ErrorIterator:
    if HashableJson.from_data(instance) not in _current_context.get().validator.get_enum_values(
        enum
    ):
        yield ValidationError(f"{instance!r} is not one of {enum[:30]!r}")


def _validate_unique_items(_: Any, is_enabled: bool, instance: Any, __: Any) -> ErrorIterator:
    if (
        is_enabled
        and isinstance(instance, list)
        and len(set(map(HashableJson.from_data, instance))) < len(instance)
    ):
        yield ValidationError(f"{instance!r} has non-unique elements")


def _create_union_validator(
    validate_branches: Callable[..., ErrorIterator],
) -> Callable[..., ErrorIterator]:
    def validate_union(
        validator: Any, branches: list[Any], instance: Any, schema: Any
    ) -> ErrorIterator:
        # Draft 4 has no const.
        if len(branches) >= _MIN_INDEXED_BRANCHES and "const" in validator.VALIDATORS:
            branches = _current_context.get().validator.select_candidate_branches(
                branches, instance
            )
        yield from validate_branches(validator, branches, instance, schema)

    return validate_union


def _validate_unevaluated_properties(
    validator: Any, subschema: Any, instance: Any, schema: Any
) -> ErrorIterator:
    """Validate `unevaluatedProperties` with ECMA-262 patterns, where jsonschema uses Python's."""
    if isinstance(instance, dict):
        sibling_keywords = {
            key: value for key, value in schema.items() if key != "unevaluatedProperties"
        }
        evaluated_keys = _find_evaluated_keys(validator, sibling_keywords, instance)
        for key in instance:
            if key not in evaluated_keys:
                if subschema is False:
                    yield ValidationError(f"the property {key!r} is not allowed")
                yield from validator.descend(instance[key], subschema, path=key)


def _find_evaluated_keys(validator: Any, schema: Any, instance: dict[str, Any]) -> set[str]:
    """Return the keys of `instance` that `schema` or a matching in-place subschema evaluates."""
    if not isinstance(schema, dict):
        return set()
    if "additionalProperties" in schema or "unevaluatedProperties" in schema:
        return set(instance)
    keys: set[str] = instance.keys() & schema.get("properties", {}).keys()
    for pattern in schema.get("patternProperties", ()):
        keys |= {key for key in instance if patterns.has_match(pattern, key)}
    for child_validator in _iterate_in_place_validators(validator, schema, instance):
        if child_validator.is_valid(instance):
            keys |= _find_evaluated_keys(child_validator, child_validator.schema, instance)
    return keys


def _iterate_in_place_validators(
    validator: Any, schema: dict[str, Any], instance: dict[str, Any]
) -> Iterator[Any]:
    """Yield a validator for each child of `schema` that applies to `instance` itself."""
    for keyword in schema.keys() & validator.VALIDATORS.keys() & set(dialects.REFERENCE_KEYWORDS):
        if keyword == "$recursiveRef":
            target = lookup_recursive_ref(get_resolver(validator))
        else:
            target = get_resolver(validator).lookup(schema[keyword])
        yield validator.evolve(schema=target.contents, _resolver=target.resolver)
    subschemas = [*schema.get("allOf", ()), *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    subschemas += [
        subschema
        for key, subschema in schema.get("dependentSchemas", {}).items()
        if key in instance
    ]
    if "if" in schema:
        is_condition_met = validator.evolve(schema=schema["if"]).is_valid(instance)
        subschemas += [schema["if"], schema.get("then" if is_condition_met else "else", True)]
    for subschema in subschemas:
        yield validator.evolve(schema=subschema)


def _validate_pattern(_: Any, pattern: str, instance: Any, __: Any) -> ErrorIterator:
    if isinstance(instance, str) and not patterns.has_match(pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _validate_pattern_properties(
    validator: Any, schemas: Any, instance: Any, _: Any
) -> ErrorIterator:
    for key in instance if isinstance(instance, dict) else ():
        for pattern, schema in schemas.items():
            if patterns.has_match(pattern, key):
                yield from validator.descend(instance[key], schema, path=key)


def _validate_additional_properties(
    validator: Any, subschema: Any, instance: Any, schema: Any
) -> ErrorIterator:
    for key in instance if isinstance(instance, dict) else ():
        if key in schema.get("properties", ()):
            continue
        if not any(
            patterns.has_match(pattern, key) for pattern in schema.get("patternProperties", ())
        ):
            if subschema is False:
                yield ValidationError(f"the property {key!r} is not allowed")
            yield from validator.descend(instance[key], subschema, path=key)


def _validate_multiple_of(validator: Any, divisor: float, instance: Any, _: Any) -> ErrorIterator:
    if validator.is_type(instance, "number") and to_exact_fraction(instance) % to_exact_fraction(
        divisor
    ):
        yield ValidationError(f"{instance!r} is not a multiple of {divisor}")


def _validate_format(_: Any, name: str, instance: Any, __: Any) -> ErrorIterator:
    is_applicable = (
        isinstance(instance, str) and name in _current_context.get().validator.asserted_formats
    )
    if is_applicable and not formats.is_valid_string(name, instance):
        yield ValidationError(f"{instance!r} is not a valid {name}")


def _validate_verbatim(_: Any, is_enabled: bool, instance: Any, __: Any) -> ErrorIterator:
    source = _current_context.get().validator.source
    is_applicable = is_enabled and isinstance(instance, str) and source is not None
    if is_applicable and not verbatim.is_verbatim_copy(instance, source or ""):
        yield ValidationError(f"{instance!r} is not a run of whole words in the source text")


def _evolve_validator(self: Any, schema: Any, _resolver: Any = None) -> Any:
    """Replace `Validator.evolve`, which drops custom keywords at `$schema` and can miss `$id`."""
    dialect = dialects.get_declared_dialect(schema) or self.dialect
    if _resolver is None:
        _resolver = self._resolver
        if isinstance(schema, dict):
            _resolver = _resolver.in_subresource(self.dialect.specification.create_resource(schema))
    return _get_validator_class(dialect)(schema, _resolver=_resolver)


@functools.cache
def _get_validator_class(dialect: Dialect) -> Any:
    function_by_keyword: dict[str, Any] = {
        "$ref": _validate_ref,
        "pattern": _validate_pattern,
        "patternProperties": _validate_pattern_properties,
        "additionalProperties": _validate_additional_properties,
        "multipleOf": _validate_multiple_of,
        "format": _validate_format,
        "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
        "enum": _validate_enum,
        "uniqueItems": _validate_unique_items,
        "anyOf": _create_union_validator(dialect.validator_class.VALIDATORS["anyOf"]),
        "oneOf": _create_union_validator(dialect.validator_class.VALIDATORS["oneOf"]),
        dialects.VERBATIM_KEYWORD: _validate_verbatim,
    }
    if "unevaluatedProperties" in dialect.keywords:
        function_by_keyword["unevaluatedProperties"] = _validate_unevaluated_properties
    validator_class: Any = jsonschema.validators.extend(
        dialect.validator_class, function_by_keyword
    )
    validator_class.dialect = dialect
    validator_class.evolve = _evolve_validator
    return validator_class
