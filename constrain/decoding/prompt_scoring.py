"""Computation of the log probabilities of prompt tokens."""

from collections.abc import Sequence

from constrain.decoding.logits import Logits
from constrain.decoding.logprobs import describe_token
from constrain.matchers.vocabulary import Vocabulary

_MAX_SCORED_TOKENS_PER_STEP = 64
"""Each scored prompt token keeps a row of logits in memory."""


class PromptScorer:
    """Collects the log probabilities of a prompt's tokens over several forward passes."""

    def __init__(
        self, prompt: Sequence[int], vocabulary: Vocabulary, top_logprob_count: int | None
    ) -> None:
        """Set `top_logprob_count` to the option `input_logprobs`. None disables scoring."""
        self._prompt = prompt
        self._vocabulary = vocabulary
        self._top_logprob_count = top_logprob_count or 0
        self.token_logprobs = (
            [] if top_logprob_count is None else [describe_token(vocabulary, prompt[0])]
        )

    @property
    def is_in_progress(self) -> bool:
        return 0 < len(self.token_logprobs) < len(self._prompt)

    def get_next_positions(self) -> range:
        """Return the prompt positions whose logits the next forward pass must compute."""
        start = len(self.token_logprobs) - 1
        return range(start, min(start + _MAX_SCORED_TOKENS_PER_STEP, len(self._prompt) - 1))

    def update_from_output(self, logits_by_position: dict[int, Logits]) -> None:
        for position, logits in logits_by_position.items():
            token = self._prompt[position + 1]
            self.token_logprobs.append(
                describe_token(self._vocabulary, token, logits.to_array(), self._top_logprob_count)
            )
