"""The probability of a token's content, summed over its formatting and case variants."""

import math
import re
from collections.abc import Iterable

from constrain.decoding.logprobs import find_top_tokens, log_softmax
from constrain.matchers.vocabulary import LogitsArray, Vocabulary

CANDIDATE_COUNT = 8
"""The number of top tokens that are compared with the sampled token."""
_FORMATTING = re.compile(r"""[\s"'`{}:,]""")


def get_local_token_probability(vocabulary: Vocabulary, token: int, logits: LogitsArray) -> float:
    """Return `get_token_probability` for a row of `logits`."""
    logprobs = log_softmax(logits)
    tokens = dict.fromkeys([token, *find_top_tokens(logprobs, CANDIDATE_COUNT)])
    candidates = [
        (vocabulary.text_of(candidate).decode(errors="replace"), math.exp(logprobs[candidate]))
        for candidate in tokens
    ]
    return get_token_probability(candidates[0][0], candidates)


def get_token_probability(piece: str, candidates: Iterable[tuple[str, float]]) -> float:
    """Sum the probabilities of `candidates` that equal `piece` except for formatting and case."""
    content = _FORMATTING.sub("", piece).casefold()
    return sum(
        probability
        for candidate, probability in candidates
        if _FORMATTING.sub("", candidate).casefold() == content
    )
