"""Per-model frequencies of generated tokens, used to estimate draft acceptance probabilities."""

from collections.abc import Hashable, Mapping

_MAX_CONTEXT_COUNT = 4096
_PRIOR_WEIGHT = 1.5
"""The weight of the prior, in observed outcomes."""
_DECAY_FACTOR = 0.97
"""Applied per new outcome, so that the estimates adapt when the workload changes."""


class AcceptanceStatistics:
    """Decayed counts of integer outcomes, such as tokens. Contexts are stored only as hashes."""

    def __init__(self) -> None:
        self._weights: dict[int, dict[int, float]] = {}

    def estimate_probabilities(
        self, context_key: Hashable, priors: Mapping[int, float]
    ) -> dict[int, float]:
        """Return each outcome's probability in `context_key`, blending `priors` with its counts."""
        weights = self._weights.get(hash(context_key), {})
        total_weight = sum(weights.values()) + _PRIOR_WEIGHT
        return {
            outcome: (weights.get(outcome, 0) + _PRIOR_WEIGHT * priors.get(outcome, 0))
            / total_weight
            for outcome in {*priors, *weights}
        }

    def record_outcome(self, context_key: Hashable, outcome: int) -> None:
        """Count `outcome` in `context_key`, evicting the least recently updated context if full."""
        context_hash = hash(context_key)
        weights = {
            previous_outcome: _DECAY_FACTOR * weight
            for previous_outcome, weight in self._weights.pop(context_hash, {}).items()
        }
        weights[outcome] = weights.get(outcome, 0) + 1
        self._weights[context_hash] = weights
        if len(self._weights) > _MAX_CONTEXT_COUNT:
            del self._weights[next(iter(self._weights))]
