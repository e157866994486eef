"""Removal of reasoning from the tokens that `generate` returns and streams.

Callers decode those tokens and expect text that satisfies the constraint.
"""

from collections.abc import Callable
from typing import Any

import torch

from constrain.backends.prefix_cursors import TokenTuple
from constrain.decoding.cursor import ReplyCursor


def _count_bytes_after_reasoning(cursor: ReplyCursor) -> int:
    parts = cursor.get_parts(is_final=cursor.ended or cursor.out_of_tokens)
    if not (parts.answer or parts.calls):
        return 0
    if cursor.reply.tools is None:
        return len(cursor.answer)
    reasoning_format = cursor.reply.reply_format.reasoning_format
    assert reasoning_format is not None
    remainder = cursor.data
    if parts.reasoning is not None:
        # The end delimiter is absent if a tool call ended the reasoning.
        remainder = remainder.lstrip().removeprefix(reasoning_format.start.encode()).lstrip()
        remainder = remainder.removeprefix(parts.reasoning.lstrip()).removeprefix(
            reasoning_format.end.encode()
        )
    return len(remainder.lstrip().removeprefix(reasoning_format.answer_header.encode()))


def get_tokens_after_reasoning(cursor: ReplyCursor) -> list[int]:
    """Return the tokens from the answer or first tool call onward. The result is append-only."""
    remaining_byte_count = _count_bytes_after_reasoning(cursor)
    tokens: list[int] = []
    for token in reversed(cursor.tokens):
        piece = cursor.vocabulary.pieces[token]
        if len(piece) > remaining_byte_count:
            # This token can also contain the end of the markup, so retokenize only its suffix.
            tokens[:0] = cursor.vocabulary.spell(piece[len(piece) - remaining_byte_count :]) or ()
            break
        tokens.insert(0, token)
        remaining_byte_count -= len(piece)
    return tokens


def strip_reasoning_tokens(
    sequences: torch.Tensor,
    prompt_token_count: int,
    cursors: list[ReplyCursor],
    pad_token_id: int | None,
) -> torch.Tensor:
    """Return `sequences` without their reasoning tokens, right-padded to equal length."""
    rows = []
    for sequence, cursor in zip(sequences.tolist(), cursors, strict=True):
        end = prompt_token_count + len(cursor.tokens)
        end_token = sequence[end : end + 1] if cursor.ended else []
        rows.append(sequence[:prompt_token_count] + get_tokens_after_reasoning(cursor) + end_token)
    max_length = max(map(len, rows))
    padding_token = cursors[0].end_tokens[0] if pad_token_id is None else pad_token_id
    return sequences.new_tensor([row + [padding_token] * (max_length - len(row)) for row in rows])


class ReasoningFilterStreamer:
    """A streamer proxy that drops reasoning tokens.

    `get_visible_tokens` returns the tokens of an output to stream, or None to stream all of them.
    """

    def __init__(
        self, streamer: Any, get_visible_tokens: Callable[[TokenTuple], list[int] | None]
    ) -> None:
        self._streamer = streamer
        self._get_visible_tokens = get_visible_tokens
        self._output: TokenTuple | None = None
        self._emitted_token_count = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def put(self, tokens: torch.Tensor) -> None:
        if self._output is None:
            # The first call receives the prompt.
            self._output = ()
            self._streamer.put(tokens)
            return
        self._output += tuple(tokens.flatten().tolist())
        visible_tokens = self._get_visible_tokens(self._output)
        if visible_tokens is None:
            self._streamer.put(tokens)
        elif len(visible_tokens) > self._emitted_token_count:
            self._streamer.put(tokens.new_tensor(visible_tokens[self._emitted_token_count :]))
            self._emitted_token_count = len(visible_tokens)

    def end(self) -> None:
        """Do nothing. The wrapped streamer is ended after the output has been validated."""
