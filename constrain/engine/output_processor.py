"""Validates and reports the raw result of a local or remote backend."""

import contextlib
import dataclasses
import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from constrain.constraints.base import Constraint
from constrain.constraints.reply import ReplySpec
from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.options import Options
from constrain.decoding.truncation import (
    TOKEN_LIMIT_FINISH_REASONS,
    TRUNCATION_MESSAGES,
    OnSpoiled,
    warn_closed_early,
)
from constrain.engine.telemetry import report_generation
from constrain.errors import (
    ConstrainError,
    GenerationFailed,
    InvalidOutput,
    OutOfTokens,
    SpoiledValue,
)
from constrain.faithfulness.masked_values import find_masked_values
from constrain.matchers.base import RawToolCall
from constrain.matchers.vocabulary import get_byte_vocabulary
from constrain.results import FinishReason, Generation, Producer, Spoil, ToolCall


class ToolCallIds(dict[int, str]):
    """The id of each tool call by index, created on first use, since a stream emits ids early."""

    def __missing__(self, index: int) -> str:
        # Mistral's templates accept only ids of nine letters or digits.
        return self.setdefault(index, secrets.token_hex(5)[:9])


class RawResult(NamedTuple):
    """A backend's output before validation."""

    generation: Generation
    """Every field that the backend knows. `value` and `tool_calls` are unset."""
    error: Exception | None
    """Set if the backend failed or the output is incomplete."""
    tool_calls: Mapping[int, RawToolCall]
    call_ids: ToolCallIds
    add_distortions: Callable[[Generation], Generation]
    """Sets `spoils` and `overruled`. It may run the model, so only a valid output is passed."""
    diagnose_invalid_text: Callable[[Constraint, str, str], ConstrainError | None]
    """Receives a constraint, the text that violates it, and the JSON pointer of that text.
    Returns a more specific error than `InvalidOutput`, if the backend knows the cause."""


@dataclasses.dataclass(frozen=True)
class OutputProcessor:
    """Converts a `RawResult` to a `Generation` or an error, and reports it to telemetry."""

    reply: ReplySpec
    on_spoiled: OnSpoiled
    options: Options | None = None
    """The sampling options to report, if they are known."""
    remote_model: str | None = None
    """The requested model name, or None for a local model."""

    def process(self, raw_result: RawResult, *, enable_warning: bool = True) -> Generation:
        """Like `validate`, but apply `on_spoiled`, and warn if the output was closed early."""
        generation = self.validate(raw_result)
        if error := self._get_distortion_error(generation):
            raise error
        if generation.closed and enable_warning:
            warn_closed_early()
        return generation

    def validate(self, raw_result: RawResult) -> Generation:
        """Return the valid output, even if it has `spoils`. User validators run in this thread."""
        try:
            generation = raw_result.add_distortions(self._parse_output(raw_result))
        except Exception as error:
            self._report_result(mark_failed(raw_result.generation, error), error)
            raise
        self._report_result(generation, self._get_distortion_error(generation))
        return generation

    def _report_result(self, generation: Generation, error: Exception | None) -> None:
        report_generation(generation, self.reply.constraint, self.options, error, self.remote_model)

    def _get_distortion_error(self, generation: Generation) -> SpoiledValue | None:
        should_raise = generation.spoils and self.on_spoiled == "raise"
        return SpoiledValue(generation, generation.spoils) if should_raise else None

    def _parse_output(self, raw_result: RawResult) -> Generation:
        if raw_result.error is not None:
            raise raw_result.error
        generation = raw_result.generation
        if tool_calls := self._parse_tool_calls(raw_result):
            return dataclasses.replace(generation, tool_calls=tool_calls)
        with _diagnose_errors(raw_result, self.reply.constraint, generation.text, ""):
            value = self.reply.constraint.validate_text(generation.text)
        return dataclasses.replace(generation, value=value)

    def _parse_tool_calls(self, raw_result: RawResult) -> tuple[ToolCall, ...]:
        """Validate the calls, including the tool choice, which a remote server may ignore."""
        tools = self.reply.tools
        text = raw_result.generation.text
        calls = []
        for index, call in raw_result.tool_calls.items():
            if tools is None or call.name not in tools.tool_choice.matcher_factories:
                raise InvalidOutput(
                    f"the model called {call.name}, which is not an allowed tool", text
                )
            arguments = call.arguments.decode(errors="replace")
            pointer = f"/tool_calls/{index}/arguments"
            with _diagnose_errors(
                raw_result, tools.argument_constraints[call.name], arguments, pointer
            ):
                calls.append(tools.validate_call(raw_result.call_ids[index], call))
        if tools is not None and tools.tool_choice.is_required and not calls:
            raise InvalidOutput("a tool call was required, but the model called none", text)
        if tools is not None and not tools.tool_choice.allow_parallel_calls and len(calls) > 1:
            raise InvalidOutput(
                f"the model made {len(calls)} calls, but parallel calls are disabled", text
            )
        return tuple(calls)


@contextlib.contextmanager
def _diagnose_errors(
    raw_result: RawResult, constraint: Constraint, text: str, pointer: str
) -> Iterator[None]:
    """Replace an `InvalidOutput` with the backend's more specific error, if it has one."""
    try:
        yield
    except InvalidOutput as error:
        if specific_error := raw_result.diagnose_invalid_text(constraint, text, pointer):
            raise specific_error from error
        if raw_result.generation.closed:
            error.add_note("The output was closed early; a larger max_tokens may help.")
        raise


def mark_failed(generation: Generation, error: Exception) -> Generation:
    """Return the unvalidated `generation` as a failed batch row or attempt, with `error` set."""
    is_interrupted = generation.finish_reason in (FinishReason.CANCELLED, FinishReason.TIME_LIMIT)
    has_finish_reason = is_interrupted or isinstance(error, OutOfTokens)
    return dataclasses.replace(
        generation,
        error=str(error) if isinstance(error, ConstrainError) else repr(error),
        finish_reason=generation.finish_reason if has_finish_reason else FinishReason.ERROR,
        overruled=error.overruled if isinstance(error, SpoiledValue) else generation.overruled,
        spoils=error.spoils if isinstance(error, SpoiledValue) else (),
    )


def create_empty_failure(error: Exception, producer: Producer) -> Generation:
    """Return the failed batch row for a prompt that produced no output."""
    generation = Generation[Any](text="", finish_reason=FinishReason.ERROR, producer=producer)
    return mark_failed(generation, error)


def create_raw_result(
    cursor: ReplyCursor,
    finish_reason: FinishReason,
    call_ids: ToolCallIds,
    details: dict[str, Any],
    find_distortions: Callable[[], Sequence[tuple[Spoil, float]]],
    error: Exception | None = None,
) -> RawResult:
    """Return the raw result of a local output.

    Args:
        cursor: The state after the last token.
        finish_reason: Why decoding stopped, if not at an end token.
        call_ids: The tool call ids, which a stream may already have emitted.
        details: Additional fields of the `Generation`.
        find_distortions: Returns each distorted value, with the probability that the mask retained.
        error: The error that stopped decoding, if any.
    """
    parts = cursor.get_parts()
    call_format = cursor.reply.reply_format.call_format
    partial_result: Generation = Generation(
        text=cursor.text,
        finish_reason=finish_reason,
        reasoning=None if parts.reasoning is None else parts.reasoning.decode(errors="replace"),
        tool_format=None if call_format is None else call_format.name,
        reasoning_token_count=_count_reasoning_tokens(parts.reasoning, cursor),
        **{"generated_token_count": len(cursor.tokens), **details},
    )
    is_closed = cursor.steered
    if error is None:
        if status := _get_finish_status(cursor, finish_reason):
            finish_reason, is_closed = status
        else:
            error = _create_incomplete_error(cursor, partial_result)
    if error is None and parts.unparsed_call is not None:
        assert call_format is not None
        error = cursor.create_error(
            f"the model began a tool call with {call_format.unparsed_call_prefix}, in a format "
            'that constrain cannot read. Pass choice="required" to constrain the call to JSON'
        )

    def add_distortions(generation: Generation) -> Generation:
        masked_values = find_masked_values(cursor)
        distortions = find_distortions()
        probabilities = {
            distortion.pointer: float(f"{probability:.3g}")
            for distortion, probability in distortions
        }
        spoils = tuple(distortion for distortion, _ in distortions)
        return dataclasses.replace(
            generation, overruled=probabilities | masked_values, spoils=spoils
        )

    return RawResult(
        dataclasses.replace(partial_result, finish_reason=finish_reason, closed=is_closed),
        error,
        dict(enumerate(parts.calls)),
        call_ids,
        add_distortions,
        lambda *_: _create_incomplete_error(cursor, partial_result) if cursor.is_trimmed else None,
    )


def _count_reasoning_tokens(reasoning: bytes | None, cursor: ReplyCursor) -> int:
    """Return the number of tokens in `cursor` up to the end of `reasoning`."""
    if not reasoning:
        return 0
    end = cursor.data.find(reasoning) + len(reasoning)
    token_lengths = (len(cursor.vocabulary.pieces[token]) for token in cursor.tokens)
    return sum(start < end for start in itertools.accumulate(token_lengths, initial=0))


def _get_finish_status(
    cursor: ReplyCursor, truncation_reason: FinishReason
) -> tuple[FinishReason, bool] | None:
    """Return the finish reason and the `closed` flag, or None if the output is incomplete."""
    if cursor.is_trimmed:
        parts = cursor.get_parts()
        if parts.calls:
            is_complete = not _can_add_tool_call(cursor)
        else:
            is_complete = _is_complete_after_stop(parts.answer, cursor.reply.constraint)
        if not is_complete:
            return None
        finish_reason = truncation_reason
    elif cursor.ended or cursor.must_end():
        finish_reason = FinishReason.EOS_TOKEN
    elif cursor.matcher.is_valid_if_truncated:
        finish_reason = truncation_reason
    elif truncation_reason in TOKEN_LIMIT_FINISH_REASONS and cursor.may_close and cursor.can_end():
        return truncation_reason, True
    else:
        return None

    if cursor.steered:
        return (
            truncation_reason
            if truncation_reason in TOKEN_LIMIT_FINISH_REASONS
            else FinishReason.MAX_TOKENS
        ), True
    return finish_reason, False


def _can_add_tool_call(cursor: ReplyCursor) -> bool:
    """Return True if another tool call could follow the truncated `cursor.data`."""
    reply = cursor.reply
    assert reply.tools is not None and reply.reply_format.call_format is not None
    if (
        not reply.tools.tool_choice.allow_parallel_calls
        or reply.reply_format.call_format.separator is None
    ):
        return False
    # `cursor.matcher` has also consumed the text after the truncation point.
    matcher = reply.create_matcher(cursor.vocabulary, cursor.max_tokens)
    if not matcher.can_accept_bytes(cursor.data):
        return True
    matcher.accept_bytes(cursor.data)
    return not matcher.is_terminated()


def _is_complete_after_stop(answer: bytes | None, constraint: Constraint) -> bool:
    """Return True if a stop string or criterion cannot have shortened the value, as 26 to 2."""
    if answer is None or constraint.is_unconstrained:
        return answer is not None
    matcher = constraint.create_matcher(get_byte_vocabulary())
    if not matcher.can_accept_bytes(answer):
        return False
    matcher.accept_bytes(answer)
    return matcher.is_terminated() or not matcher.compute_token_masks()[0].any()


def _create_incomplete_error(cursor: ReplyCursor, partial_result: Generation) -> GenerationFailed:
    """Return the error for an incomplete output: `OutOfTokens` if it reached a token limit."""
    cause = TRUNCATION_MESSAGES.get(partial_result.finish_reason)
    reason = f"the output is unfinished after {len(cursor.tokens)} tokens: {cause}"
    if partial_result.finish_reason not in TOKEN_LIMIT_FINISH_REASONS:
        return cursor.create_error(reason)
    if not cursor.may_close:
        reason += (
            ". Increase max_tokens or the context size, "
            'or pass on_budget="close" to force a valid suffix'
        )
    text = cursor.data.decode(errors="replace")
    return OutOfTokens(reason, text, dataclasses.replace(partial_result, error=reason))
