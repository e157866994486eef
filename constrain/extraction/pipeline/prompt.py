"""The extraction prompt. The text comes last, so that all rows share the prompt prefix."""

import logging
import warnings
from collections.abc import Callable

from constrain import InputWarning
from constrain.chat.escaping import add_data_delimiters
from constrain.chat.messages import Message, create_message
from constrain.compiler.json_schema.outline import format_json
from constrain.extraction.pipeline import dates
from constrain.extraction.pipeline.annotated_value import AnnotatedValue
from constrain.extraction.pipeline.examples import FewShotExample, rank_examples
from constrain.extraction.pipeline.extraction_schema import ExtractionSchema

_logger = logging.getLogger("constrain")

_TASK_INSTRUCTION = "Extract the information in this text as JSON."
"""A small model is less accurate with more rules, with a synthetic example, or with the instruction
in a separate message."""
_MAX_PROMPT_CONTEXT_RATIO = 0.6
"""The fraction of the context that the prompt with its examples can occupy. A larger fraction
leaves fewer tokens for the text and the output."""
_MAX_PROMPT_TOKENS = 8192
"""The limit on the prompt with its examples. Every generated token attends to all of these tokens,
so a higher limit slows decoding."""
_MAX_OVERSIZED_EXAMPLES = 50
"""Example selection stops after this many examples have exceeded the remaining budget."""


def _create_text_message(text: str) -> Message:
    return create_message("user", add_data_delimiters(f"Text:\n{text}"))


class ExtractionPrompt:
    def __init__(
        self,
        extraction_schema: ExtractionSchema,
        instructions: str | None,
        examples: list[FewShotExample],
        count_tokens: Callable[[list[Message]], int],
        context_size: int,
    ) -> None:
        self._extraction_schema = extraction_schema
        self._count_tokens = count_tokens
        task = (
            f"{_TASK_INSTRUCTION}\n\n{instructions}\n\n"
            if instructions
            else f"{_TASK_INSTRUCTION} "
        )
        self._preamble = add_data_delimiters(
            f"{task}{extraction_schema.prompt_constraint.build_instruction()}\n\n"
        )
        self._token_budget = min(int(context_size * _MAX_PROMPT_CONTEXT_RATIO), _MAX_PROMPT_TOKENS)
        self._example_messages = self._select_examples(examples)

    def build_messages(self, text: str, is_entire_document: bool) -> list[Message]:
        """Return the messages for `text`. For a chunk, the schema is repeated after the text."""
        text = text.strip()
        if not is_entire_document:
            # After a long text, a small model no longer follows the schema at the start.
            text += f"\n\n---\n{self._extraction_schema.prompt_constraint.build_instruction()}"
        return self._prepend_preamble([*self._example_messages, _create_text_message(text)])

    def _prepend_preamble(self, messages: list[Message]) -> list[Message]:
        first_message, *other_messages = messages
        return [create_message("user", self._preamble + first_message["content"]), *other_messages]

    def _count_prompt_tokens(self, messages: list[Message]) -> int:
        return self._count_tokens(self._prepend_preamble([*messages, _create_text_message(".")]))

    def _select_examples(self, examples: list[FewShotExample]) -> list[Message]:
        """Return the messages of the best examples within the budget, in their original order."""
        selected_examples: dict[int, list[Message]] = {}
        oversized_count = 0
        base_token_count = token_count = self._count_prompt_tokens([])
        for index in rank_examples(examples, self._extraction_schema.prompt_constraint):
            messages = self._format_example(examples[index])
            example_token_count = self._count_prompt_tokens(messages) - base_token_count
            if token_count + example_token_count <= self._token_budget:
                selected_examples[index] = messages
                token_count += example_token_count
            elif (oversized_count := oversized_count + 1) == _MAX_OVERSIZED_EXAMPLES:
                break
        if examples and not selected_examples:
            warnings.warn(
                "no example fits in the model's context with a text, so the prompt has none; "
                "pass shorter examples, or load the model with a larger n_ctx",
                InputWarning,
                stacklevel=2,
            )
        _logger.info("the prompt includes %d of %d examples", len(selected_examples), len(examples))
        return [
            message for index in sorted(selected_examples) for message in selected_examples[index]
        ]

    def _format_example(self, example: FewShotExample) -> list[Message]:
        """Return `example` as a user and an assistant message, with dates as in its text."""
        answer = AnnotatedValue.from_value(example.value)
        source_dates = {}
        for path, node in answer.iterate_scalars():
            field = self._extraction_schema.get_field(path)
            if field.requires_conversion and field.formats:
                source_dates[path] = AnnotatedValue(
                    dates.find_source_date(example.text, str(node.content)) or node.content
                )
        value = answer.replace_nodes(source_dates).value
        if isinstance(value, dict):
            declared_properties = self._extraction_schema.prompt_constraint.view.all_properties
            value = {key: value[key] for key in declared_properties if key in value} | value
        return [
            _create_text_message(example.text.strip()),
            create_message("assistant", add_data_delimiters(format_json(value))),
        ]
