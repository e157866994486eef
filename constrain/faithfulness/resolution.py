"""Answer resolution: the steps by which the model selects the value of a constrained call.

`resolve_answer` yields requests and receives responses, so the local scheduler and the remote
client drive the same steps. String matching only rejects a value, and never selects one.
"""

import enum
import functools
import json
from collections.abc import Callable, Generator
from typing import NamedTuple

from constrain.constraints.base import Constraint
from constrain.constraints.json_schema import JsonConstraint
from constrain.constraints.reply import ReplySpec
from constrain.faithfulness.alignment import align_answer, can_align_prefix
from constrain.faithfulness.answer_formats import (
    AnswerFormat,
    CodeBlockFormat,
    JsonFormat,
    ParsedAnswer,
    get_root_schemas,
    has_scalar_value,
    is_container,
    wrap_scalar,
)
from constrain.faithfulness.evidence import MIN_SUPPORTED_PROBABILITY, DirectAnswer, Evidence
from constrain.faithfulness.rejections import Rejection, RejectionCause
from constrain.faithfulness.statements import is_complete_statement, is_faithful_rewrite
from constrain.results import FinishReason, Spoil

DEFAULT_MAX_FREE_TOKENS = 1024
"""A higher limit lets longer reasoning end, and lets a model that repeats itself waste more."""
RESTATEMENT_INSTRUCTION = "Give your final answer only, as "
_NULL_INSTRUCTION = "If you did not give an answer, the value is null."
_NULL_PREFIX = "If you did not give an answer, use null. "

_MAX_UNCHANGED_TOKENS = 32
MAX_VALUE_TOKENS = 256
MIN_CONFIDENT_PROBABILITY = 0.8
"""For a value whose prompt already shows the constraint, or whose free answer is truncated."""
_MIN_DIRECT_PROBABILITY = 0.95
"""A lower threshold saves more free answers, and accepts more values that need reasoning."""


class ResolutionStep(enum.Enum):
    UNCHANGED_PROMPT = enum.auto()
    """The free answer, only for as long as it may satisfy the constraint as a whole."""
    DIRECT_ANSWER = enum.auto()
    """The instruction is added to the user's turn."""
    FREE_ANSWER = enum.auto()
    """The unconstrained answer to the unchanged prompt."""
    RESTATEMENT = enum.auto()
    """The instruction is a new user turn after the free answer."""


class ResolutionRequest(NamedTuple):
    """An unconstrained generation. One with an `answer_format` is greedy."""

    step: ResolutionStep
    max_tokens: int
    instruction: str = ""
    answer_format: AnswerFormat | None = None
    is_viable: Callable[[str], bool] = lambda text: True
    """Generation may stop once this returns False for the text so far."""
    min_probability: float = 0.0
    """Generation may stop once the probability is below this."""
    is_instruction_first: bool = False
    """Small models collapse to one label if the list of labels follows the text."""


class ResolutionResponse(NamedTuple):
    text: str
    finish_reason: FinishReason
    """`EOS_TOKEN` also at the closing delimiter, and `TOKEN_LIMIT` at a full context."""
    probability: float | None = None
    """The product of `get_token_probability` over the tokens, if the backend reports any."""

    @property
    def is_complete(self) -> bool:
        return self.finish_reason is FinishReason.EOS_TOKEN


class Resolution(NamedTuple):
    text: str | None
    """The output, or None if the model must write it under the mask after `request`."""
    request: ResolutionRequest
    free_answer: str | None = None
    rejection: Rejection | None = None
    """Why the output that the model writes under the mask will not be its answer."""

    def find_distortion(self, constraint: Constraint, output: str) -> Spoil | None:
        """Return a `Spoil` unless `output`, which satisfies `constraint`, is the model's answer."""
        rejection = self.rejection
        if self.text is not None and not _is_same_output(output, self.text, constraint):
            rejection = Rejection(RejectionCause.BLOCKED, self.text)
        return rejection and rejection.find_distortion(constraint, output, self.free_answer or "")


type ResolutionSteps = Generator[ResolutionRequest, ResolutionResponse | None, Resolution]
"""A driver responds with None to a step before the free answer that it cannot run."""


def requires_resolution(reply: ReplySpec, answer_first: bool | str) -> bool:
    constraint = reply.constraint
    if constraint.is_unconstrained or (
        reply.tools is not None and reply.tools.tool_choice.is_required
    ):
        return False
    if answer_first != "auto":
        return bool(answer_first)
    # An opening bracket shows the model the format, and `OwnWords` has no value to preserve.
    is_composed = isinstance(constraint, JsonConstraint) and constraint.is_composed_value(())
    return has_scalar_value(constraint) and not is_composed


def is_direct_answer(constraint: Constraint) -> bool:
    """Return True for a wrapped number or truth value that a free answer can do without seeing.

    Labels, bounds and descriptions are part of the question, so a prompt cannot omit those.
    """
    scalar = constraint.wrapped_scalar
    if not isinstance(scalar, JsonConstraint) or "string" in scalar.view.all_types:
        return False
    return all(view.keywords.keys() <= {"type", "anyOf"} for view in scalar.view.ways)


def resolve_answer(
    reply: ReplySpec, *, allow_direct_answer: bool, is_chat: bool = True
) -> ResolutionSteps:
    """Run the steps until the model has selected a value, or has failed to.

    Args:
        reply: The constraint, and `max_reasoning_tokens` as the limit of the free answer.
        allow_direct_answer: False to begin with the free answer.
        is_chat: False for a raw completion, which the model may never end.
    """
    constraint = reply.constraint
    max_free_tokens = reply.reasoning_options.max_reasoning_tokens
    if max_free_tokens is None:
        max_free_tokens = DEFAULT_MAX_FREE_TOKENS if is_chat else MAX_VALUE_TOKENS
    is_grammar = constraint.grammar_text is not None

    direct_answer = None
    # A model that is shown a grammar invents clauses to fit it, and free text may lead to a call.
    if allow_direct_answer and _has_short_value(constraint) and reply.tools is None:
        is_viable = functools.partial(can_align_prefix, constraint=constraint)
        max_tokens = min(_MAX_UNCHANGED_TOKENS, max_free_tokens)
        request = ResolutionRequest(
            ResolutionStep.UNCHANGED_PROMPT, max_tokens, is_viable=is_viable
        )
        response = yield request
        if response and (text := _align_response(response, constraint)) is not None:
            return Resolution(text, request, response.text.strip())
        answer_format = JsonFormat(constraint)
        request = ResolutionRequest(
            ResolutionStep.DIRECT_ANSWER,
            MAX_VALUE_TOKENS,
            f"Answer with JSON only: {answer_format.describe()}",
            answer_format,
            min_probability=MIN_SUPPORTED_PROBABILITY,
            is_instruction_first=_is_enumeration(constraint),
        )
        response = yield request
        if response:
            parsed = answer_format.parse(response.text if response.is_complete else "")
            direct_answer = DirectAnswer(parsed, response.probability or 0.0)
            if parsed.text is not None and direct_answer.probability >= _MIN_DIRECT_PROBABILITY:
                return Resolution(parsed.text, request)

    request = ResolutionRequest(ResolutionStep.FREE_ANSWER, max_free_tokens)
    response = yield request
    assert response is not None
    free_answer = response.text.strip()
    if (text := _align_response(response, constraint)) is not None:
        return Resolution(text, request, free_answer)
    if response.finish_reason is FinishReason.TOKEN_LIMIT:
        return Resolution(None, request, free_answer, Rejection(RejectionCause.CONTEXT_FULL))
    truncation = (
        None if response.is_complete else Rejection(RejectionCause.TRUNCATED, str(max_free_tokens))
    )
    if truncation and (is_grammar or not has_scalar_value(constraint)):
        return Resolution(None, request, free_answer, truncation)
    if is_grammar:
        return (yield from _restate_statement(constraint, free_answer))
    if has_scalar_value(constraint):
        return (yield from _restate_value(constraint, free_answer, direct_answer, truncation))
    instruction = f"{RESTATEMENT_INSTRUCTION}JSON. {constraint.build_instruction()}"
    return Resolution(
        None, ResolutionRequest(ResolutionStep.RESTATEMENT, 0, instruction), free_answer
    )


def _restate_value(
    constraint: Constraint,
    free_answer: str,
    direct_answer: DirectAnswer | None,
    truncation: Rejection | None,
) -> ResolutionSteps:
    """Request the value of `free_answer` as JSON.

    Args:
        constraint: Any constraint but a grammar, an object or a list.
        free_answer: The model's unconstrained answer.
        direct_answer: None if that step did not run.
        truncation: The rejection that applies if `free_answer` reached its token limit.
    """
    answer_format = JsonFormat(constraint)
    instruction = f"{RESTATEMENT_INSTRUCTION}JSON: {answer_format.describe()}."
    # A small model copies a null that ends the instruction, so an uncertain null is asked again.
    for full_instruction in (f"{instruction} {_NULL_INSTRUCTION}", _NULL_PREFIX + instruction):
        request = ResolutionRequest(
            ResolutionStep.RESTATEMENT, MAX_VALUE_TOKENS, full_instruction, answer_format
        )
        response = yield request
        assert response is not None
        parsed = answer_format.parse(response.text)
        evidence = Evidence(parsed, response.probability, free_answer, direct_answer)
        if not evidence.is_null_contradicted:
            break
    assert response is not None
    is_supported = response.is_complete and evidence.is_supported(_is_label(constraint))
    rejection = _find_invalid_value(response, parsed, free_answer, is_supported)
    if truncation and not _is_confident(response):
        rejection = truncation
    elif rejection is None and not is_supported:
        rejection = Rejection(RejectionCause.UNCERTAIN, ", ".join(parsed.values))
    return Resolution(None if rejection else parsed.text, request, free_answer, rejection)


def _restate_statement(constraint: Constraint, free_answer: str) -> ResolutionSteps:
    """Request the statement of `free_answer` in a code block, for the grammar `constraint`."""
    answer_format = CodeBlockFormat(constraint)
    instruction = f"{RESTATEMENT_INSTRUCTION}a code block."
    request = ResolutionRequest(
        ResolutionStep.RESTATEMENT, MAX_VALUE_TOKENS, instruction, answer_format
    )
    response = yield request
    assert response is not None
    parsed = answer_format.parse(response.text)
    if response.is_complete and parsed.text is None and parsed.values:
        instruction = f"Answer with {answer_format.describe()}"
        rewrite_request = ResolutionRequest(
            ResolutionStep.DIRECT_ANSWER, MAX_VALUE_TOKENS, instruction, answer_format
        )
        rewrite = yield rewrite_request
        text = answer_format.parse(rewrite.text).text if rewrite and rewrite.is_complete else None
        if text is not None and is_faithful_rewrite(
            text, parsed.values[0], free_answer, constraint
        ):
            return Resolution(text, rewrite_request, free_answer)
    rejection = _find_invalid_value(response, parsed, free_answer, allows_other_layout=False)
    if rejection is None and not is_complete_statement(parsed.values[0], free_answer):
        rejection = Rejection(RejectionCause.INVALID, free_answer)
    return Resolution(None if rejection else parsed.text, request, free_answer, rejection)


def _is_same_output(left: str, right: str, constraint: Constraint) -> bool:
    """A server may use another JSON layout, such as 2.0 for 2."""
    if constraint.is_json:
        return bool(json.loads(left) == json.loads(right))
    return left.strip() == right.strip()


def _has_short_value(constraint: Constraint) -> bool:
    """Return False for a grammar, a container, and a string that can hold the free answer."""
    if constraint.grammar_text is not None or is_container(constraint):
        return False
    schemas = get_root_schemas(constraint)
    return not schemas or not all(
        schema.kind == "string" and not schema.languages and schema.values is None
        for schema in schemas
    )


def _is_enumeration(constraint: Constraint) -> bool:
    schemas = get_root_schemas(constraint)
    return constraint.is_choice or any(
        schema.kind == "string" and schema.values for schema in schemas
    )


def _is_label(constraint: Constraint) -> bool:
    is_boolean = any(schema.kind == "boolean" for schema in get_root_schemas(constraint))
    return is_boolean or _is_enumeration(constraint)


def _align_response(response: ResolutionResponse, constraint: Constraint) -> str | None:
    if not response.is_complete:
        return None
    text = align_answer(response.text, constraint.wrapped_scalar or constraint)
    return None if text is None else wrap_scalar(text, constraint)


def _is_confident(response: ResolutionResponse) -> bool:
    return response.is_complete and (response.probability or 0) >= MIN_CONFIDENT_PROBABILITY


def _find_invalid_value(
    response: ResolutionResponse, parsed: ParsedAnswer, free_answer: str, allows_other_layout: bool
) -> Rejection | None:
    """Return the rejection of a restatement that is incomplete, null or invalid."""
    if response.finish_reason is FinishReason.TOKEN_LIMIT:
        return Rejection(RejectionCause.CONTEXT_FULL)
    if not parsed.values:
        is_bare_value = len(free_answer.split()) == 1
        return Rejection(
            RejectionCause.INVALID if is_bare_value else RejectionCause.DECLINED,
            free_answer,
            parsed.pointer,
        )
    if parsed.text is None or not response.is_complete:
        cause = RejectionCause.INVALID
        return Rejection(cause, parsed.values[0], parsed.pointer, allows_other_layout)
    return None
