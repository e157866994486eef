"""The `Session` implementation for MLX models, with one prompt cache per slot."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache, make_prompt_cache, trim_prompt_cache

from constrain.decoding.protocols import Feed
from constrain.matchers.vocabulary import LogitsArray

_MAX_UNUSED_LOGIT_ROWS = 32
"""A longer prefix without outputs gets a separate model call, so MLX never computes its logits."""


def can_rewind(model: Any) -> bool:
    """Return True if every cache layer can be trimmed. A full sliding window cannot."""
    return all(type(layer) is KVCache for layer in make_prompt_cache(model))


class MlxSession:
    """Evaluates the feeds of a forward pass as one graph, with a separate model call per feed."""

    free_cells = math.inf

    def __init__(self, model: Any, slot_count: int) -> None:
        self.slots = slot_count
        self.can_rewind = can_rewind(model)
        self._model = model
        self._tokens: list[list[int]] = [[] for _ in range(slot_count)]
        self._caches = [make_prompt_cache(model) for _ in range(slot_count)]

    def tokens(self, slot: int) -> Sequence[int]:
        return self._tokens[slot]

    def truncate(self, slot: int, length: int) -> None:
        excess_token_count = len(self._tokens[slot]) - length
        if not length:
            self._caches[slot] = make_prompt_cache(self._model)
        elif excess_token_count > 0:
            trim_prompt_cache(self._caches[slot], excess_token_count)
        del self._tokens[slot][length:]

    def copy(self, source: int, target: int, length: int) -> None:
        # MLX arrays are copy-on-write.
        self._caches[target] = copy.deepcopy(self._caches[source])
        self._tokens[target] = list(self._tokens[source])
        self.truncate(target, length)

    def release(self) -> None:
        """Cache nothing, because the weights can change before the next call."""

    def evaluate(self, feeds: Sequence[Feed]) -> list[list[LogitsArray]]:
        try:
            logits = [self._compute_logits(feed) for feed in feeds]
            # The next forward pass may run in another thread, which cannot evaluate this graph.
            mx.eval(logits, [layer.state for feed in feeds for layer in self._caches[feed.slot]])
        except BaseException:
            for feed in feeds:
                self.truncate(feed.slot, 0)
            raise
        return [[np.array(row) for row in rows] for rows in logits]

    def _compute_logits(self, feed: Feed) -> list[mx.array]:
        """Append `feed` to its slot, and return the lazy logits at `feed.outputs`."""
        cache = self._caches[feed.slot]
        self._tokens[feed.slot] += feed.tokens
        prefill_length = feed.outputs[0] - feed.start if feed.outputs else len(feed.tokens)
        if feed.outputs and prefill_length <= _MAX_UNUSED_LOGIT_ROWS:
            prefill_length = 0
        if prefill_length:
            self._model(mx.array([feed.tokens[:prefill_length]]), cache=cache)
        if not feed.outputs:
            return []
        rows = self._model(mx.array([feed.tokens[prefill_length:]]), cache=cache)[0]
        return [
            rows[position - feed.start - prefill_length].astype(mx.float32)
            for position in feed.outputs
        ]
