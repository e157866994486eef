"""Detects distorted values by examining the masked steps of a finished output."""

from collections.abc import Iterator
from itertools import islice

from constrain.constraints.base import Constraint
from constrain.constraints.json_schema import JsonConstraint
from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.masked_steps import MIN_RETAINED_PROBABILITY, MaskedStep, MaskedTopToken
from constrain.faithfulness.clause_distortions import find_changed_clause
from constrain.faithfulness.formatted_arguments import (
    find_tag_truncated_strings,
    map_masked_steps_to_json,
)
from constrain.faithfulness.json_distortions import find_json_distortions
from constrain.faithfulness.parts import iterate_constrained_parts
from constrain.faithfulness.rejections import Rejection, RejectionCause
from constrain.faithfulness.resolution import Resolution
from constrain.faithfulness.steps import DivergentStep, LookaheadFunction
from constrain.faithfulness.text_distortions import find_text_distortions
from constrain.results import Spoil

_MAX_DISTORTIONS = 16
"""One distortion rejects an output. Each additional one costs a few forward passes to report."""


def find_distortions(
    cursor: ReplyCursor,
    lookahead: LookaheadFunction | None,
    resolution: Resolution | None,
    *,
    is_chat: bool,
    is_unresolved: bool,
) -> list[tuple[Spoil, float]]:
    """Return the distorted values of a valid output, each with the probability the mask retained.

    Args:
        cursor: The finished output.
        lookahead: Continues from a masked step. With None, only its top token is known.
        resolution: The result of answer resolution, if that ran.
        is_chat: False for a raw completion.
        is_unresolved: True if the output required answer resolution and the backend cannot run it.
    """
    constraint = cursor.reply.constraint
    has_answer = not cursor.get_parts().calls
    if (
        resolution
        and has_answer
        and (resolution.rejection or (resolution.text and not cursor.steered))
    ):
        distortion = resolution.find_distortion(constraint, cursor.text)
        return [] if distortion is None else [(distortion, 0.0)]
    distortions = [
        *find_tag_truncated_strings(cursor, lookahead),
        *_find_step_distortions(cursor, lookahead, is_chat),
    ]
    if (
        is_unresolved
        and has_answer
        and not (distortions or cursor.steered)
        and (piece := _find_forbidden_start(cursor))
    ):
        distortion = Rejection(RejectionCause.UNRESOLVED, piece).find_distortion(
            constraint, cursor.text, ""
        )
        return [] if distortion is None else [(distortion, 0.0)]
    return distortions


def _find_forbidden_start(cursor: ReplyCursor) -> str | None:
    """Return the top token at the start of the answer if the mask forbade it, otherwise None."""
    content = cursor.answer.lstrip(b'"').lower()
    content_start = len(cursor.answer) - len(content)
    for step in cursor.masked_steps:
        if step.top_token and not step.pointer and step.offset <= content_start:
            piece = step.top_token.piece
            if piece.strip(b' \n"') and not content.startswith(piece.strip().lower()):
                return piece.decode(errors="replace")
    return None


def _find_step_distortions(
    cursor: ReplyCursor, lookahead: LookaheadFunction | None, is_chat: bool
) -> list[tuple[Spoil, float]]:
    distortions: list[tuple[Spoil, float]] = []
    if not cursor.masked_steps:
        return distortions
    # Skip the forced completion suffix, which `closed` already reports.
    last_index = cursor.token_count_before_completion if cursor.steered else len(cursor.tokens)
    masked_steps = [
        step
        for step in map_masked_steps_to_json(cursor, lookahead)
        if step.step_index <= last_index
    ]
    for pointer, constraint, text, part_steps in iterate_constrained_parts(cursor, masked_steps):
        if constraint.is_unconstrained or constraint.is_choice:
            continue
        steps = [
            DivergentStep(masked_step, masked_step.top_token, lookahead)
            for masked_step in part_steps
            if masked_step.top_token and _is_preferred_token(masked_step.top_token)
        ]
        distortion_iterator = _find_part_distortions(constraint, text, steps, part_steps)
        part_distortions = list(islice(distortion_iterator, _MAX_DISTORTIONS - len(distortions)))
        # Fixed text follows a template's placeholder, so the model does not choose where it ends.
        if not (part_distortions or pointer or constraint.is_json):
            part_distortions = list(find_changed_clause(constraint, text, steps, is_chat))
        for distortion, step in part_distortions:
            probability = step.top_token.allowed_probability
            distortions.append((distortion.prefix_pointer(pointer), probability))
            if len(distortions) == _MAX_DISTORTIONS:
                return distortions
    return distortions


def _is_preferred_token(top_token: MaskedTopToken) -> bool:
    """Return False for an end or whitespace token less probable than the allowed tokens' total."""
    return bool(top_token.piece.strip()) or top_token.probability >= top_token.allowed_probability


def _find_part_distortions(
    constraint: Constraint, text: bytes, steps: list[DivergentStep], masked_steps: list[MaskedStep]
) -> Iterator[tuple[Spoil, DivergentStep]]:
    if not steps:
        return iter(())
    if isinstance(constraint, JsonConstraint):
        return find_json_distortions(constraint, text, steps)
    forced_offsets = {
        step.offset for step in masked_steps if step.retained_probability < MIN_RETAINED_PROBABILITY
    }
    return find_text_distortions(constraint, text, steps, forced_offsets)
