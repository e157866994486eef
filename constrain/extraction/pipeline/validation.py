"""Validation of an extracted value against the user's schema and validators."""

import typing
from dataclasses import replace
from typing import Any, NamedTuple

import pydantic

from constrain import FinishReason, Generation, InvalidOutput
from constrain.compiler.json_schema.outline import format_json
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.pipeline.annotated_value import AnnotatedValue


class ExtractionResult(NamedTuple):
    generation: Generation
    """If `annotated_value` is None, `generation.error` contains the reason."""
    annotated_value: AnnotatedValue | None = None
    is_context_full: bool = False
    validator_message: str | None = None
    """A validator's error message, which a retry can pass to the model."""


def create_failed_result(generation: Generation, reason: str) -> ExtractionResult:
    return ExtractionResult(
        replace(generation, value=None, error=reason, finish_reason=FinishReason.ERROR)
    )


def validate_result(result: ExtractionResult, constraint: JsonConstraint) -> ExtractionResult:
    """Validate `result` against `constraint`. An invalid value is retained and gets a warning.

    If a validator raises an exception other than a validation error, the result is a failure.
    """
    assert result.annotated_value is not None
    try:
        value, annotated_value, validator_message = _validate_value(
            result.annotated_value, constraint
        )
    except Exception as error:
        return create_failed_result(result.generation, repr(error))
    generation = replace(result.generation, value=value)
    return ExtractionResult(generation, annotated_value, result.is_context_full, validator_message)


def _validate_value(
    annotated_value: AnnotatedValue, constraint: JsonConstraint
) -> tuple[Any, AnnotatedValue, str | None]:
    """Return the typed value, the tree with new warnings, and the message for a retry, if any."""
    text = format_json(annotated_value.value)
    try:
        return constraint.parse(text), annotated_value, None
    except InvalidOutput as error:
        existing_warnings = annotated_value.collect_by_pointer(lambda node: node.warnings)
        validation_errors = constraint.collect_validation_errors(
            annotated_value.value, error
        ).items()
        new_warnings = [
            (pointer, message)
            for pointer, message in validation_errors
            if not pointer or pointer not in existing_warnings
        ]
        # Do not retry a value that the mask forbids, because the model would hallucinate another.
        validator_message = str(error) if constraint.is_valid_under_mask(text) else None
        value = _construct_without_validation(constraint.value_type, annotated_value.value)
        return value, annotated_value.with_warnings_by_pointer(new_warnings), validator_message


def _construct_without_validation(annotation: Any, value: Any) -> Any:
    """Convert `value` to the type `annotation` where possible. Invalid parts remain JSON values."""
    type_arguments = [
        argument for argument in typing.get_args(annotation) if argument is not type(None)
    ]
    is_model = isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel)
    if is_model and isinstance(value, dict):
        fields = {}
        for name, field in annotation.model_fields.items():
            key = field.validation_alias if isinstance(field.validation_alias, str) else name
            if key in value:
                fields[key] = _convert_to_type(field.annotation, value[key])
        return annotation.model_construct(**value | fields)
    if typing.get_origin(annotation) is list and isinstance(value, list):
        return [_convert_to_type(type_arguments[0], item) for item in value]
    return (
        _construct_without_validation(type_arguments[0], value)
        if len(type_arguments) == 1
        else value
    )


def _convert_to_type(annotation: Any, value: Any) -> Any:
    try:
        return pydantic.TypeAdapter(annotation).validate_json(format_json(value))
    except pydantic.ValidationError:
        return _construct_without_validation(annotation, value)
