"""Measured forward pass costs, which determine the profitable draft length."""

from typing import Protocol

import numpy as np

from constrain.decoding.speculative.proposers import SpeculationCosts

_INITIAL_PROPOSAL_SECONDS = 1e-4
_MAX_MEASURED_TOKEN_COUNT = 1024
"""Larger forward passes are not representative of those that verify drafts."""


class CostModel(Protocol):
    """Estimates the costs that decide how many tokens are drafted."""

    def record_pass_duration(self, token_count: int, seconds: float) -> None:
        """Record that a forward pass over `token_count` tokens took `seconds`."""

    def record_proposal_duration(self, proposal_count: int, seconds: float) -> None:
        """Record that proposing `proposal_count` draft tokens took `seconds`."""

    def estimate_costs(self, sequence_count: int) -> SpeculationCosts:
        """Return the costs for one sequence in a batch of `sequence_count` sequences."""


class MeasuredCostModel(CostModel):
    """Fits the duration of a forward pass as a fixed cost plus a cost per token."""

    def __init__(self) -> None:
        self._min_durations: dict[int, float] = {}
        """The minimum seconds by token count, since other load can only increase a duration."""
        self._fixed_seconds = 0.0
        self._token_seconds = 0.0
        self._proposal_seconds = _INITIAL_PROPOSAL_SECONDS

    def record_pass_duration(self, token_count: int, seconds: float) -> None:
        min_duration = self._min_durations.get(token_count, np.inf)
        if token_count > _MAX_MEASURED_TOKEN_COUNT or not 0 < seconds < min_duration:
            return
        self._min_durations[token_count] = seconds
        if len(self._min_durations) > 1:
            token_counts, durations = np.array(list(self._min_durations.items())).T
            # Minimize the relative error, so that large passes do not dominate the fit.
            token_seconds, fixed_seconds = np.polyfit(token_counts, durations, 1, w=1 / durations)
            self._token_seconds = max(float(token_seconds), 0.0)
            self._fixed_seconds = min(float(fixed_seconds), float(durations.min()))

    def record_proposal_duration(self, proposal_count: int, seconds: float) -> None:
        """Update the proposal cost. It rises slowly, since a garbage collection may inflate it."""
        self._proposal_seconds = min(seconds / proposal_count, 1.05 * self._proposal_seconds)

    def estimate_costs(self, sequence_count: int) -> SpeculationCosts:
        return SpeculationCosts(
            self._fixed_seconds / sequence_count, self._token_seconds, self._proposal_seconds
        )
