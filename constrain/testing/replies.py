"""Converts a scripted reply to the text that a model would generate for it."""

import dataclasses
import enum
import json
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic
import pydantic_core

from constrain.compiler.json_schema.normalize.ir import get_json_kind
from constrain.constraints.base import Constraint
from constrain.constraints.json_schema import JsonConstraint
from constrain.constraints.reply import ReplySpec
from constrain.constraints.template import TemplateConstraint
from constrain.constraints.text import map_text_to_members
from constrain.errors import InvalidOption, InvalidOutput
from constrain.faithfulness.answer_formats import CODE_FENCE, JsonFormat, is_container
from constrain.matchers.base import Matcher
from constrain.matchers.vocabulary import get_byte_vocabulary
from constrain.results import ToolCall
from constrain.testing.value_search import find_value
from constrain.utils.json_lexer import JsonPath


@dataclasses.dataclass(frozen=True)
class Call:
    """A scripted tool call for a `FakeModel`."""

    name: str
    arguments: Mapping[str, Any]


def call(tool: Any, /, **arguments: Any) -> Call:
    """Return a reply that calls `tool`, which is a name, a function or a class.

    A list of such replies makes several calls in one turn.
    """
    return Call(tool if isinstance(tool, str) else tool.__name__, arguments)


@dataclasses.dataclass(frozen=True)
class Answer:
    """A scripted free answer for a `FakeModel`, and the value that the model restates."""

    free_answer: str
    value: Any


def answer(free_answer: str, value: Any) -> Answer:
    """Return a reply whose text is `free_answer` and whose restated value is `value`.

    If `value` is None, the fake model declines to give a final answer.
    """
    return Answer(free_answer, value)


def create_restatement(scripted_reply: Any, reply: ReplySpec) -> str:
    """Return the delimited value that the fake model generates after its free answer."""
    constraint = reply.constraint
    has_scripted_value = isinstance(scripted_reply, Answer)
    free_answer = render_reply(scripted_reply, reply).rpartition("</think>")[2]
    if constraint.grammar_text is not None:
        code = scripted_reply.value if has_scripted_value else find_value(free_answer, constraint)
        return f"{CODE_FENCE}\n{code or ''}\n{CODE_FENCE}"
    if is_container(constraint) and constraint.wrapped_scalar is None:
        return (
            _render_answer(scripted_reply.value, constraint) if has_scripted_value else free_answer
        )
    value = scripted_reply.value if has_scripted_value else scripted_reply
    members = []
    for key, field in JsonFormat(constraint).fields.items():
        member = value[key] if isinstance(value, Mapping) and key in value else value
        if isinstance(member, str) and not has_scripted_value:
            text = find_value(member.rpartition("</think>")[2], field)
        else:
            text = "null" if member is None else _render_answer(member, field)
        is_json = member is None or (field.is_json and _is_json(text))
        members.append(f'"{key}": {text if is_json else json.dumps(text, ensure_ascii=False)}')
    return f"{{{', '.join(members)}}}"


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def render_reply(scripted_reply: Any, reply: ReplySpec) -> str:
    """Return the text of `scripted_reply`. It violates the constraint only if the reply does."""
    if isinstance(scripted_reply, Answer):
        reasoning_format = reply.reply_format.reasoning_format
        must_close_reasoning = (
            reasoning_format
            and reply.reply_format.is_reasoning_open
            and reasoning_format.end not in scripted_reply.free_answer
        )
        return (
            reasoning_format.end if reasoning_format and must_close_reasoning else ""
        ) + scripted_reply.free_answer
    calls = _extract_calls(scripted_reply, reply)
    if calls:
        return _render_calls(calls, reply)
    reasoning_end = (
        reply.reply_format.reasoning_format.end if reply.reply_format.reasoning_format else None
    )
    if (
        isinstance(scripted_reply, str)
        and reasoning_end is not None
        and reasoning_end in scripted_reply
    ):
        return scripted_reply
    reasoning_prefix = (
        reasoning_end if reasoning_end is not None and reply.reply_format.is_reasoning_open else ""
    )
    return reasoning_prefix + _render_answer(scripted_reply, reply.constraint)


def _extract_calls(scripted_reply: Any, reply: ReplySpec) -> list[Call | ToolCall]:
    """Return the tool calls that `scripted_reply` represents, or an empty list."""
    items = list(scripted_reply) if isinstance(scripted_reply, list | tuple) else [scripted_reply]
    if items and all(isinstance(item, Call | ToolCall) for item in items):
        return items
    tool_choice = reply.tools and reply.tools.tool_choice
    if (
        tool_choice
        and tool_choice.is_required
        and len(tool_choice.matcher_factories) == 1
        and not isinstance(scripted_reply, str)
    ):
        # LangChain requests structured output as one required tool call.
        return [Call(next(iter(tool_choice.matcher_factories)), _to_json_value(scripted_reply))]
    return []


def _render_calls(calls: list[Call | ToolCall], reply: ReplySpec) -> str:
    if reply.tools is None or reply.reply_format.call_format is None:
        raise InvalidOutput(
            f"the fake model's reply calls {calls[0].name}, but the request has no tools"
        )
    serialized_calls = []
    for tool_call in calls:
        if tool_call.name not in reply.tools.tool_choice.matcher_factories:
            raise InvalidOutput(
                f"the fake model's reply calls {tool_call.name}, which was not offered; "
                f"the allowed tools are {list(reply.tools.tool_choice.matcher_factories)}"
            )
        serialized_calls.append(
            (
                tool_call.name,
                _render_answer(
                    tool_call.arguments, reply.tools.argument_constraints[tool_call.name]
                ),
            )
        )
    return reply.reply_format.call_format.serialize_calls(serialized_calls)


def _render_answer(value: Any, constraint: Constraint) -> str:
    """Return `value` serialized in the format of `constraint`."""
    if isinstance(constraint, JsonConstraint):
        texts = list(_iterate_json_texts(value, constraint))
        initial_matcher = constraint.create_matcher(get_byte_vocabulary())
        return next(
            (text for text in texts if _is_complete_match(text, initial_matcher.fork())), texts[-1]
        )
    if isinstance(constraint, TemplateConstraint) and isinstance(value, Mapping):
        for name in constraint.placeholders.keys() ^ value.keys():
            raise InvalidOutput(
                f"the placeholder {{{name}}} must be in both the fake model's reply and the "
                "template"
            )
        placeholders = constraint.placeholders.items()
        return constraint.render_text(
            {name: _render_answer(value[name], placeholder) for name, placeholder in placeholders}
        )
    if isinstance(value, enum.Enum):
        return next(
            text for text, member in map_text_to_members(type(value)).items() if member is value
        )
    json_value = _to_json_value(value)
    return json_value if isinstance(json_value, str) else json.dumps(json_value, ensure_ascii=False)


def _is_complete_match(text: str, matcher: Matcher) -> bool:
    if not matcher.can_accept_bytes(text.encode()):
        return False
    matcher.accept_bytes(text.encode())
    return matcher.is_accepting()


def _iterate_json_texts(scripted_reply: Any, constraint: JsonConstraint) -> Iterator[str]:
    """Yield the JSON interpretations of `scripted_reply`. The last is used if none is valid."""
    value = _to_json_value(scripted_reply)
    candidates = [value]
    if isinstance(value, str):
        try:
            parsed_value = json.loads(value)
        except ValueError:
            if not (_is_scalar(constraint) and _accepts_string(constraint)):
                # The reply is prose or malformed JSON.
                yield value
                return
        else:
            candidates = [parsed_value, value] if _accepts_string(constraint) else [parsed_value]
    separators = (",", ":") if constraint.layout.whitespace == "compact" else None
    for candidate in candidates:
        requires_wrapper = _get_scalar_path(constraint) and not isinstance(candidate, dict)
        normalized_value = _normalize_value(
            {"value": candidate} if requires_wrapper else candidate, constraint, ()
        )
        yield json.dumps(normalized_value, ensure_ascii=False, separators=separators)


def _get_scalar_path(constraint: JsonConstraint) -> JsonPath:
    """Return the path of the value, which `@returns` wraps in an object if it is a scalar."""
    return ("value",) if constraint.field_names == ["value"] else ()


def _is_scalar(constraint: JsonConstraint) -> bool:
    kinds = {
        schema.kind for schema in constraint.get_normalized_schemas(_get_scalar_path(constraint))
    }
    return not kinds <= {"object", "array"}


def _accepts_string(constraint: JsonConstraint) -> bool:
    return any(
        schema.kind == "string"
        for schema in constraint.get_normalized_schemas(_get_scalar_path(constraint))
    )


def _to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. Raise `InvalidOption` if it is not serializable."""
    try:
        json_value = pydantic_core.to_jsonable_python(value, by_alias=True, round_trip=True)
    except pydantic_core.PydanticSerializationError as error:
        raise InvalidOption(
            f"the fake model cannot serialize the reply {value!r:.80}: {error}"
        ) from None
    return _restore_secrets(json_value, value)


def _restore_secrets(json_value: Any, value: Any) -> Any:
    """Return `json_value` with the secrets of `value`, which Pydantic serializes as asterisks."""
    if hasattr(value, "get_secret_value"):
        return _to_json_value(value.get_secret_value())
    if isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(value):
        value = pydantic.TypeAdapter(type(value)).dump_python(value, by_alias=True, round_trip=True)
    if isinstance(json_value, dict) and isinstance(value, Mapping):
        return {key: _restore_secrets(item, value.get(key)) for key, item in json_value.items()}
    if isinstance(json_value, list) and isinstance(value, list | tuple | set | frozenset):
        return list(map(_restore_secrets, json_value, value, strict=False))
    return json_value


def _normalize_value(value: Any, constraint: JsonConstraint, path: JsonPath) -> Any:
    """Return `value` in the form that the mask requires, with its keys in schema order."""
    schemas = constraint.get_normalized_schemas(path)
    if isinstance(value, list):
        return [
            _normalize_value(item, constraint, (*path, index)) for index, item in enumerate(value)
        ]
    if isinstance(value, dict):
        key_orders = [
            [key for member in schema.members for key in member.term_by_key] for schema in schemas
        ]
        key_order = max(
            key_orders, key=lambda keys: (len(value.keys() & keys), -len(keys)), default=[]
        )
        keys = dict.fromkeys([*(key for key in key_order if key in value), *value])
        return {key: _normalize_value(value[key], constraint, (*path, key)) for key in keys}
    # Extraction requests numbers as strings, and converts them itself.
    requires_string = {schema.kind for schema in schemas} - {"null"} == {"string"}
    return str(value) if requires_string and get_json_kind(value) == "number" else value
