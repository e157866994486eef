"""Splits an output into its constrained parts, each with its masked steps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from constrain.constraints.base import Constraint
from constrain.constraints.template import TemplateConstraint
from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.masked_steps import MaskedStep


class ConstrainedPart(NamedTuple):
    pointer: str
    constraint: Constraint
    text: bytes
    masked_steps: list[MaskedStep]
    """The steps in this part, with offsets relative to `text`."""


def iterate_constrained_parts(
    cursor: ReplyCursor, masked_steps: Sequence[MaskedStep]
) -> Iterator[ConstrainedPart]:
    """Yield the arguments of each tool call, or the answer, or each placeholder of a template."""

    def create_part(pointer: str, constraint: Constraint, text: bytes) -> ConstrainedPart:
        part_steps = [
            step for step in masked_steps if step.pointer == pointer and step.offset <= len(text)
        ]
        return ConstrainedPart(pointer, constraint, text, part_steps)

    reply = cursor.reply
    parts = cursor.get_parts()
    for index, call in enumerate(parts.calls):
        assert reply.tools is not None
        yield create_part(
            f"/tool_calls/{index}/arguments",
            reply.tools.argument_constraints[call.name],
            call.arguments,
        )
    if parts.answer is not None:
        yield from expand_placeholders(create_part("", reply.constraint, parts.answer))


def expand_placeholders(parent_part: ConstrainedPart) -> Iterator[ConstrainedPart]:
    if not isinstance(parent_part.constraint, TemplateConstraint):
        yield parent_part
        return
    text = parent_part.text
    placeholders = parent_part.constraint.match_placeholders(text)
    next_starts = [*(placeholder.start for placeholder in placeholders[1:]), len(text) + 1]
    for (name, constraint, start, end), next_start in zip(placeholders, next_starts, strict=True):
        nearby_steps = (
            step for step in parent_part.masked_steps if step.offset < max(next_start, end + 1)
        )
        mapped_steps = (_map_step_to_placeholder(step, text, start, end) for step in nearby_steps)
        pointer = f"{parent_part.pointer}/{name}"
        yield from expand_placeholders(
            ConstrainedPart(pointer, constraint, text[start:end], list(filter(None, mapped_steps)))
        )


def _map_step_to_placeholder(
    masked_step: MaskedStep, text: bytes, start: int, end: int
) -> MaskedStep | None:
    """Return `masked_step` relative to the placeholder `text[start:end]`, or None if unrelated."""
    offset = masked_step.offset
    top_token = masked_step.top_token
    if start <= offset <= end:
        return masked_step._replace(offset=offset - start)
    if top_token is None or not top_token.piece:
        return None
    if offset > end:
        # The template's period after "3" may have been the model's decimal point before "5".
        piece = text[end:offset] + top_token.piece
        return masked_step._replace(
            offset=end - start, retained_probability=1.0, top_token=top_token._replace(piece=piece)
        )
    fixed_text = text[offset:start]
    if not top_token.piece.startswith(fixed_text) or top_token.piece == fixed_text:
        return None
    return masked_step._replace(
        offset=0, top_token=top_token._replace(piece=top_token.piece[len(fixed_text) :])
    )
