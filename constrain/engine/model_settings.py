"""Per-model settings and learned statistics, which persist across calls."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from constrain.decoding.options import DEFAULT_BATCH_SIZE
from constrain.decoding.speculative.acceptance_statistics import AcceptanceStatistics
from constrain.decoding.speculative.proposers import SpeculationContext
from constrain.engine.cost_model import CostModel, MeasuredCostModel
from constrain.engine.slot_salts import SlotSaltRegistry


@dataclass
class ModelSettings:
    batch_size: int = DEFAULT_BATCH_SIZE
    """The maximum number of outputs from different callers that are decoded together."""
    cost_model: CostModel = field(default_factory=MeasuredCostModel)
    acceptance_statistics: AcceptanceStatistics = field(default_factory=AcceptanceStatistics)
    slot_salts: SlotSaltRegistry = field(default_factory=SlotSaltRegistry)
    clock: Callable[[], float] = time.perf_counter
    """Times forward passes and draft proposals for the cost model, in seconds."""
    seed_generator: random.Random = field(default_factory=random.SystemRandom)
    """Supplies the seed of a request that has no `seed` option."""

    def create_speculation_context(self, sequence_count: int) -> SpeculationContext:
        return SpeculationContext(
            self.cost_model.estimate_costs(sequence_count),
            self.acceptance_statistics,
            self.cost_model.record_proposal_duration,
            self.clock,
        )
