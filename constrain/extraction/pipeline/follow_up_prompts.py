"""Follow-up requests that have the model copy or convert a few fields of its output."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from constrain import Generation, json_schema
from constrain.chat.escaping import add_data_delimiters
from constrain.chat.messages import Message, create_message
from constrain.compiler.json_schema.outline import format_json
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.pipeline.extraction_schema import VERBATIM_INSTRUCTION, ExtractionSchema
from constrain.utils.json_lexer import JsonPath
from constrain.utils.json_pointer import format_pointer

_MAX_FIELDS_PER_REQUEST = 16


class FollowUpRequest(NamedTuple):
    messages: list[Message]
    constraint: JsonConstraint
    paths: list[JsonPath]

    def parse_answers(self, generation: Generation) -> dict[JsonPath, Any]:
        """Return the generated values by path, omitting any that the mask altered or completed.

        The omitted fields retain their warnings.
        """
        if generation.error is not None or generation.closed:
            return {}
        return {
            path: generation.value[_format_key(path)]
            for path in self.paths
            if format_pointer(_format_key(path)) not in generation.overruled
        }


def create_copy_request(paths: list[JsonPath], conversation: list[Message]) -> FollowUpRequest:
    """Create a request for verbatim copies of the fields at `paths`.

    `conversation` is still in the KV cache, so only the new message needs a prefill.
    """
    paths = paths[:_MAX_FIELDS_PER_REQUEST]
    instruction = (
        f"Give each of these as a string, {VERBATIM_INSTRUCTION}: "
        f"{format_json(list(map(_format_key, paths)))}"
    )
    constraint = _create_object_constraint({path: {"type": ["string", "null"]} for path in paths})
    return FollowUpRequest(
        [*conversation, create_message("user", add_data_delimiters(instruction))], constraint, paths
    )


def create_conversion_request(
    copies: Mapping[JsonPath, str], extraction_schema: ExtractionSchema
) -> FollowUpRequest:
    """Create a request to convert `copies` such as "1.5 million" or "the fifth of March"."""
    paths = list(copies)[:_MAX_FIELDS_PER_REQUEST]
    constraint = _create_object_constraint(
        {path: extraction_schema.get_conversion_schema(path) for path in paths}
    )
    instruction = (
        "Convert the user's values. Write null for one that is none. "
        f"{constraint.build_instruction()}"
    )
    copies_json = format_json({_format_key(path): copies[path] for path in paths})
    messages = [
        create_message("system", add_data_delimiters(instruction)),
        create_message("user", add_data_delimiters(copies_json)),
    ]
    return FollowUpRequest(messages, constraint, paths)


def _format_key(path: JsonPath) -> str:
    return "/".join(map(str, path)) or "value"


def _create_object_constraint(schemas_by_path: dict[JsonPath, dict[str, Any]]) -> JsonConstraint:
    properties = {_format_key(path): subschema for path, subschema in schemas_by_path.items()}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    constraint = json_schema(schema, whitespace="flexible")
    assert isinstance(constraint, JsonConstraint)
    return constraint
