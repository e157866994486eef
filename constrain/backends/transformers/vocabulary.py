"""Construction of a `Vocabulary` from a transformers tokenizer."""

import json
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tokenizers import Tokenizer

from constrain.errors import UnsupportedModel
from constrain.matchers.vocabulary import Vocabulary
from constrain.utils.caching import BoundedCache

_vocabulary_cache: BoundedCache[Vocabulary] = BoundedCache(8)


def get_text_tokenizer(tokenizer: Any) -> Any:
    """Return `tokenizer`, or its text tokenizer if it is the processor of a vision model."""
    return tokenizer.tokenizer if hasattr(tokenizer, "image_processor") else tokenizer


def get_tokenizer_vocabulary(tokenizer: Any, end_tokens: Sequence[int] = ()) -> Vocabulary:
    """Return the cached vocabulary of `tokenizer`, with `end_tokens` in addition to its EOS."""
    tokenizer = get_text_tokenizer(tokenizer)
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        raise UnsupportedModel(
            f"{type(tokenizer).__name__} is not backed by the tokenizers library; "
            "load the tokenizer with AutoTokenizer from a tokenizer.json"
        )
    all_end_tokens = tuple(
        token for token in (*end_tokens, tokenizer.eos_token_id) if token is not None
    )
    # The key includes the length because tokens can be added to a tokenizer.
    cache_key = (id(tokenizer), len(tokenizer), tuple(dict.fromkeys(all_end_tokens)))

    def create_cache_entry() -> Vocabulary:
        weakref.finalize(tokenizer, _vocabulary_cache.discard, cache_key)
        return _build_vocabulary(tokenizer, all_end_tokens)

    return _vocabulary_cache.get_or_create(cache_key, create_cache_entry)


def _create_byte_level_decoder() -> Callable[[str], bytes]:
    """Return a decoder for byte-level BPE, which maps unprintable bytes to U+0100 and above."""
    printable_bytes = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    unprintable_bytes = [byte for byte in range(256) if byte not in printable_bytes]
    bytes_by_character = {chr(byte): byte for byte in printable_bytes} | {
        chr(0x100 + index): byte for index, byte in enumerate(unprintable_bytes)
    }
    return lambda text: (
        bytes(map(bytes_by_character.__getitem__, text))
        if bytes_by_character.keys() >= set(text)
        else text.encode()
    )


def _create_piece_decoder(decoder: dict[str, Any] | None) -> Callable[[str], bytes]:
    """Return a function from a token's text to its bytes, for a tokenizer.json `decoder`."""
    steps = {step["type"]: step for step in (decoder.get("decoders", [decoder]) if decoder else [])}
    if "ByteLevel" in steps:
        return _create_byte_level_decoder()
    if not steps.keys() <= {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"} or not steps:
        raise UnsupportedModel(
            f"this tokenizer's decoder ({', '.join(steps) or 'none'}) does not map each token to "
            "a fixed text, so its output cannot be constrained"
        )

    def decode_piece(text: str) -> bytes:
        if "ByteFallback" in steps and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
            return bytes.fromhex(text[3:5])
        return text.replace("\u2581", " ").encode()

    return decode_piece


def _build_vocabulary(tokenizer: Any, end_tokens: Sequence[int]) -> Vocabulary:
    tokenizer_json = tokenizer.backend_tokenizer.to_str()
    # Use a copy, because the padding and truncation of the user's tokenizer change between calls.
    tokenizer_copy = Tokenizer.from_str(tokenizer_json)
    tokenizer_copy.no_padding()
    tokenizer_copy.no_truncation()
    tokenizer_copy.encode_special_tokens = True
    decode_piece = _create_piece_decoder(json.loads(tokenizer_json)["decoder"])
    tokens_by_text = tokenizer_copy.get_vocab(with_added_tokens=True)
    special_tokens = {
        token
        for token, added_token in tokenizer_copy.get_added_tokens_decoder().items()
        if added_token.special
    }
    special_tokens |= set(tokenizer.all_special_ids)
    pieces = [b""] * (max(*tokens_by_text.values(), *end_tokens) + 1)
    for text, token in tokens_by_text.items():
        pieces[token] = text.encode() if token in special_tokens else decode_piece(text)
    probe_token = next(
        (token for token, piece in enumerate(pieces) if re.fullmatch(b" [a-z]+", piece)), None
    )
    is_space_dropped = probe_token is not None and not tokenizer_copy.decode(
        [probe_token]
    ).startswith(" ")
    return Vocabulary(
        pieces,
        end_tokens=end_tokens,
        special_tokens=special_tokens,
        added_tokens=tokenizer_copy.get_added_tokens_decoder().keys() - special_tokens,
        encode=lambda text: tokenizer_copy.encode(text, add_special_tokens=False).ids,
        leading_space="dropped" if is_space_dropped else None,
    )
