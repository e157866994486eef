"""Converts Python types to JSON Schemas with Pydantic."""

import datetime
from typing import Any

import pydantic

from constrain.compiler.json_schema.parser.pydantic_schemas import (
    BaselineSchemaGenerator,
    ExactSchemaGenerator,
    LenientSchemaGenerator,
)
from constrain.errors import InvalidConstraint


class PythonType:
    """The schemas of a type annotation.

    `schema` is for display, `lenient_schema` for validation, and `exact_schema` for the token mask.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return PythonType, (self.annotation,)

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.creation_date = datetime.date.today()
        """The `exact_schema` of a `PastDate` or a `FutureDate` is valid only on this date."""
        try:
            self.adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(annotation)
            self.schema = self.adapter.json_schema(schema_generator=BaselineSchemaGenerator)
            self.lenient_schema = self.adapter.json_schema(schema_generator=LenientSchemaGenerator)
            self.exact_schema = self.adapter.json_schema(schema_generator=ExactSchemaGenerator)
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            reason = error.message.splitlines()[0]
            raise InvalidConstraint(f"{annotation!r} has no JSON Schema: {reason}") from error
        if "$ref" in self.exact_schema and "$ref" not in self.schema:
            # A validator moved the root to $defs. Inline it, so that the pointers stay equal.
            definition_name = self.exact_schema.pop("$ref").rpartition("/")[2]
            self.exact_schema = self.exact_schema["$defs"].pop(definition_name) | self.exact_schema
