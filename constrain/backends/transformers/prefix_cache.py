"""A prefix cache that preserves KV states between calls while the model is unchanged.

A model can be trained, moved or switched to another adapter between calls, without notification.
"""

from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch

from constrain.backends.transformers import internals

MIN_CACHED_PREFIX_TOKEN_COUNT = 64
"""Recomputing a shorter prefix is cheaper than the forward pass that fingerprints the model."""
_PROBE_INPUT_IDS = [[1, 2]]
"""Two tokens, because the attention weights have no effect on a single token."""


class ModelFingerprint:
    """The revisions of a model's weights, and its logits for a fixed input."""

    def __init__(self, model: Any) -> None:
        self._revisions = [internals.get_tensor_revision(weights) for weights in model.parameters()]
        with torch.inference_mode():
            probe = torch.tensor(_PROBE_INPUT_IDS, device=model.device)
            self._logits = model(input_ids=probe, use_cache=False, logits_to_keep=1).logits.cpu()

    def is_equivalent(self, other: Self) -> bool:
        return self._revisions == other._revisions and torch.equal(self._logits, other._logits)


@dataclass
class CachedSequence:
    slot: int
    """The target slot. A negative index counts from the end, because slot counts vary."""
    tokens: list[int]
    layers: dict[int, tuple[torch.Tensor, torch.Tensor]]
    """The keys and values of each attention layer, by layer index."""
    recurrent_state: Any = None
    """The state of a hybrid model's recurrent layers."""


@dataclass
class CachedPrefix:
    fingerprint: ModelFingerprint
    sequences: list[CachedSequence]


cached_prefixes: WeakKeyDictionary[Any, CachedPrefix] = WeakKeyDictionary()
"""The cached prefix of each model."""
