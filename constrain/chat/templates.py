"""Lossless rendering of chat templates.

Templates drop unexpected input, usually without an error. A template is therefore first rendered
with a copy of the conversation in which every text contains a sentinel. The first chain of
transforms that preserves all sentinels is then applied to the real conversation.
"""

import copy
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from constrain.chat import message_transforms, reasoning, tool_format_detection
from constrain.chat.message_transforms import Conversation, MessageTransform
from constrain.chat.messages import Message, create_message
from constrain.chat.model import ChatModel
from constrain.chat.tool_formats import DEFAULT_CALL_FORMAT
from constrain.chat.turns import DEFAULT_TURN_MARKERS, TurnMarkers
from constrain.errors import InvalidOption
from constrain.matchers.segments.formats import ReasoningFormat, ToolCallFormat


def _add_sentinels(conversation: Conversation) -> tuple[Conversation, dict[str, str]]:
    """Return a copy of `conversation` with sentinels, and a description of each one's location."""
    messages: Any = copy.deepcopy(conversation.messages)
    tools = copy.deepcopy(conversation.tools)
    sentinel_descriptions: dict[str, str] = {}

    def create_sentinel(description: str) -> str:
        sentinel = f"mark{len(sentinel_descriptions)}kept"
        sentinel_descriptions[sentinel] = description
        return sentinel

    for message in messages:
        if message["content"]:
            message["content"] += create_sentinel(f"a message of the role {message['role']!r}")
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"]["marked"] = create_sentinel("a tool call")
    for tool in tools:
        tool["function"]["description"] += create_sentinel("the tools")
    return conversation._replace(messages=messages, tools=tools), sentinel_descriptions


def _apply_transforms(
    conversation: Conversation, transforms: tuple[MessageTransform, ...]
) -> Conversation:
    for transform in transforms:
        conversation = transform(conversation)
    return conversation


def _iterate_transform_chains() -> Iterator[tuple[MessageTransform, ...]]:
    """Yield the compatible combinations of transforms, shortest first, and then the fallback."""
    for chain_length in range(len(message_transforms.TRANSFORMS_BY_PRIORITY) + 1):
        for transforms in itertools.combinations(
            message_transforms.TRANSFORMS_BY_PRIORITY, chain_length
        ):
            if not {
                message_transforms.convert_calls_to_openai_format,
                message_transforms.convert_calls_to_text,
            } <= set(transforms):
                yield transforms
    yield message_transforms.FALLBACK_TRANSFORMS


class ChatTemplate:
    """A Jinja chat template bound to a model and to template variables."""

    def __init__(self, model: ChatModel, source: str, variables: Mapping[str, Any]) -> None:
        self._model = model
        self._source = source
        self._variables = variables

    def _render_template(self, messages: list[Message], **variables: Any) -> str:
        variables = {**self._variables, **variables}
        try:
            return self._model.render(self._source, messages, variables)
        except Exception as error:
            # A template is arbitrary code and can raise any exception.
            if isinstance(error, TypeError) and "tools" not in variables:
                # Templates for tool calling iterate over `tools` even if it is undefined.
                return self._render_template(messages, **variables, tools=[])
            raise InvalidOption(f"the chat template failed: {error}") from error

    def _render_conversation(self, conversation: Conversation) -> str:
        if conversation.tools:
            return self._render_template(conversation.messages, tools=conversation.tools)
        return self._render_template(conversation.messages)

    def _get_cached[T](self, cache_key: str, compute_value: Callable[[], T]) -> T:
        cached_value: T = self._model.vocabulary.derived.get_or_create(
            (cache_key, self._source), compute_value
        )
        return cached_value

    def _render_sample(
        self, messages: list[Message], transforms: tuple[MessageTransform, ...] = ()
    ) -> str:
        """Render `messages` with a sample tool. Return "" if the template rejects them."""
        conversation = Conversation(
            messages, [tool_format_detection.SAMPLE_TOOL], DEFAULT_CALL_FORMAT
        )
        try:
            return self._render_conversation(_apply_transforms(conversation, transforms))
        except InvalidOption:
            return ""

    @functools.cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        def detect_format() -> ReasoningFormat | None:
            return reasoning.detect_reasoning_format(
                self._source, self._render_sample(tool_format_detection.SAMPLE_ANSWER_MESSAGES[:1])
            )

        return self._get_cached("thought", detect_format)

    def can_start_reasoning(self, reasoning_format: ReasoningFormat) -> bool:
        """Return False if the template only uses the end marker, to strip previous reasoning."""
        return reasoning_format.start in self._source or reasoning_format.end not in self._source

    def get_call_format(self) -> ToolCallFormat:
        return self._get_cached("calls", self._find_call_format)

    def _find_call_format(self) -> ToolCallFormat:
        for transforms in message_transforms.TOOL_CALL_TRANSFORM_CHAINS:
            rendered_call = self._render_sample(
                tool_format_detection.SAMPLE_CALL_MESSAGES, transforms
            )
            if tool_format_detection.has_sample_call(rendered_call):
                rendered_answer = self._render_sample(
                    tool_format_detection.SAMPLE_ANSWER_MESSAGES, transforms
                )
                return tool_format_detection.detect_format_from_rendered_call(
                    rendered_call, rendered_answer
                )
        rendered_answer = self._render_sample(tool_format_detection.SAMPLE_ANSWER_MESSAGES)
        return tool_format_detection.detect_format_from_template_source(
            self._source, rendered_answer, self._model.vocabulary
        )

    def _adapt_reasoning_content(self, conversation: Conversation) -> Conversation:
        """Copy each message's reasoning to the field from which this template reads it."""

        def find_transform() -> MessageTransform | None:
            question, call, result = tool_format_detection.SAMPLE_CALL_MESSAGES
            sample = [question, {**call, "reasoning_content": "zthoughtz"}, result]
            transforms = message_transforms.REASONING_TRANSFORMS
            return next(
                (
                    transform
                    for transform in transforms
                    if "zthoughtz" in self._render_sample(sample, (transform,))
                ),
                None,
            )

        if not any(message.get("reasoning_content") for message in conversation.messages):
            return conversation
        transform = self._get_cached("thoughts shown", find_transform)
        return transform(conversation) if transform else conversation

    @property
    def turn_markers(self) -> TurnMarkers:
        return self._get_cached("turn markers", self._find_turn_markers)

    def _find_turn_markers(self) -> TurnMarkers:
        turns = [("user", "zfirstz"), ("assistant", "zanswerz"), ("user", "zsecondz")]
        messages = [create_message(role, content) for role, content in turns]
        prompts = [
            self._render_template(
                messages, **reasoning.create_reasoning_variables(enable_reasoning)
            )
            for enable_reasoning in (False, True)
        ]
        user_header, user_content, assistant_header = (
            prompts[0].partition("zanswerz")[2].partition("zsecondz")
        )
        if not user_content:
            return DEFAULT_TURN_MARKERS
        reasoning_format = self.reasoning_format
        if open_format := reasoning.find_open_reasoning(assistant_header, reasoning_format):
            assistant_header += f"\n{open_format.end}"
        if reasoning_format is not None and not assistant_header.rstrip().endswith(
            reasoning_format.answer_header
        ):
            assistant_header += reasoning_format.answer_header
        return TurnMarkers(user_header, assistant_header, prompts[1].partition("zsecondz")[2])

    def render_sample_prompt(self, enable_reasoning: bool) -> str:
        return self._render_template(
            [create_message("user", "A question.")],
            **reasoning.create_reasoning_variables(enable_reasoning),
        )

    def render_messages(self, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        """Render `messages` and `tools` without losing text, or raise `InvalidOption`."""
        has_calls = any("tool_calls" in message for message in messages)
        call_format = self.get_call_format() if tools or has_calls else DEFAULT_CALL_FORMAT
        conversation = Conversation(messages, tools, call_format)
        if tools and call_format.name == DEFAULT_CALL_FORMAT.name:
            # If the prompt contained the model's unsupported native markup, the model would
            # generate calls that cannot be validated.
            conversation = _apply_transforms(
                conversation, message_transforms.TOOL_TO_TEXT_TRANSFORMS
            )
        transformed_conversation = _apply_transforms(
            conversation, self._find_lossless_transforms(conversation)
        )
        return self._render_conversation(self._adapt_reasoning_content(transformed_conversation))

    def _find_lossless_transforms(self, conversation: Conversation) -> tuple[MessageTransform, ...]:
        """Return the first transform chain that preserves all text, or raise the first error."""
        probe_conversation, sentinel_descriptions = _add_sentinels(conversation)
        previous_candidates: list[Conversation] = []
        errors: list[InvalidOption] = []
        for transforms in _iterate_transform_chains():
            candidate = _apply_transforms(probe_conversation, transforms)
            if candidate in previous_candidates:
                continue
            previous_candidates.append(candidate)
            try:
                text = self._render_conversation(self._adapt_reasoning_content(candidate))
            except InvalidOption as error:
                errors.append(error)
                continue
            rendered_sentinels = set(re.findall(r"mark\d+kept", text))
            missing_descriptions = [
                description
                for sentinel, description in sentinel_descriptions.items()
                if sentinel not in rendered_sentinels
            ]
            if not missing_descriptions:
                return transforms
            errors.append(
                InvalidOption(
                    f"the chat template omits {missing_descriptions[0]}; change chat_template"
                )
            )
        raise errors[0]
