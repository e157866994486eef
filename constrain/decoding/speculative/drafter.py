"""Per-step selection of whether an output gets a draft, and from which predictor."""

from collections.abc import Sequence
from typing import Any

from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.speculative.likely_values import LikelyValues
from constrain.decoding.speculative.proposers import (
    Draft,
    SpeculationContext,
    SpeculationCosts,
    TokenPredictor,
)

_EXPLICIT_PREDICTOR_COSTS = SpeculationCosts(step_seconds=1, token_seconds=0, proposal_seconds=0.02)
"""With the `draft` option, drafting continues until the acceptance probability is near zero."""
_MAX_ACCEPTANCE_PROBABILITY = 0.9
"""If a draft token is unprofitable even at this probability, no proposer runs."""


class DraftPlanner:
    """Creates the drafts of one output with `predictor`, or with `LikelyValues` if that is None."""

    def __init__(self, predictor: TokenPredictor | None, cache_salt: str | None) -> None:
        self._predictor = predictor
        self._cache_salt = cache_salt
        self._predictor_state: dict[str, Any] = {}

    def create_draft(
        self,
        cursor: ReplyCursor,
        context: Sequence[int],
        slot: int,
        speculation_context: SpeculationContext,
        enable_jump_forward: bool,
    ) -> Draft | None:
        """Return the draft for the next forward pass, or None if drafting is unprofitable.

        Without `enable_jump_forward`, forced text becomes a draft that is always accepted.
        """
        should_propose = self._predictor is not None or speculation_context.costs.is_profitable(
            _MAX_ACCEPTANCE_PROBABILITY, 1
        )
        if enable_jump_forward and not should_propose:
            return None
        if self._predictor is not None:
            speculation_context = speculation_context._replace(costs=_EXPLICIT_PREDICTOR_COSTS)
        if self._cache_salt is not None:
            speculation_context = speculation_context._replace(cache_salt=self._cache_salt)
        draft = Draft(cursor, context, slot, speculation_context, self._predictor_state)
        draft.add_forced()
        if draft.done or not should_propose:
            return draft
        if self._predictor is not None:
            self._predictor.propose(draft)
            return draft
        start_time = speculation_context.clock()
        LikelyValues().propose(draft)
        speculation_context.record_proposal_duration(
            draft.guessed + 1, speculation_context.clock() - start_time
        )
        return draft
