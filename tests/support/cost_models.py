"""Cost models that make speculative decoding independent of the machine's speed."""

from dataclasses import dataclass

from constrain.decoding.speculative.proposers import SpeculationCosts
from constrain.engine.cost_model import CostModel


@dataclass(frozen=True)
class FixedCostModel(CostModel):
    """A cost model that ignores all measurements."""

    forward_pass_seconds: float
    token_seconds: float
    proposal_seconds: float

    def record_pass_duration(self, token_count, seconds):
        pass

    def record_proposal_duration(self, proposal_count, seconds):
        pass

    def estimate_costs(self, sequence_count):
        return SpeculationCosts(
            self.forward_pass_seconds / sequence_count, self.token_seconds, self.proposal_seconds
        )


DEFAULT_COST_MODEL = FixedCostModel(0.01, 0.001, 0.0001)
NO_DRAFTING_COST_MODEL = FixedCostModel(0, 1, 1)
