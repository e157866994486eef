"""The token counts, timings and log probabilities that a `Generation` reports."""

from dataclasses import dataclass, field
from typing import Any

from constrain.decoding.constrained_sampler import ConstrainedSampler
from constrain.decoding.options import Options
from constrain.decoding.prompt_scoring import PromptScorer
from constrain.decoding.timer import GenerationTimer


@dataclass(slots=True)
class GenerationStatistics:
    """The counters that a generation task updates while it decodes one output."""

    seed: int
    timer: GenerationTimer = field(default_factory=GenerationTimer)
    forced_token_count: int = 0
    drafted_token_count: int = 0
    accepted_token_count: int = 0
    resolution_token_count: int = 0
    """The number of tokens that answer resolution generated in addition to the output's."""

    def collect_fields(
        self, sampler: ConstrainedSampler, prompt_scorer: PromptScorer, options: Options
    ) -> dict[str, Any]:
        """Return the counters, and the logprobs that `options` request, as `Generation` fields."""
        fields: dict[str, Any] = {
            "generated_token_count": len(sampler.cursor.tokens) + self.resolution_token_count,
            "forced_token_count": self.forced_token_count + sampler.forced_token_count,
            "drafted_token_count": self.drafted_token_count,
            "accepted_token_count": self.accepted_token_count,
            "seed": self.seed,
            "timings": self.timer.get_timings(),
        }
        if options.logprobs is not None:
            fields["tokens"] = tuple(sampler.token_logprobs)
        if options.input_logprobs is not None:
            fields["input_tokens"] = tuple(prompt_scorer.token_logprobs)
        return fields
