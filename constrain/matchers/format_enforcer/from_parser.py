"""An adapter from an lm-format-enforcer parser to a matcher. The parser is never mutated."""

import functools
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from lmformatenforcer import JsonSchemaParser, RegexParser, SequenceParser, UnionParser
from lmformatenforcer.consts import COMPLETE_ALPHABET
from numpy.typing import NDArray

from constrain.compiler.grammar import charsets
from constrain.matchers.base import Matcher
from constrain.matchers.format_enforcer.as_parser import MatcherParser
from constrain.matchers.vocabulary import TokenMask, Vocabulary

_MAX_VISITED_TRIE_NODES = 200
# All states of a JsonSchemaParser write to a shared context, even in read-only methods.
_lock = threading.RLock()

# Parsers that must match consecutively.
type _ParserSequence = tuple[Any, ...]


def _get_remaining_string_length(parser: Any) -> int:
    """Return the remaining length of an unrestricted JSON string, or 0 outside of one."""
    key = parser.shortcut_key() if isinstance(parser, JsonSchemaParser) else None
    has_default_alphabet = key is not None and parser.config.alphabet == COMPLETE_ALPHABET
    return int(key[3] - key[1]) if key and has_default_alphabet and key[0] == "json_freetext" else 0


def _get_substitute_character(parser: Any, char: str) -> str:
    """Return the character to pass to `parser` for `char`.

    The built-in parsers represent "any character" by their ASCII alphabet, so a character outside
    it maps to one inside it.
    """
    if type(parser) is RegexParser and parser.config.alphabet == COMPLETE_ALPHABET:
        if char not in parser.context.pattern.alphabet:
            return str(parser.context.anything_else_characters[:1] or char)
    elif not char.isascii() and _get_remaining_string_length(parser):
        return "a"
    return char


class _EnforcerState:
    """The set of parser sequences that accept the consumed text.

    Unions and sequences are expanded here, because their methods require a complete list of the
    allowed characters.
    """

    def __init__(self, sequences: list[_ParserSequence]) -> None:
        self.is_accepting = False
        self.heads: list[tuple[Any, str, _ParserSequence]] = []
        self._transitions: dict[str, _EnforcerState | None] = {}
        for sequence in sequences:
            if not sequence:
                self.is_accepting = True
                continue
            head = sequence[0]
            remaining_parsers = sequence[1:]
            if type(head) is UnionParser:
                sequences += [(parser, *remaining_parsers) for parser in head.parsers]
            elif type(head) is SequenceParser:
                sequences.append((*head.parsers, *remaining_parsers))
            else:
                is_matcher_parser = isinstance(head, MatcherParser)
                self.heads.append(
                    (
                        head,
                        "" if is_matcher_parser else head.get_allowed_characters(),
                        remaining_parsers,
                    )
                )
                if head.can_end():
                    sequences.append(remaining_parsers)

    def consume_character(self, char: str) -> _EnforcerState | None:
        if char not in self._transitions:
            sequences = []
            for head, allowed_characters, remaining_parsers in self.heads:
                is_matcher_parser = isinstance(head, MatcherParser)
                input_char = (
                    char
                    if is_matcher_parser or char in allowed_characters
                    else _get_substitute_character(head, char)
                )
                if (
                    head.can_accept_bytes(char.encode())
                    if is_matcher_parser
                    else input_char in allowed_characters
                ):
                    sequences.append((head.add_character(input_char), *remaining_parsers))
            self._transitions[char] = _EnforcerState(sequences) if sequences else None
        return self._transitions[char]

    def can_start_character(self, partial_character: bytes) -> bool:
        """Return True if `partial_character` is a UTF-8 prefix of an allowed character."""
        candidates = charsets.from_utf8_prefix(partial_character)
        if not candidates:
            return False
        for head, allowed_characters, _ in self.heads:
            if isinstance(head, MatcherParser):
                if head.can_accept_bytes(partial_character):
                    return True
            elif _get_substitute_character(head, chr(candidates[-1][1])) in allowed_characters or (
                not allowed_characters.isascii()
                and partial_character in _collect_utf8_prefixes(allowed_characters)
            ):
                return True
        return False


@functools.lru_cache(maxsize=64)
def _collect_utf8_prefixes(allowed_characters: str) -> frozenset[bytes]:
    encoded = (char.encode(errors="ignore") for char in allowed_characters)
    return frozenset(data[:size] for data in encoded for size in range(1, len(data)))


type _BytePosition = tuple[_EnforcerState, bytes]


def _advance_position(position: _BytePosition, piece: bytes) -> _BytePosition | None:
    split = charsets.split_utf8(position[1] + piece)
    if split is None:
        return None
    state = position[0]
    for char in split[0]:
        next_state = state.consume_character(char)
        if next_state is None:
            return None
        state = next_state
    return (state, split[1]) if not split[1] or state.can_start_character(split[1]) else None


class _SortedPieces:
    """The vocabulary as a trie, in which each node is a range of the sorted pieces."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        texts = [vocabulary.text_of(token) for token in range(len(vocabulary))]
        sorted_tokens = sorted(
            (token for token, text in enumerate(texts) if text), key=texts.__getitem__
        )
        self.tokens: NDArray[np.int64] = np.array(sorted_tokens)
        self.pieces = [texts[token] for token in sorted_tokens]
        literal_mask = vocabulary.matching(rb'[^"\\\x00-\x1f\x7f]+\Z')
        splits = map(charsets.split_utf8, texts)
        lengths = [len(split[0]) if split and not split[1] else 0 for split in splits]
        self.literal_lengths: NDArray[np.int64] = np.array(lengths) * literal_mask

    def iterate_children(self, low: int, high: int, depth: int) -> Iterator[tuple[bytes, int, int]]:
        """Yield the byte and the index range of each child of the node `low:high` at `depth`."""
        while low < high:
            prefix = self.pieces[low][: depth + 1]
            end = bisect_left(self.pieces, prefix + b"\xff" * 8, low + 1, high)
            yield prefix[depth:], low, end
            low = end


class FormatEnforcerMatcher(Matcher):
    def __init__(self, parser: Any, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        with _lock:
            self._position: _BytePosition = (_EnforcerState([(parser,)]), b"")

    def compute_token_masks(self) -> tuple[TokenMask, TokenMask | None]:
        """Search a limited number of trie nodes, and mark unvisited tokens as unverified."""
        trie = self.vocabulary.derived.get_or_create(
            "sorted", lambda: _SortedPieces(self.vocabulary)
        )
        verified_mask, unverified_mask = (
            np.zeros(len(self.vocabulary), np.bool_) for _ in range(2)
        )
        pending = deque([(self._position, 0, len(trie.pieces), 0)])
        visited_count = 0
        with _lock:
            while pending and visited_count < _MAX_VISITED_TRIE_NODES:
                position, low, high, depth = pending.popleft()
                for byte, start, end in trie.iterate_children(low, high, depth):
                    if next_position := _advance_position(position, byte):
                        visited_count += 1
                        while start < end and len(trie.pieces[start]) == depth + 1:
                            verified_mask[trie.tokens[start]] = True
                            start = start + 1
                        pending.append((next_position, start, end, depth + 1))
            state, partial_character = self._position
            remaining_length = (
                0
                if partial_character
                else max(
                    (_get_remaining_string_length(head) for head, *_ in state.heads), default=0
                )
            )
        for _, low, high, _ in pending:
            unverified_mask[trie.tokens[low:high]] = True
        if remaining_length:
            verified_mask |= (trie.literal_lengths > 0) & (trie.literal_lengths <= remaining_length)
        return verified_mask | unverified_mask, unverified_mask & ~verified_mask

    def can_accept_bytes(self, piece: bytes) -> bool:
        with _lock:
            return _advance_position(self._position, piece) is not None

    def accept_bytes(self, piece: bytes) -> None:
        with _lock:
            next_position = _advance_position(self._position, piece)
        assert next_position is not None
        self._position = next_position

    def is_accepting(self) -> bool:
        return self._position[0].is_accepting and not self._position[1]

    def is_terminated(self) -> bool:
        heads = self._position[0].heads
        return not any(
            head.get_allowed_characters() if isinstance(head, MatcherParser) else allowed_characters
            for head, allowed_characters, _ in heads
        )
