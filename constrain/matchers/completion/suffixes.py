"""Search algorithms for a short suffix that completes an output."""

import heapq
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar.analysis.earley import EarleySet
from constrain.compiler.grammar.derivatives import UNKNOWN_MATCH, select_shortest
from constrain.compiler.json_schema.incremental_validator import (
    IncrementalValidator,
    ValueRejection,
)
from constrain.matchers.base import CompletionFailure, Matcher

_MAX_CHARACTERS_PER_CLASS = 10
_MAX_BACKTRACK_BYTES = 40
_MAX_PROBES = 400
_MAX_SCALAR_PROBES = 12


class ParserPosition(NamedTuple):
    """An Earley parser state, plus the bytes of an incomplete UTF-8 character."""

    position: EarleySet
    partial_character: bytes

    def consume_bytes(self, piece: bytes) -> ParserPosition | None:
        """Return the position after `piece`, or None if the grammar rejects it."""
        if not piece:
            return self
        split = charsets.split_utf8(self.partial_character + piece)
        position = split and self.position.scan_text(split[0])
        return ParserPosition(position, split[1]) if split and position else None

    def list_next_characters(self, max_per_class: int) -> tuple[str, bool]:
        """Return up to `max_per_class` next characters per class, and True if none was omitted."""
        candidate_chars = (
            charsets.from_utf8_prefix(self.partial_character)
            if self.partial_character
            else charsets.ALL_CHARACTERS
        )
        classes = [
            charsets.intersect_ranges(char_class, candidate_chars)
            for char_class in self.position.get_character_classes()
        ]
        classes = [
            char_class
            for char_class in classes
            if char_class and self.position.scan_character(chr(char_class[0][0]))
        ]
        chars = "".join(
            charsets.select_representatives(char_class, max_per_class) for char_class in classes
        )
        return chars, len(chars) == sum(map(charsets.count_characters, classes))

    def find_completion_suffix(self) -> bytes | CompletionFailure:
        """Return the shortest suffix that completes the grammar, or the failure reason."""
        suffix = self.position.completion_suffix
        if self.partial_character:
            transitions = (
                (char, self.position.scan_character(char))
                for char in self.list_next_characters(1)[0]
            )
            suffix = select_shortest(
                char + position.completion_suffix
                for char, position in transitions
                if position and position.completion_suffix is not None
            )
        if suffix is None or UNKNOWN_MATCH[0] in suffix:
            return CompletionFailure.IMPOSSIBLE if suffix is None else CompletionFailure.UNKNOWN
        return suffix.encode()[len(self.partial_character) :]


def iterate_reusable_suffixes(previous_suffix: bytes | None, piece: bytes) -> Iterator[bytes]:
    """Yield candidate suffixes after `piece`, derived from the suffix that was valid before it."""
    if previous_suffix is not None:
        for size in range(min(len(piece), len(previous_suffix)), -1, -1):
            if piece.endswith(previous_suffix[:size]):
                yield previous_suffix[size:]
        # In a counted repetition, `piece` may have replaced the first bytes of the suffix.
        yield previous_suffix[len(piece) :]


def is_scalar_dead_end(parser_position: ParserPosition, validator: IncrementalValidator) -> bool:
    """Return True if `validator` provably rejects every completion of the current scalar."""
    if validator.partial_token_offset == len(validator.text):
        return False
    pending = [(parser_position, validator)]
    for _ in range(_MAX_SCALAR_PROBES):
        if not pending:
            return True
        parser_position, current_validator = pending.pop()
        if (
            parser_position.find_completion_suffix() == b""
            and current_validator.validate_completion() is None
        ):
            return False
        chars, is_list_complete = parser_position.list_next_characters(_MAX_CHARACTERS_PER_CLASS)
        if not is_list_complete:
            return False
        for char in chars:
            char_bytes = char.encode()[len(parser_position.partial_character) :]
            next_position = parser_position.consume_bytes(char_bytes)
            next_validator = current_validator.feed_piece(char_bytes)
            if next_position is None or isinstance(next_validator, ValueRejection):
                continue
            if next_validator.partial_token_offset != validator.partial_token_offset:
                return False
            pending.append((next_position, next_validator))
    return not pending


def search_valid_suffix(
    parser_position: ParserPosition, validator: IncrementalValidator, max_attempts: int
) -> bytes | CompletionFailure:
    """Search for a completion suffix that both the grammar and `validator` accept.

    The search tries the shortest suffix first. On a rejection, it branches shortly before the
    rejected offset. Late branches have priority, because they retain more validated text. The
    result is `UNKNOWN` after `max_attempts` suffixes.
    """
    sequence_numbers = count()
    is_exhaustive = True
    queue = [(0, next(sequence_numbers), b"", parser_position)]
    while queue:
        if (max_attempts := max_attempts - 1) < 0:
            return CompletionFailure.UNKNOWN
        *_, prefix, parser_position = heapq.heappop(queue)
        suffix = parser_position.find_completion_suffix()
        if not isinstance(suffix, bytes):
            is_exhaustive &= suffix is CompletionFailure.IMPOSSIBLE
            continue
        rejection = validator.validate_completion(prefix + suffix)
        if rejection is None:
            return prefix + suffix
        # A number is rejected only at the byte after it, so that byte can also be replaced.
        rejection_offset = rejection.offset - len(validator.text) - len(prefix)
        is_exhaustive &= rejection_offset <= _MAX_BACKTRACK_BYTES
        branch_position: ParserPosition | None = parser_position
        for retained_length in range(min(rejection_offset, len(suffix)) + 1):
            branch_position = (
                branch_position.consume_bytes(suffix[retained_length - 1 : retained_length])
                if branch_position and retained_length
                else branch_position
            )
            if (
                branch_position is None
                or retained_length < rejection_offset - _MAX_BACKTRACK_BYTES
                or (branch_position.partial_character and retained_length)
            ):
                continue
            if retained_length == rejection_offset and isinstance(
                validator.feed_piece(prefix + suffix[:retained_length]), ValueRejection
            ):
                break
            chars, is_list_complete = branch_position.list_next_characters(
                _MAX_CHARACTERS_PER_CLASS
            )
            is_exhaustive &= is_list_complete
            for rank, char in enumerate(chars):
                char_bytes = char.encode()[len(branch_position.partial_character) :]
                next_position = (
                    None
                    if suffix[retained_length:].startswith(char_bytes)
                    else branch_position.consume_bytes(char_bytes)
                )
                if (
                    next_position is not None
                    and next_position.position.completion_suffix is not None
                ):
                    next_prefix = prefix + suffix[:retained_length] + char_bytes
                    remaining_length = len(next_position.position.completion_suffix)
                    cost = (
                        3 * remaining_length
                        + len(next_prefix)
                        + (rejection_offset - retained_length) // 2
                        + rank // 8
                    )
                    heapq.heappush(
                        queue, (cost, next(sequence_numbers), next_prefix, next_position)
                    )
    return CompletionFailure.IMPOSSIBLE if is_exhaustive else CompletionFailure.UNKNOWN


def probe_completion_suffix(
    byte_matcher: Matcher, piece: bytes, previous_suffix: bytes | None
) -> bytes | CompletionFailure:
    """Search for a completion suffix by probing `byte_matcher`, whose grammar is opaque.

    States are identified only by their masks, and previously visited states get a lower priority.
    """

    def try_advance(matcher: Matcher, data: bytes) -> Matcher | None:
        if not matcher.can_accept_bytes(data):
            return None
        clone = matcher.fork()
        clone.accept_bytes(data)
        return clone

    start_matcher = try_advance(byte_matcher, piece)
    if start_matcher is None:
        return CompletionFailure.IMPOSSIBLE
    for suffix in (b"", *iterate_reusable_suffixes(previous_suffix, piece)):
        if (end_matcher := try_advance(start_matcher, suffix)) and end_matcher.is_accepting():
            return suffix
    sequence_numbers = count()
    visit_counts = Counter[bytes]()
    queue = [
        (0, next(sequence_numbers), b"", start_matcher, start_matcher.compute_token_masks()[0])
    ]
    for _ in range(_MAX_PROBES):
        if not queue:
            break
        *_, prefix, matcher, mask = heapq.heappop(queue)
        if (
            previous_suffix
            and (end_matcher := try_advance(matcher, previous_suffix))
            and end_matcher.is_accepting()
        ):
            return prefix + previous_suffix
        sibling_signatures = set()
        for byte in sorted(np.flatnonzero(mask).tolist(), key=lambda byte: not chr(byte).isalnum()):
            text = prefix + bytes([byte])
            child = try_advance(matcher, bytes([byte]))
            if child is None:
                continue
            if child.is_accepting():
                return text
            child_mask = child.compute_token_masks()[0]
            if (signature := child_mask.tobytes()) not in sibling_signatures:
                sibling_signatures.add(signature)
                visit_counts[signature] += 1
                cost = (
                    len(text) + 2 * visit_counts[signature] + 4 * np.array_equal(child_mask, mask)
                )
                heapq.heappush(queue, (cost, next(sequence_numbers), text, child, child_mask))
    return CompletionFailure.UNKNOWN
