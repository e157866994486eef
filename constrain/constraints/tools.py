"""The constraint for tool calling."""

import copy
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn, overload

from constrain.constraints.base import Constraint, extract_answer
from constrain.constraints.conversion import as_constraint
from constrain.constraints.text import UNCONSTRAINED
from constrain.constraints.tool_definitions import (
    ToolDefinition,
    extract_keyword_arguments,
    parse_tool_definition,
)
from constrain.errors import InvalidConstraint, InvalidOutput
from constrain.matchers.base import Matcher, RawToolCall
from constrain.matchers.segments.calls import ToolChoice
from constrain.matchers.vocabulary import Vocabulary
from constrain.results import Explanation, ToolCall

_CHOICE_MODES = ("auto", "required", "none")
_CALL_OR_ANSWER_INSTRUCTION = "Once you have what you need, answer in the form below."
CHAT_TEMPLATE_REQUIRED_MESSAGE = (
    "a tools constraint requires the model's chat template; use it with generate, stream or a "
    "related function, or in an activate block"
)


class ToolsConstraint(Constraint[Any]):
    """A set of tools. Its language is that of `answer`, and `ReplySpec` adds the calls."""

    def __init__(
        self, tools: dict[str, ToolDefinition], choice: str, parallel: bool, answer: Constraint[Any]
    ) -> None:
        self._tools = tools
        self._include_tools_in_prompt = choice != "none"
        self.answer_constraint = answer
        self.reasoning_options = answer.reasoning_options
        self.argument_constraints = {
            name: tool.arguments_constraint for name, tool in tools.items()
        }
        callable_tools = {"auto": tools, "required": tools, "none": []}.get(choice, [choice])
        self.tool_choice = ToolChoice(
            {name: self.argument_constraints[name].create_matcher for name in callable_tools},
            is_required=choice not in ("auto", "none"),
            allow_parallel_calls=parallel and choice in _CHOICE_MODES,
        )

    def exclude_tools(self, tool_names: Collection[str]) -> ToolsConstraint:
        """Return a copy in which the tools in `tool_names` cannot be called."""
        remaining_factories = {
            name: factory
            for name, factory in self.tool_choice.matcher_factories.items()
            if name not in tool_names
        }
        clone = copy.copy(self)
        clone.tool_choice = self.tool_choice._replace(matcher_factories=remaining_factories)
        return clone

    def explain(self) -> Explanation:
        rows = [
            row._replace(pointer=f"/{name}{row.pointer}")
            for name, tool in self._tools.items()
            for row in tool.arguments_constraint.explain()
        ]
        return Explanation([*self.answer_constraint.explain(), *rows])

    def parse_partial(self, text: str) -> Any:
        return self.answer_constraint.parse_partial(extract_answer(text, self))

    def parser(self) -> NoReturn:
        raise InvalidConstraint(CHAT_TEMPLATE_REQUIRED_MESSAGE)

    def create_matcher(self, vocabulary: Vocabulary) -> Matcher:
        return self.answer_constraint.create_matcher(vocabulary)

    def validate_text(self, text: str) -> Any:
        return self.answer_constraint.validate_text(text)

    def build_instruction(self) -> str | None:
        answer_instruction = self.answer_constraint.build_instruction()
        if answer_instruction is None or self.tool_choice.is_required:
            return None
        if not self._include_tools_in_prompt:
            return answer_instruction
        return f"{_CALL_OR_ANSWER_INSTRUCTION}\n{answer_instruction}"

    def get_prompt_definitions(self) -> list[dict[str, Any]]:
        """Return the OpenAI-format definitions of the tools to include in the prompt."""
        visible_tools = self._tools.values() if self._include_tools_in_prompt else ()
        return copy.deepcopy([tool.openai_definition for tool in visible_tools])

    def validate_call(self, call_id: str, call: RawToolCall) -> ToolCall:
        """Convert `call` to a `ToolCall`. Raise `InvalidOutput` if its arguments are invalid."""
        text = call.arguments.decode(errors="replace")
        tool = self._tools[call.name]
        try:
            value = tool.arguments_constraint.validate_text(text)
        except InvalidOutput as error:
            raise InvalidOutput(f"the arguments of {call.name}: {error}", text) from error
        arguments = extract_keyword_arguments(value) if tool.is_function else json.loads(text)
        return ToolCall(call_id, call.name, arguments, json.loads(text))


@overload
def tools[T](
    definitions: Iterable[object],
    *,
    choice: str = ...,
    parallel: bool = ...,
    answer: Constraint[T] | type[T],
) -> Constraint[T | None]: ...
@overload
def tools(
    definitions: Iterable[object], *, choice: str = ..., parallel: bool = ..., answer: None = None
) -> Constraint[str | None]: ...
@overload
def tools(
    definitions: Iterable[object], *, choice: str = ..., parallel: bool = ..., answer: object
) -> Constraint[Any]: ...
def tools(
    definitions: Iterable[object],
    *,
    choice: str = "auto",
    parallel: bool = True,
    answer: object = None,
) -> Constraint[Any]:
    """Create a constraint for a reply that can call tools.

    Each call names a defined tool and has arguments that conform to that tool's schema.

    Args:
        definitions: Typed functions, Pydantic models, or OpenAI, Anthropic or MCP definitions.
        choice: "auto" lets the model decide whether to call a tool. The other values are
            "required", "none", or the name of a tool that the model must call exactly once.
        parallel: Allow multiple calls in one reply.
        answer: The constraint for a reply without calls. By default that reply is unconstrained.
    """
    if isinstance(definitions, str | Mapping) or not isinstance(definitions, Iterable):
        raise InvalidConstraint(f"definitions must be a list of tools, not {definitions!r:.80}")
    tools_by_name: dict[str, ToolDefinition] = {}
    for tool in map(parse_tool_definition, definitions):
        if tool.name in tools_by_name:
            raise InvalidConstraint(f"two tools are named {tool.name}; rename one")
        tools_by_name[tool.name] = tool
    if not tools_by_name:
        raise InvalidConstraint("definitions must contain at least one tool")
    if choice not in (*_CHOICE_MODES, *tools_by_name):
        valid_choices = ", ".join(map(repr, (*_CHOICE_MODES, *tools_by_name)))
        raise InvalidConstraint(f"choice must be one of {valid_choices}, not {choice!r}")

    answer_constraint = UNCONSTRAINED if answer is None else as_constraint(answer)
    if isinstance(answer_constraint, ToolsConstraint):
        raise InvalidConstraint(
            "answer cannot be a tools constraint; pass all tools in definitions"
        )
    return ToolsConstraint(tools_by_name, choice, parallel, answer_constraint)
