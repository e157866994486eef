"""The byte-level view of a model's vocabulary, and the mask types."""

import bisect
import functools
import re
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from constrain.errors import UnsupportedModel
from constrain.utils.caching import BoundedCache

type TokenMask = NDArray[np.bool_]
type TokenBitmask = NDArray[np.uint8]
"""One bit per token, in little-endian bit order."""
type LogitsArray = NDArray[np.float32]


def set_token_bit(bitmask: TokenBitmask, token: int, is_allowed: bool) -> None:
    index, bit = divmod(token, 8)
    if index < len(bitmask):
        bitmask[index] = int(bitmask[index]) & ~(1 << bit) | is_allowed << bit


class Vocabulary:
    """A model's tokens as bytes.

    Args:
        pieces: The exact bytes of each token or, for a special or end token, its name.
        end_tokens: The tokens that end an output. `UnsupportedModel` is raised if there are none.
        special_tokens: The control tokens, which add no text to an output.
        added_tokens: Text tokens that the tokenizer never splits, such as "<tool_call>".
        encode: The model's tokenizer, called without adding special tokens. It preserves the
            model's usual token boundaries in forced text. Without it, the longest pieces are used.
        leading_space: For SentencePiece models, which prepend a space that is not part of the text:
            "kept" if the backend leaves that space in its output, "dropped" if it removes it.
    """

    def __init__(
        self,
        pieces: Sequence[bytes],
        *,
        end_tokens: Iterable[int],
        special_tokens: Iterable[int] = (),
        added_tokens: Iterable[int] = (),
        encode: Callable[[str], Sequence[int]] | None = None,
        leading_space: Literal["kept", "dropped"] | None = None,
    ) -> None:
        self.pieces = tuple(pieces)
        self.end_tokens = tuple(dict.fromkeys(end_tokens))
        if not self.end_tokens:
            raise UnsupportedModel(
                "end_tokens is empty, so no output could finish; pass at least one end token"
            )
        self.special_tokens = frozenset((*special_tokens, *self.end_tokens))
        self.added_tokens = frozenset(added_tokens)
        self.leading_space = leading_space
        self.token_of = {
            piece: token
            for token, piece in enumerate(self.pieces)
            if piece and token not in self.special_tokens
        }
        self._max_piece_length = max(map(len, self.token_of), default=1)
        self._encode = encode
        self._tokenize_cached = functools.lru_cache(4096)(self._tokenize_uncached)
        self.derived: BoundedCache[Any] = BoundedCache(64)
        """A cache of tables derived from the tokens, released with the vocabulary."""
        self.compiled: BoundedCache[Any] = BoundedCache(64)
        """A cache of the grammars compiled for this vocabulary."""

    def __len__(self) -> int:
        return len(self.pieces)

    def text_of(self, token: int) -> bytes:
        """Return the bytes that `token` adds to the output.

        The result is empty for a special token and for a negative ID, which is an image placeholder
        in a prompt.
        """
        is_text = 0 <= token < len(self.pieces) and token not in self.special_tokens
        return self.pieces[token] if is_text else b""

    def shown(self, tokens: Iterable[int]) -> str:
        """Decode `tokens`, including special token names and omitting image placeholders."""
        token_count = len(self.pieces)
        pieces = (self.pieces[token] for token in tokens if 0 <= token < token_count)
        return b"".join(pieces).decode(errors="replace")

    def matching(self, pattern: bytes) -> TokenMask:
        """Return a shared, read-only mask of the text tokens whose start matches `pattern`."""

        def build_mask() -> TokenMask:
            match = re.compile(pattern, re.DOTALL).match
            is_match = np.array([bool(piece and match(piece)) for piece in self.pieces])
            is_match[list(self.special_tokens)] = False
            return is_match

        mask: TokenMask = self.derived.get_or_create(pattern, build_mask)
        return mask

    def starting_with(self, beginning: bytes) -> list[int]:
        """Return the text tokens whose piece has the prefix `beginning`."""
        pieces = self._sorted_pieces
        start = bisect.bisect_left(pieces, beginning)
        end = bisect.bisect_right(
            pieces, beginning, start, key=lambda piece: piece[: len(beginning)]
        )
        return [self.token_of[piece] for piece in pieces[start:end]]

    @functools.cached_property
    def first_bytes(self) -> NDArray[np.uint8]:
        """Internal: the first byte of each token's piece."""
        return np.array([piece[0] if piece else 0 for piece in self.pieces], np.uint8)

    @functools.cached_property
    def _sorted_pieces(self) -> list[bytes]:
        return sorted(self.token_of)

    @functools.cached_property
    def special_token_of(self) -> dict[bytes, int]:
        """The special tokens that can occur inside an output, by name."""
        output_tokens = self.special_tokens.difference(self.end_tokens)
        return {self.pieces[token]: token for token in output_tokens if self.pieces[token]}

    def spell(self, data: bytes) -> tuple[int, ...] | None:
        """Tokenize `data` as the model's tokenizer would, or return None if no tokens cover it."""
        return self._tokenize_uncached(data) if len(data) > 512 else self._tokenize_cached(data)

    def _tokenize_uncached(self, data: bytes) -> tuple[int, ...] | None:
        text = data.decode(errors="ignore")
        if self._encode is not None and text.encode() == data:
            # Prepend a newline so that a SentencePiece tokenizer adds no space before the text.
            tokens = self._encode(f"\n{text}" if self.leading_space else text)
            byte_count = 0
            start = len(tokens)
            while start and byte_count < len(data):
                start -= 1
                byte_count += len(self.text_of(tokens[start]))
            if b"".join(map(self.text_of, tokens[start:])) == data:
                return tuple(tokens[start:])
        return self.spell_greedily(data)

    def spell_greedily(self, data: bytes, avoid: Container[int] = ()) -> tuple[int, ...] | None:
        """Tokenize `data` by longest match without tokens in `avoid`. Return None on failure."""
        tokens = []
        start = 0
        while start < len(data):
            for end in range(min(len(data), start + self._max_piece_length), start, -1):
                token = self.token_of.get(data[start:end])
                if token is not None and token not in avoid:
                    break
            else:
                return None
            tokens.append(token)
            start = end
        return tuple(tokens)


@functools.cache
def get_byte_vocabulary() -> Vocabulary:
    """Return the vocabulary with one token per byte, for matching text without a model."""
    return Vocabulary([*(bytes([byte]) for byte in range(256)), b"<end>"], end_tokens=[256])
