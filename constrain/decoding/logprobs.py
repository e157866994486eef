"""Log probabilities of tokens."""

import numpy as np

from constrain.matchers.vocabulary import LogitsArray, Vocabulary
from constrain.results import Token


def log_softmax(logits: LogitsArray) -> LogitsArray:
    logprobs: LogitsArray = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return logprobs


def describe_token(
    vocabulary: Vocabulary,
    token: int,
    logits: LogitsArray | None = None,
    top_logprob_count: int = 0,
) -> Token:
    """Return the `Token` record of the id `token`.

    With `logits`, it includes the log probability, the rank and `top_logprob_count` alternatives.
    """
    if logits is None:
        return _create_token_record(vocabulary, token)
    logprobs = log_softmax(logits)
    alternatives = tuple(
        _create_token_record(vocabulary, top_token, float(logprobs[top_token]), rank)
        for rank, top_token in enumerate(find_top_tokens(logprobs, top_logprob_count), start=1)
    )
    rank = int(np.count_nonzero(logprobs > logprobs[token])) + 1
    return _create_token_record(vocabulary, token, float(logprobs[token]), rank, alternatives)


def find_top_tokens(logprobs: LogitsArray, count: int) -> list[int]:
    """Return the ids of the `count` most probable tokens, in descending order of probability."""
    count = min(count, len(logprobs))
    if not count:
        return []
    top_tokens = np.argpartition(-logprobs, count - 1)[:count].tolist()
    return sorted(top_tokens, key=lambda token: -logprobs[token])


def _create_token_record(
    vocabulary: Vocabulary,
    token: int,
    logprob: float | None = None,
    rank: int | None = None,
    alternatives: tuple[Token, ...] = (),
) -> Token:
    piece = vocabulary.pieces[token] if token < len(vocabulary) else b""
    text = piece.decode(errors="backslashreplace")
    return Token(token, text, logprob, rank, alternatives, bytes=tuple(piece))
