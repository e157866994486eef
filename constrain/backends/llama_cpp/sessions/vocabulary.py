"""Construction of a `Vocabulary` from a GGUF model."""

import ctypes
import weakref
from typing import Any

import llama_cpp

from constrain.backends.llama_cpp.sessions.lifetime import ModelLifetime
from constrain.errors import ModelClosed
from constrain.matchers.vocabulary import Vocabulary

_SPECIAL_TOKEN_ATTRIBUTES = (
    llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
    | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
    | llama_cpp.LLAMA_TOKEN_ATTR_UNUSED
)


def tokenize_text(vocab: Any, text: str, add_special: bool, parse_special: bool) -> list[int]:
    data = text.encode(errors="replace")
    capacity = 3 * len(data) + 8
    tokens = (llama_cpp.llama_token * capacity)()
    token_count = llama_cpp.llama_tokenize(
        vocab, data, len(data), tokens, capacity, add_special, parse_special
    )
    return list(tokens[:token_count])


def read_vocabulary(vocab: Any, lifetime: ModelLifetime) -> Vocabulary:
    """Build a `Vocabulary` from the native `vocab` of a model with this `lifetime`."""
    buffer = ctypes.create_string_buffer(1 << 14)
    tokens = range(llama_cpp.llama_vocab_n_tokens(vocab))
    pieces = []
    for token in tokens:
        byte_count = llama_cpp.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)
        pieces.append(ctypes.string_at(buffer, max(byte_count, 0)))
    end_tokens = [token for token in tokens if llama_cpp.llama_vocab_is_eog(vocab, token)]
    end_tokens.sort(key=lambda token: token != llama_cpp.llama_vocab_eos(vocab))
    probe_bytes = b"".join(pieces[token] for token in tokenize_text(vocab, "a", False, False))
    # llguidance's reference to `encode_text` is invisible to the garbage collector.
    lifetime_reference = weakref.ref(lifetime)

    def encode_text(text: str) -> list[int]:
        """Tokenize `text`. After `close`, return [] instead of raising inside llguidance."""
        model_lifetime = lifetime_reference()
        if model_lifetime is None:
            return []
        try:
            with model_lifetime.keep_alive():
                return tokenize_text(vocab, text, False, False)
        except ModelClosed:
            return []

    def find_tokens_with_attribute(attribute: int) -> list[int]:
        return [
            token for token in tokens if llama_cpp.llama_vocab_get_attr(vocab, token) & attribute
        ]

    return Vocabulary(
        pieces,
        end_tokens=end_tokens,
        special_tokens=find_tokens_with_attribute(_SPECIAL_TOKEN_ATTRIBUTES),
        added_tokens=find_tokens_with_attribute(llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED),
        encode=encode_text,
        leading_space="kept" if probe_bytes.startswith(b" ") else None,
    )
