"""The causes for which answer resolution rejects a value, and their `Spoil` reports."""

import enum
import json
from typing import Any, NamedTuple

from constrain.constraints.base import Constraint
from constrain.constraints.template import TemplateConstraint
from constrain.faithfulness import equivalence, limit_messages
from constrain.faithfulness.answer_formats import ANSWER_KEY, get_root_schemas
from constrain.results import Spoil
from constrain.utils.numbers import parse_number

_MAX_QUOTED_CHARACTERS = 160


class RejectionCause(enum.Enum):
    """Each value is a reason template and a remedy. `{value}` is `Rejection.value`."""

    INVALID = (
        "the model answered {value}, but {limit}",
        "Widen the constraint, or state the expected format in the prompt.",
    )
    DECLINED = (
        "the model gave no value; it answered {free_answer}",
        "If the prompt may have no such value, allow for that, as with int | None.",
    )
    UNCERTAIN = (
        "the model answered {free_answer}, and only guessed {value} when asked for the value",
        "State the expected answer's format or options in the prompt, or use a larger model.",
    )
    TRUNCATED = (
        "the model's free answer had not ended after {value} tokens: {free_answer}",
        "Give the constraint a higher max_reasoning_tokens, or ask for a shorter answer.",
    )
    CONTEXT_FULL = (
        "the context filled up before the model had answered: {free_answer}",
        "Shorten the prompt, or load the model with a larger context.",
    )
    BLOCKED = (
        "the model answered {value}, which an option or a processor has banned",
        "Check banned_tokens, logit_bias and the logits processors.",
    )
    UNRESOLVED = (
        "the model would have begun with {value}, so the output may be a guess",
        "A call of this kind cannot resolve the answer, as constrain.generate can. "
        "Ask for the bare value in the prompt, or pass answer_first=False.",
    )


class Rejection(NamedTuple):
    cause: RejectionCause
    value: str = ""
    """The model's answer. For `TRUNCATED`, the token limit."""
    pointer: str = ""
    allow_reformatting: bool = False
    """True if `value` is the model's answer, so that the mask may add or change its separators."""

    def find_distortion(
        self, constraint: Constraint, output: str, free_answer: str
    ) -> Spoil | None:
        """Return a `Spoil`, or None if the masked `output` is equivalent to the rejected value."""
        if isinstance(constraint, TemplateConstraint) and self.pointer:
            data = output.encode()
            placeholders = {
                f"/{placeholder.name}": placeholder
                for placeholder in constraint.match_placeholders(data)
            }
            _, constraint, start, end = placeholders[self.pointer]
            output = data[start:end].decode()
        is_wrapped = constraint.wrapped_scalar is not None
        pointer = f"/{ANSWER_KEY}" if is_wrapped else self.pointer
        constraint = constraint.wrapped_scalar or constraint
        schemas = get_root_schemas(constraint)
        number_schemas = [schema for schema in schemas if schema.kind == "number"]
        string_schemas = [schema for schema in schemas if schema.kind == "string"]
        is_invalid = self.cause is RejectionCause.INVALID
        can_reformat = not (number_schemas or pointer or constraint.grammar_text)
        if (
            self.allow_reformatting
            and can_reformat
            and equivalence.is_equivalent(self.value, output)
        ):
            return None

        number = parse_number(self.value) if is_invalid and number_schemas else None
        limit = None
        if number is not None:
            limit = limit_messages.describe_number_violation(number, number_schemas)
        elif string_schemas:
            limit = limit_messages.describe_length_violation(self.value, True, string_schemas)
        is_numeral = parse_number(self.value) is not None
        reason_template, remedy = self.cause.value
        reason = reason_template.format(
            value=self.value if is_numeral else _quote_text(self.value),
            free_answer=_quote_text(free_answer),
            limit=limit or "the constraint does not allow that",
        )
        answer = self.value if is_invalid else free_answer or self.value
        bounds = limit_messages.get_numeric_bounds(number_schemas)
        value: Any = json.loads(output) if constraint.is_json else output
        value = value[ANSWER_KEY] if is_wrapped else value
        return Spoil(pointer, answer if number is None else number, value, reason, bounds, remedy)


def is_retryable(distortion: Spoil) -> bool:
    """Return False if the model had no value, because a retry would only make it invent one."""
    return distortion.remedy not in (
        cause.value[1] for cause in (RejectionCause.DECLINED, RejectionCause.UNCERTAIN)
    )


def _quote_text(text: str) -> str:
    is_long = len(text) > _MAX_QUOTED_CHARACTERS
    return repr(f"{text[:_MAX_QUOTED_CHARACTERS]}…" if is_long else text)
