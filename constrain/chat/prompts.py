"""The single path from a text prompt or chat messages to tokens."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from constrain.chat import escaping, images, reasoning
from constrain.chat.messages import (
    Message,
    Messages,
    append_instruction,
    collect_images,
    create_message,
    find_repeated_tools,
    is_message_list,
    normalize_messages,
    prepend_system_prompt,
)
from constrain.chat.model import ChatModel, VisionModel
from constrain.chat.templates import ChatTemplate
from constrain.chat.tool_formats import DEFAULT_CALL_FORMAT
from constrain.chat.turns import DEFAULT_TURN_MARKERS, TurnEditor
from constrain.constraints.base import Constraint, build_full_instruction
from constrain.constraints.tools import ToolsConstraint
from constrain.errors import InvalidOption, UnsupportedModel
from constrain.matchers.segments.formats import ReasoningFormat, ReplyFormat
from constrain.matchers.vocabulary import Vocabulary

type Prompt = str | Messages | Sequence[int]

_RESERVED_TEMPLATE_VARIABLES = ("messages", "add_generation_prompt")
_PROMPT_SUFFIX_TOKEN_COUNT = 32
"""The suffix length to inspect, which covers any marker even at one token per byte."""
_HEADER_TOKEN_COUNT = 4
"""A chat prompt has a special token within this many tokens of its end."""
_ROLE_LABEL_PATTERN = re.compile(r"(\bassistant:|\[/INST\]|### Response:)\s*\Z", re.IGNORECASE)
"""The end of a chat prompt without special tokens, such as LlamaIndex's default prompt."""


class EncodedPrompt(list[int]):
    """A prompt's tokens, with the format of the reply that can follow them."""

    def __init__(self, tokens: Sequence[int], reply_format: ReplyFormat) -> None:
        super().__init__(tokens)
        self.reply_format = reply_format
        self.is_chat = False
        self.chat_template: str | None = None
        """The source of the prompt's chat template, if known."""
        self.image_inputs: object = None
        """The backend's inputs for evaluating the image placeholder tokens, if there are any."""


def is_chat_prompt(vocabulary: Vocabulary, prompt: Sequence[int]) -> bool:
    """Return True if `prompt` ends with the header of an assistant turn."""
    if isinstance(prompt, EncodedPrompt):
        return prompt.is_chat
    if any(
        escaping.is_markup_token(vocabulary, token) for token in prompt[1:][-_HEADER_TOKEN_COUNT:]
    ):
        return True
    return bool(_ROLE_LABEL_PATTERN.search(vocabulary.shown(prompt[-_PROMPT_SUFFIX_TOKEN_COUNT:])))


def create_turn_editor(model: ChatModel, prompt: Sequence[int]) -> TurnEditor:
    """Return an editor for the chat template of `prompt`, or else for the default of `model`."""
    source = prompt.chat_template if isinstance(prompt, EncodedPrompt) else None
    source = source or model.chat_templates.get("default")
    return TurnEditor(
        model, ChatTemplate(model, source, {}).turn_markers if source else DEFAULT_TURN_MARKERS
    )


def infer_reply_format(vocabulary: Vocabulary, prompt: Sequence[int]) -> ReplyFormat:
    """Return the reply format after `prompt`, as far as it is evident without the template."""
    if isinstance(prompt, EncodedPrompt):
        return prompt.reply_format
    return _detect_reply_format(vocabulary, prompt, None, allow_reasoning=False)


def _detect_reply_format(
    vocabulary: Vocabulary,
    tokens: Sequence[int],
    native_format: ReasoningFormat | None,
    allow_reasoning: bool,
) -> ReplyFormat:
    """Return the reply format that the end of `tokens` implies.

    `native_format` is the model's reasoning format. With `allow_reasoning`, the model can open the
    reasoning itself.
    """
    suffix_tokens = (
        token for token in tokens[-_PROMPT_SUFFIX_TOKEN_COUNT:] if 0 <= token < len(vocabulary)
    )
    prompt_suffix = b"".join(vocabulary.pieces[token] for token in suffix_tokens).decode(
        errors="ignore"
    )
    if open_format := reasoning.find_open_reasoning(prompt_suffix, native_format):
        return ReplyFormat(open_format, is_reasoning_open=True, prompt_suffix=prompt_suffix)
    if (
        native_format is not None
        and allow_reasoning
        and not reasoning.is_reasoning_closed(prompt_suffix, native_format)
    ):
        return ReplyFormat(native_format, prompt_suffix=prompt_suffix)
    if (
        native_format is not None
        and native_format.is_header_optional
        and reasoning.is_reasoning_closed(prompt_suffix, native_format)
    ):
        return ReplyFormat(prompt_suffix=prompt_suffix, closed_reasoning_format=native_format)
    if (
        native_format is not None
        and native_format.answer_end
        and reasoning.is_reasoning_closed(prompt_suffix, native_format)
    ):
        return ReplyFormat(
            prompt_suffix=prompt_suffix,
            closed_reasoning_format=native_format._replace(answer_header=""),
        )
    return ReplyFormat(prompt_suffix=prompt_suffix)


class PromptEncoder:
    """A model's chat template, bound to the settings and tools of one request."""

    def __init__(
        self,
        model: ChatModel,
        constraint: Constraint | None = None,
        *,
        system_prompt: str | None = None,
        include_constraint_instruction: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        thinking: bool | None = None,
    ) -> None:
        self._model = model
        self._tools = (
            constraint.get_prompt_definitions() if isinstance(constraint, ToolsConstraint) else None
        )
        self._system_prompt = system_prompt
        self._thinking = thinking
        settings = (self._tools, system_prompt, chat_template, chat_template_kwargs, thinking)
        self._requires_chat_template = include_constraint_instruction or any(
            setting is not None for setting in settings
        )
        self._instruction = None
        if include_constraint_instruction and constraint is not None:
            self._instruction = build_full_instruction(constraint)

        chat_templates = model.chat_templates
        source = (
            chat_template
            or (self._tools and chat_templates.get("tool_use"))
            or chat_templates.get("default")
        )
        self._template_source = source or None
        variables = self._build_template_variables(chat_template_kwargs or {})
        self._template = ChatTemplate(model, source, variables) if source else None
        self._reasoning_format = self._template.reasoning_format if self._template else None
        if thinking is not None:
            self._validate_thinking_option(thinking)

    def _build_template_variables(self, user_variables: Mapping[str, Any]) -> dict[str, Any]:
        """Validate and escape `user_variables`, and add the variables for `thinking`."""
        for name in user_variables.keys() & _RESERVED_TEMPLATE_VARIABLES:
            raise InvalidOption(f"chat_template_kwargs cannot set the reserved variable {name!r}")
        variables: dict[str, Any] = escaping.escape_special_tokens(
            user_variables, self._model.vocabulary
        )
        if self._tools is not None:
            self._remove_tool_variables(variables)
        if self._thinking is not None:
            for name, value in reasoning.create_reasoning_variables(self._thinking).items():
                if variables.setdefault(name, value) != value:
                    raise InvalidOption(
                        f"thinking={value} conflicts with {name}={variables[name]} in "
                        "chat_template_kwargs; remove one of them"
                    )
        return variables

    def _remove_tool_variables(self, variables: dict[str, Any]) -> None:
        """Remove `tools` and `tool_choice`, which may repeat but not override the constraint."""
        constraint_tool_names = {tool["function"]["name"] for tool in self._tools or ()}
        for tool in variables.pop("tools", ()):
            name = tool.get("function", tool).get("name")
            if constraint_tool_names and name not in constraint_tool_names:
                raise InvalidOption(
                    f"the tool {name} is not defined in the constraint; add it to tools()"
                )
        if variables.pop("tool_choice", "auto") != "auto":
            raise InvalidOption(
                "tool_choice conflicts with the tools constraint; pass choice= to tools() instead"
            )

    @property
    def _required_template(self) -> ChatTemplate:
        if self._template is None:
            raise UnsupportedModel(
                f"{self._model.name} has no chat template; use an instruct model, "
                "or pass chat_template="
            )
        return self._template

    def _validate_thinking_option(self, enable_reasoning: bool) -> None:
        """Raise `InvalidOption` if the template cannot apply `enable_reasoning`."""
        template = self._required_template
        prompt = template.render_sample_prompt(enable_reasoning)
        is_open = reasoning.find_open_reasoning(prompt, self._reasoning_format) is not None
        is_closed = self._reasoning_format is not None and reasoning.is_reasoning_closed(
            prompt, self._reasoning_format
        )
        if enable_reasoning and not is_open and (self._reasoning_format is None or is_closed):
            raise InvalidOption(
                "thinking=True: this chat template has no reasoning mode that constrain can "
                "enable; for reasoning up to a custom marker, pass after= to the constraint"
            )
        can_start_reasoning = self._reasoning_format is not None and template.can_start_reasoning(
            self._reasoning_format
        )
        if not enable_reasoning and (
            is_open or (can_start_reasoning and not self.can_disable_reasoning)
        ):
            raise InvalidOption(
                "thinking=False: this chat template cannot disable reasoning; to limit its "
                "length, pass max_reasoning_tokens= to the constraint"
            )

    @functools.cached_property
    def can_disable_reasoning(self) -> bool:
        """True if the model has a reasoning mode that its template can disable."""
        if self._template is None or self._reasoning_format is None:
            return False
        disabled_prompt = self._template.render_sample_prompt(False)
        if reasoning.is_reasoning_closed(disabled_prompt, self._reasoning_format):
            return True
        is_open = reasoning.find_open_reasoning(disabled_prompt, self._reasoning_format) is not None
        return not is_open and disabled_prompt != self._template.render_sample_prompt(True)

    def encode_prompt(self, prompt: Any) -> EncodedPrompt:
        """Encode a str, a message list or a token list. Raise `InvalidOption` for other types.

        A str bypasses the chat template unless a setting or tools require the template.
        """
        if isinstance(prompt, str):
            if not self._requires_chat_template:
                return self.wrap_tokens(self._model.tokenize(prompt, first=True))
            prompt = [create_message("user", prompt)]
        if is_message_list(prompt):
            return self.encode_messages(prompt)
        if _is_token_list(prompt, self._model.vocabulary):
            return self.wrap_tokens(prompt)
        raise InvalidOption(
            "prompt must be a str, a list of token ids, or a list of messages with a role and "
            f"content, not {prompt!r:.80}"
        )

    def encode_messages(self, messages: Messages) -> EncodedPrompt:
        normalized_messages = normalize_messages(messages)
        text = self._render_escaped_prompt(normalized_messages)
        encoded_images = collect_images(normalized_messages)
        prompt = (
            self._encode_image_prompt(text, encoded_images)
            if encoded_images
            else self._encode_text_prompt(text)
        )
        if normalized_messages[-1]["role"] == "tool":
            prompt.reply_format = prompt.reply_format._replace(
                is_after_tool_result=True, repeated_tools=find_repeated_tools(normalized_messages)
            )
        return prompt

    def _encode_text_prompt(self, text: str) -> EncodedPrompt:
        tokens = escaping.tokenize_escaped_text(self._model, text)
        bos_token = self._find_bos_token()
        if bos_token is not None:
            # Ensure exactly one BOS token: some templates emit it, and others rely on the
            # tokenizer.
            while tokens[:1] == [bos_token]:
                del tokens[0]
            tokens.insert(0, bos_token)
        return self._create_encoded_prompt(tokens, is_chat=True)

    def _encode_image_prompt(
        self, text: str, encoded_images: list[images.EncodedImage]
    ) -> EncodedPrompt:
        if not isinstance(self._model, VisionModel):
            raise UnsupportedModel(f"{self._model.name} does not support image input")
        tokens, image_inputs = self._model.tokenize_with_images(
            text, images.decode_images(encoded_images)
        )
        prompt = self._create_encoded_prompt(tokens, is_chat=True)
        prompt.image_inputs = image_inputs
        return prompt

    def wrap_tokens(self, tokens: Sequence[int]) -> EncodedPrompt:
        """Wrap externally tokenized `tokens`, which may already include the chat template."""
        return self._create_encoded_prompt(tokens, is_chat_prompt(self._model.vocabulary, tokens))

    def render_prompt(self, messages: Messages) -> str:
        """Render `messages` as text for a backend that tokenizes it and adds the BOS token."""
        normalized_messages = normalize_messages(messages)
        if collect_images(normalized_messages):
            raise InvalidOption(
                "a text prompt cannot contain an image; pass the messages to the model instead"
            )
        text = escaping.escape_for_external_tokenizer(
            self._render_escaped_prompt(normalized_messages)
        )
        bos_token = self._find_bos_token()
        if bos_token is None:
            return text
        return text.removeprefix(self._model.vocabulary.pieces[bos_token].decode())

    def _render_escaped_prompt(self, messages: list[Message]) -> str:
        """Render normalized `messages` with the system prompt and instruction, escaped."""
        if self._system_prompt is not None:
            messages = prepend_system_prompt(messages, self._system_prompt)
        if self._instruction is not None:
            messages = append_instruction(messages, escaping.add_data_delimiters(self._instruction))
        vocabulary = self._model.vocabulary
        escaped_messages = [
            escaping.escape_template_switches(message, is_all_data=message["role"] == "tool")
            for message in escaping.escape_special_tokens(messages, vocabulary)
        ]
        tools = escaping.escape_special_tokens(self._tools or [], vocabulary)
        tools = escaping.escape_template_switches(tools, is_all_data=True)
        return escaping.unescape_template_switches(
            self._required_template.render_messages(escaped_messages, tools)
        )

    def _find_bos_token(self) -> int | None:
        """Return the token that the tokenizer prepends to a prompt, or None."""
        first_token = self._model.tokenize("a", first=True)[0]
        return first_token if first_token in self._model.vocabulary.special_tokens else None

    def _create_encoded_prompt(self, tokens: Sequence[int], is_chat: bool) -> EncodedPrompt:
        # If the template cannot disable reasoning, the model may still generate it, and it must not
        # be parsed as the answer.
        allow_reasoning = is_chat and not (self._thinking is False and self.can_disable_reasoning)
        reply_format = _detect_reply_format(
            self._model.vocabulary, tokens, self._reasoning_format, allow_reasoning
        )
        if self._tools is not None:
            call_format = (
                self._template.get_call_format() if self._template else DEFAULT_CALL_FORMAT
            )
            reply_format = reply_format._replace(call_format=call_format)
        prompt = EncodedPrompt(tokens, reply_format)
        prompt.is_chat = is_chat
        prompt.chat_template = self._template_source
        return prompt


def _is_token_list(prompt: object, vocabulary: Vocabulary) -> bool:
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    vocabulary_size = len(vocabulary)
    return all(isinstance(token, int) and 0 <= token < vocabulary_size for token in prompt)
