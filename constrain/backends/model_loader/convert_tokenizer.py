"""Conversion of a `tokenizer.json` to GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

import gguf

_LLAMA3_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp selects a pre-tokenizer by name, and an incorrect name silently degrades the model.
_PRE_TOKENIZER_NAMES = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_LLAMA3_SPLIT_PATTERN, "ByteLevel"): "llama-bpe",
    (_LLAMA3_SPLIT_PATTERN.replace("{1,3}", ""), "ByteLevel"): "qwen2",
}


def _read_optional_json(path: Path) -> dict[str, Any]:
    contents: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    return contents


def _list_steps(component: dict[str, Any] | None, sequence_key: str) -> list[dict[str, Any]]:
    """Return the steps of a tokenizer component, which is a single step or a `Sequence`."""
    return [] if component is None else component.get(sequence_key, [component])


def write_tokenizer(
    writer: gguf.GGUFWriter, source_directory: Path, config: dict[str, Any]
) -> None:
    """Add the tokenizer in `source_directory` to `writer`. Raise `ValueError` if unsupported."""
    tokenizer = _read_optional_json(source_directory / "tokenizer.json")
    model = tokenizer.get("model", {})
    if model.get("type") != "BPE":
        raise ValueError("tokenizer.json is missing, or its model type is not BPE")
    pieces = [f"[PAD{index}]" for index in range(config["vocab_size"])]
    token_types = [gguf.TokenType.UNUSED] * len(pieces)
    added_tokens = tokenizer.get("added_tokens", [])
    if max([*model["vocab"].values(), *(entry["id"] for entry in added_tokens)]) >= len(pieces):
        raise ValueError(f"the tokenizer has more tokens than the model's vocab_size={len(pieces)}")
    for piece, token in model["vocab"].items():
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", piece)
        pieces[token] = piece
        token_types[token] = gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added_token in added_tokens:
        # llama.cpp would convert FIM tokens to control tokens anyway, and warn on every load.
        is_control = added_token["special"] or added_token["content"].startswith("<|fim_")
        token_type = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
        pieces[added_token["id"]] = added_token["content"]
        token_types[added_token["id"]] = token_type
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    pre_tokenizers = _list_steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    if model.get("byte_fallback"):
        # SentencePiece merges in order of score, so a lower rank becomes a higher score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(piece, len(merges))) for piece in pieces])
        steps = pre_tokenizers + _list_steps(tokenizer.get("normalizer"), "normalizers")
        space_prefix_flags = (
            step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never"
            for step in steps
        )
        writer.add_add_space_prefix(any(space_prefix_flags))
    else:
        signature = tuple(
            step.get("pattern", {}).get("Regex", step["type"]) for step in pre_tokenizers
        )
        if signature not in _PRE_TOKENIZER_NAMES:
            raise ValueError("the pre_tokenizer in tokenizer.json is not supported")
        pre_tokenizer_name = _PRE_TOKENIZER_NAMES[signature]
        if pre_tokenizer_name == "llama-bpe" and not model.get("ignore_merges", True):
            # "dbrx" uses the same pattern, but does not look up a complete word before merging.
            pre_tokenizer_name = "dbrx"
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer_name)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(pieces)
    writer.add_token_types(token_types)
    special_vocabulary = gguf.SpecialVocab(source_directory, n_vocab=len(pieces))
    special_vocabulary.add_special_token.setdefault("bos", False)
    special_vocabulary.add_to_gguf(writer, quiet=True)
