"""Detects a clause or item that a regex or grammar mask has dropped, added or replaced."""

import re
from collections.abc import Iterator, Sequence

from constrain.constraints.base import Constraint
from constrain.decoding.masked_steps import MIN_RETAINED_PROBABILITY
from constrain.faithfulness.steps import (
    EOS_MARKER,
    DivergentStep,
    allows_character_class,
    create_matcher_at_prefix,
)
from constrain.matchers.base import Matcher
from constrain.results import Spoil

_FORMATTING_BYTES = b" \t\r\n\"'`*"
_NEXT_TERM = re.compile(rb"[\s\"'*,;]*+(?:`|\0|\w++\W|[^\w\s].)", re.DOTALL)
_ANSWER_END = re.compile(
    rb"[\s\"'*]*+(?:[.!?;]++[\s\"'*]*+)?(?:`|\0)|[\"'*]*+[.!?][\s\"'*]|[.!?;]\Z"
)
_ITEM_SEPARATORS = (b" ", b"\n", b",", b";", b"|")
_REMEDY = 'Extend the constraint, or pass on_spoiled="keep" to accept the nearest valid text.'


def find_changed_clause(
    constraint: Constraint, text: bytes, steps: Sequence[DivergentStep], is_chat: bool
) -> Iterator[tuple[Spoil, DivergentStep]]:
    """Yield the first of `steps` at which `text` diverges from the unconstrained continuation."""
    is_grammar = constraint.grammar_text is not None
    matcher = create_matcher_at_prefix(constraint, b"")
    offset = 0
    # At offset 0 the mask only selects the format.
    for step in sorted((step for step in steps if step.offset), key=lambda step: step.offset):
        matcher.accept_bytes(text[offset : step.offset])
        offset = step.offset
        if matcher.is_terminated() and text[:offset].endswith((b";", b"\n")):
            return
        remainder = text[offset:]
        if not remainder.strip(_FORMATTING_BYTES + b";."):
            is_changed = _is_truncated(matcher, step, is_grammar, is_chat)
        else:
            is_changed = (is_grammar or matcher.is_accepting()) and _is_replaced(remainder, step)
        if is_changed:
            continuation = step.get_unconstrained_text(b"", _NEXT_TERM).removesuffix(EOS_MARKER)
            answer = (text[:offset] + continuation).decode(errors="replace")
            output = text.decode(errors="replace")
            reason = f"the model was writing {answer!r}, but the constraint made it {output!r:.200}"
            yield Spoil("", answer, output, reason, remedy=_REMEDY), step
            return


def _is_truncated(matcher: Matcher, step: DivergentStep, is_grammar: bool, is_chat: bool) -> bool:
    """Return True if the model would have continued an output that ends at `step`."""
    can_continue = any(_can_follow(matcher, separator) for separator in _ITEM_SEPARATORS)
    if not (can_continue or is_grammar) or _ANSWER_END.match(step.piece):
        return False
    continuation = step.get_unconstrained_text(b"", _NEXT_TERM)
    if _ANSWER_END.match(continuation):
        return False
    whitespace = re.match(rb"[;\s]*", continuation)
    if whitespace is None or b"\n" not in whitespace[0]:
        return True
    if not is_chat:
        # A raw completion never reaches an end token, so a line break ends free text.
        return can_continue and not _is_free_text(matcher)
    is_terminated = b";" in whitespace[0] or whitespace[0].count(b"\n") > 1
    return can_continue or not is_terminated


def _can_follow(matcher: Matcher, separator: bytes) -> bool:
    """Return True if `separator` can lead to more text, and is not just a terminator."""
    if not matcher.can_accept_bytes(separator):
        return False
    matcher = matcher.fork()
    matcher.accept_bytes(separator)
    return not matcher.is_terminated()


def _is_free_text(matcher: Matcher) -> bool:
    if not matcher.can_accept_bytes(b" "):
        return False
    matcher = matcher.fork()
    matcher.accept_bytes(b" ")
    return allows_character_class(matcher, "a")


def _is_replaced(remainder: bytes, step: DivergentStep) -> bool:
    """Return True if `remainder`, the output from `step` on, replaces the model's next term."""
    is_formatting = not step.piece.strip(_FORMATTING_BYTES)
    if (
        step.masked_step.retained_probability >= MIN_RETAINED_PROBABILITY
        and step.top_token.probability <= 0.5
        and not is_formatting
    ):
        return False
    piece = step.get_unconstrained_text(b"", _NEXT_TERM) if is_formatting else step.piece
    expected = piece.translate(None, _FORMATTING_BYTES).lower()
    actual = remainder.translate(None, _FORMATTING_BYTES).lower() + EOS_MARKER
    return not (actual.startswith(expected) or expected.startswith(actual[:-1] or EOS_MARKER))
