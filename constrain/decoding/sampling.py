"""The sampler for backends without a native one. Its filters match those of transformers."""

import random
from collections import Counter

import numpy as np

from constrain.decoding.logprobs import log_softmax
from constrain.decoding.options import Options
from constrain.errors import InvalidOption
from constrain.matchers.vocabulary import LogitsArray, TokenMask


def validate_sampler_options(options: Options) -> None:
    """Raise `InvalidOption` for an option that `DefaultSampler` does not implement."""
    for name in ("mirostat_mode", "dynatemp_range", "lora"):
        if getattr(options, name):
            raise InvalidOption(
                f"{name}={getattr(options, name)!r} requires the llama.cpp backend; "
                "omit it or load a GGUF model"
            )


class DefaultSampler:
    """A NumPy implementation of the `Sampler` protocol."""

    def __init__(self, options: Options, seed: int) -> None:
        self._options = options
        self._accepted_tokens = list[int]()
        self._rng = random.Random(seed)

    def pick(self, scores: LogitsArray) -> int:
        # As in llama.cpp, a forced token draws no random number.
        if np.count_nonzero(scores > -np.inf) <= 1:
            return int(scores.argmax())
        for name in self._options.samplers:
            if name == "penalties":
                scores = self._apply_penalties(scores)
            elif self._options.temperature > 0:
                scores = self._apply_filter(name, scores)
        if self._options.temperature == 0:
            return int(scores.argmax())
        # A single random number selects the same token from the top candidates as from the full
        # row.
        cumulative_weights = np.exp(scores - scores.max()).cumsum(dtype=np.float64)
        threshold = self._rng.random() * cumulative_weights[-1]
        return int(cumulative_weights.searchsorted(threshold, side="right"))

    def accept(self, token: int) -> None:
        self._accepted_tokens.append(token)

    def _apply_penalties(self, logits: LogitsArray) -> LogitsArray:
        options = self._options
        window_size = options.repeat_last_n if options.has_penalties else 0
        logits = logits.copy()
        recent_tokens = self._accepted_tokens[-window_size:] if window_size else []
        for token, count in Counter(recent_tokens).items():
            logit = float(logits[token])
            logit = logit / options.repeat_penalty if logit > 0 else logit * options.repeat_penalty
            logits[token] = logit - count * options.frequency_penalty - options.presence_penalty
        return logits

    def _apply_filter(self, name: str, logits: LogitsArray) -> LogitsArray:
        options = self._options
        if name == "temperature":
            scaled_logits: LogitsArray = logits / np.float32(options.temperature)
            return scaled_logits
        if name == "top_k" and 0 < options.top_k < len(logits):
            is_retained = logits >= np.partition(logits, -options.top_k)[-options.top_k]
        elif name == "min_p" and options.min_p > 0:
            is_retained = logits >= logits.max() + np.log(options.min_p)
        elif name == "top_p" and options.top_p < 1:
            is_retained = _select_by_cumulative_probability(options.top_p, logits, -logits)
        elif name == "typical_p" and 0 < options.typical_p < 1:
            surprisals = -log_softmax(logits)
            finite_surprisals = surprisals[np.isfinite(surprisals)]
            is_retained = _select_by_cumulative_probability(
                options.typical_p,
                logits,
                abs(surprisals - finite_surprisals @ np.exp(-finite_surprisals)),
            )
        else:
            return logits
        if np.count_nonzero(is_retained) < options.min_keep:
            is_retained[np.argsort(-logits)[: options.min_keep]] = True
        return np.where(is_retained, logits, np.float32(-np.inf))


def _select_by_cumulative_probability(
    probability_mass: float, logits: LogitsArray, ranks: LogitsArray
) -> TokenMask:
    """Return a mask of the lowest-ranked tokens that together reach `probability_mass`."""
    allowed_tokens = np.flatnonzero(logits > -np.inf)
    ranked_tokens = allowed_tokens[np.argsort(ranks[allowed_tokens])]
    count = np.exp(log_softmax(logits[ranked_tokens])).cumsum().searchsorted(probability_mass) + 1
    is_retained = np.zeros(len(logits), np.bool_)
    is_retained[ranked_tokens[:count]] = True
    return is_retained
