"""An adapter from a matcher to an lm-format-enforcer parser."""

import threading
from collections.abc import Callable, Iterator

import numpy as np
from lmformatenforcer import CharacterLevelParser, CharacterLevelParserConfig

from constrain.compiler.grammar import charsets
from constrain.errors import InvalidOutput
from constrain.matchers.base import Matcher

_MAX_LEAD_BYTES = 8
_MAX_LISTED_CHARACTERS = 30_000


class _AllowedCharacters(str):
    """A partial list of a large character set, for which `in` is still exact."""

    predicate: Callable[[str], bool]

    def __contains__(self, char: object) -> bool:
        return isinstance(char, str) and self.predicate(char)


class MatcherParser(CharacterLevelParser):  # type: ignore[misc]
    """An immutable parser state. `matcher` must use the byte vocabulary and is never advanced."""

    def __init__(self, matcher: Matcher, config: CharacterLevelParserConfig | None = None) -> None:
        super().__init__(config)
        self._matcher = matcher
        self._lock = threading.Lock()
        self._cached_characters: tuple[str, str] | None = None

    def __deepcopy__(self, _: object) -> MatcherParser:
        return MatcherParser(self._fork_matcher(), self.config)

    def _fork_matcher(self) -> Matcher:
        with self._lock:
            return self._matcher.fork()

    def can_accept_bytes(self, data: bytes) -> bool:
        with self._lock:
            return self._matcher.can_accept_bytes(data)

    def _can_accept_character(self, char: str) -> bool:
        return self.can_accept_bytes(char.encode(errors="surrogatepass"))

    def add_character(self, new_character: str) -> MatcherParser:
        if not self._can_accept_character(new_character):
            raise InvalidOutput(
                f"new_character={new_character!r} is not allowed in this parser state",
                new_character,
            )
        next_matcher = self._fork_matcher()
        next_matcher.accept_bytes(new_character.encode())
        return MatcherParser(next_matcher, self.config)

    def can_end(self) -> bool:
        with self._lock:
            return self._matcher.is_accepting()

    def get_allowed_characters(self) -> str:
        alphabet = self.config.alphabet
        if self._cached_characters is None or self._cached_characters[0] is not alphabet:
            self._cached_characters = (alphabet, self._list_allowed_characters(alphabet))
        return self._cached_characters[1]

    def _list_allowed_characters(self, alphabet: str) -> str:
        """Return the allowed next characters. If they are too many, list those in `alphabet`."""
        matcher = self._fork_matcher()
        first_bytes = _list_next_bytes(matcher)
        characters = [chr(byte) for byte in first_bytes if byte < 0x80]
        lead_bytes = first_bytes[len(characters) :]
        if len(lead_bytes) <= _MAX_LEAD_BYTES:
            for char in _iterate_multibyte_characters(matcher, b"", lead_bytes):
                characters.append(char)
                if len(characters) > _MAX_LISTED_CHARACTERS:
                    break
            else:
                return "".join(characters)
        non_ascii_characters = (
            char for char in alphabet if not char.isascii() and self._can_accept_character(char)
        )
        allowed_characters = _AllowedCharacters(
            "".join(dict.fromkeys([*characters, *non_ascii_characters]))
        )
        allowed_characters.predicate = self._can_accept_character
        return allowed_characters


def _list_next_bytes(matcher: Matcher) -> list[int]:
    mask, unverified_mask = matcher.compute_token_masks()
    return [
        byte
        for byte in np.flatnonzero(mask[:0xF5]).tolist()
        if unverified_mask is None
        or not unverified_mask[byte]
        or matcher.can_accept_bytes(bytes([byte]))
    ]


def _iterate_multibyte_characters(
    matcher: Matcher, partial_character: bytes, next_bytes: list[int]
) -> Iterator[str]:
    """Yield the allowed characters that continue `partial_character` with one of `next_bytes`."""
    for byte in next_bytes:
        split = charsets.split_utf8(partial_character + bytes([byte]))
        if split and split[0]:
            yield split[0]
        elif split:
            next_matcher = matcher.fork()
            next_matcher.accept_bytes(bytes([byte]))
            yield from _iterate_multibyte_characters(
                next_matcher, split[1], _list_next_bytes(next_matcher)
            )
