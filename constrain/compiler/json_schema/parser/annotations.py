"""Type annotations that add this library's keywords to a Pydantic schema."""

from typing import Any

from pydantic.json_schema import JsonSchemaValue
from pydantic_core import core_schema

from constrain.compiler.json_schema.parser.dialects import COMPOSED_VALUE_KEYWORD, VERBATIM_KEYWORD


class Verbatim(str):
    """Marks a string field whose value must be a span of the source text.

    Write `name: Verbatim` or `name: Annotated[str, Verbatim]`. The value has the type `str`.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return core_schema.str_schema() if source is cls else handler(source)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> JsonSchemaValue:
        return {**handler(schema), VERBATIM_KEYWORD: True}


class OwnWords:
    """Marks a value that the model composes rather than extracts from the prompt.

    The constraint still restricts such a value, but never raises `SpoiledValue` for it. Write
    `Annotated[str, OwnWords]` for a field, or add `OwnWords` to the bases of a class.
    """

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> JsonSchemaValue:
        return {**handler(schema), COMPOSED_VALUE_KEYWORD: True}
