"""The `Matcher` interface and the types that it returns."""

import copy
import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from constrain.matchers.vocabulary import LogitsArray, TokenBitmask, TokenMask, Vocabulary

NEGLIGIBLE_LOGIT_MARGIN = 12.0
"""A token this far below an allowed token's logit is over 100,000 times less probable."""


class CompletionFailure(enum.Enum):
    """The reason that a search for a completion suffix returned no suffix."""

    IMPOSSIBLE = enum.auto()
    """No suffix exists: the output is in a dead end."""
    UNKNOWN = enum.auto()
    """The search reached its limit, so a suffix may exist."""
    DEFERRED = enum.auto()
    """Like `UNKNOWN`, but the matcher throttles its searches, so the caller need not back off."""


class RawToolCall(NamedTuple):
    """An unvalidated, possibly incomplete tool call."""

    name: str
    arguments: bytes
    """The arguments as JSON."""
    formatted_arguments: bytes | None = None
    """The arguments as generated, if the model uses an `ArgumentFormat`."""


class OutputParts(NamedTuple):
    """The parts of an output, without markup. A part that has not started is None."""

    reasoning: bytes | None = None
    answer: bytes | None = None
    calls: tuple[RawToolCall, ...] = ()
    unparsed_call: bytes | None = None
    """The text after the prefix of a tool call in an unsupported format."""


class ActiveSegment(NamedTuple):
    """The part of an output that the next token belongs to."""

    pointer: str
    """Empty for the answer. For a tool call, its JSON pointer in `Generation.overruled`."""
    start: int
    """The byte offset of the part in the output."""
    has_argument_format: bool = False
    """True for tool call arguments in a format other than JSON."""


class Matcher(ABC):
    """The constraint state of one output. A matcher consumes bytes and ignores end tokens."""

    vocabulary: Vocabulary
    is_unconstrained = False
    """True if every token is allowed, so no mask is needed."""
    has_dead_ends = True
    """False if every allowed prefix can be completed."""

    @abstractmethod
    def compute_token_masks(self) -> tuple[TokenMask, TokenMask | None]:
        """Return a new mask of the possible next tokens, and a mask of the unverified ones.

        The caller must confirm an unverified token with `can_accept_bytes`. The second mask is None
        if the first is exact.
        """

    def compute_bitmask(self) -> TokenBitmask:
        """Return the first mask of `compute_token_masks` as a new bitmask."""
        return np.packbits(self.compute_token_masks()[0], bitorder="little")

    @property
    def inner_matcher(self) -> Matcher | None:
        """The wrapped matcher from whose mask the next mask is derived, if any."""
        return None

    @abstractmethod
    def can_accept_bytes(self, piece: bytes) -> bool: ...

    @abstractmethod
    def accept_bytes(self, piece: bytes) -> None:
        """Advance the state by `piece`, which must satisfy `can_accept_bytes`."""

    @abstractmethod
    def is_accepting(self) -> bool:
        """Return True if the output is complete and valid at this point."""

    def fork(self) -> Self:
        """Return a copy that can be advanced independently."""
        return copy.copy(self)

    def is_terminated(self) -> bool:
        """Return True only if no further byte can be accepted."""
        return False

    def compute_forced_token(self) -> int | None:
        """Return the only token in the mask, or None if none is cheap to determine.

        The caller must confirm the token with `can_accept_bytes`.
        """
        return None

    def compute_forced_bytes(self) -> bytes:
        """Return the bytes that must follow, as far as they are cheap to determine."""
        return b""

    def find_completion_suffix(
        self, piece: bytes, remaining_token_count: float, previous_suffix: bytes | None
    ) -> bytes | CompletionFailure:
        """Return a short suffix that completes the output after `piece`, or the failure reason.

        Args:
            piece: Bytes to append to the output before the search. The state does not change.
            remaining_token_count: The token budget for the suffix. If it is large, the result may
                be an estimate.
            previous_suffix: A suffix that was valid before `piece`, as a hint.
        """
        return CompletionFailure.UNKNOWN

    def tokenize_bytes(self, data: bytes) -> tuple[int, ...] | None:
        return self.vocabulary.spell(data)

    def get_token_piece(self, token: int) -> bytes | None:
        """Return the bytes that `token` adds to the output, or None for a disallowed token type."""
        return self.vocabulary.text_of(token) or None

    @property
    def answer_start(self) -> int:
        """The number of leading output bytes that are not part of the constrained text."""
        return 0

    def split_output(self, data: bytes, is_final: bool) -> OutputParts:
        """Split the output `data` into parts. Omit possible partial markup unless `is_final`."""
        return OutputParts(answer=data[self.answer_start :])

    def get_active_segment(self) -> ActiveSegment | None:
        """Return the segment of the next token.

        The result is None in reasoning and in markup, where masking cannot distort a value.
        """
        return ActiveSegment("", self.answer_start)

    @property
    def is_valid_if_truncated(self) -> bool:
        """True if the output is in unconstrained text, which needs no completion suffix."""
        return self.is_unconstrained

    @property
    def is_reasoning(self) -> bool:
        return False

    def force_reasoning_end(self) -> None:
        """Force the end marker of the reasoning. Requires `is_reasoning`."""
        raise NotImplementedError


def strip_partial_marker(data: bytes, markers: Iterable[bytes]) -> bytes:
    """Return `data` without its longest suffix that is a proper prefix of one of `markers`."""
    partial_length = 0
    for marker in markers:
        start = data.find(marker[:1], max(len(data) - len(marker) + 1, 0))
        while start >= 0 and not marker.startswith(data[start:]):
            start = data.find(marker[:1], start + 1)
        if start >= 0:
            partial_length = max(partial_length, len(data) - start)
    return data[: len(data) - partial_length]


def iterate_top_tokens(logits: LogitsArray) -> Iterator[int]:
    """Yield the indexes of the finite `logits` in descending order, overwriting `logits`."""
    for _ in range(min(32, len(logits))):
        index = int(logits.argmax())
        if logits[index] == -np.inf:
            return
        logits[index] = -np.inf
        yield index
    remaining_tokens = np.flatnonzero(logits > -np.inf)
    yield from remaining_tokens[np.argsort(-logits[remaining_tokens], kind="stable")].tolist()
