"""The interface through which jobs run a local or remote model."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from constrain.backends.request import BaseRequest
from constrain.chat.messages import Message
from constrain.constraints.base import ReasoningOptions
from constrain.constraints.json_schema import JsonConstraint
from constrain.decoding.constrained_sampler import SampledToken
from constrain.decoding.cursor import ReplyCursor
from constrain.engine.job_runner import Job, run_jobs_in_order
from constrain.matchers.vocabulary import LogitsArray
from constrain.results import FinishReason, Generation
from constrain.utils.json_lexer import JsonPath, iterate_leaves


class Repetition(NamedTuple):
    """A list or string whose content has started to repeat."""

    start: int
    """The byte offset in the answer at which the repetition starts."""
    completion_suffix: bytes
    """The bytes that close the list or string at `start`."""
    depth: int | None = None
    """For a list, the number of containers that enclose it."""


class RepetitionFinder(Protocol):
    """A detector of repetition in generated JSON."""

    def __call__(self, cursor: ReplyCursor) -> Repetition | None:
        """Return the repetition in the output of `cursor`, if any. Called after each token."""

    def find_in_answer(self, answer: bytes) -> Repetition | None:
        """Return the repetition in a truncated `answer`, if any."""


class Confidence(NamedTuple):
    """The probability of one generated value."""

    probability: float
    runner_up_prefix: bytes = b""
    """The value's prefix if its least probable token were replaced by the runner-up token."""


class JobResult(NamedTuple):
    """The result of `JobModel.generate`."""

    generation: Generation
    """`generation.error` is set if there is no valid output. `generation.spoils` never raises."""
    confidences: Mapping[JsonPath, Confidence] = {}
    repetition_paths: tuple[JsonPath, ...] = ()
    """The paths of the values in which a repetition was truncated."""
    exhausted_limit: FinishReason | None = None
    """`MAX_TOKENS` if `max_tokens` was reached, or `TOKEN_LIMIT` if the context was full."""


class JobModel(ABC):
    """A model and its options, as used by jobs."""

    context_size: int
    _request: BaseRequest

    @property
    def options(self) -> Any:
        return self._request.options

    @property
    def is_cancelled(self) -> bool:
        return self._request.is_cancelled

    def set_options(self, **options: Any) -> None:
        self._request.options = self.options.model_copy(update=options)

    def create_failure(self, error: Exception) -> Generation:
        return self._request.create_failure(error)

    def run_jobs[R](self, jobs: Iterator[Job[R]], batch_size: int) -> Generator[R]:
        """Run up to `batch_size` jobs concurrently, and yield their results in input order."""
        return run_jobs_in_order(self._request.get_driver(), jobs, batch_size)

    def has_implicit_reasoning(self, constraint: JsonConstraint) -> bool:
        """Return True if reasoning can be disabled, and no option or marker requests it."""
        options = self.options
        is_explicit = options.thinking is not None or options.chat_template_kwargs is not None
        return (
            not is_explicit
            and constraint.reasoning_options == ReasoningOptions()
            and self._can_disable_reasoning()
        )

    @abstractmethod
    def _can_disable_reasoning(self) -> bool: ...

    @abstractmethod
    def can_reason(self) -> bool: ...

    @abstractmethod
    def count_tokens(self, messages: list[Message]) -> int: ...

    @abstractmethod
    def validate_request(self, constraint: JsonConstraint, messages: list[Message]) -> None:
        """Raise any error that would prevent generation from starting."""

    @abstractmethod
    def generate(
        self,
        constraint: JsonConstraint,
        messages: list[Message],
        *,
        max_tokens: int | None = None,
        logits_processor: Callable[[ReplyCursor, LogitsArray], LogitsArray] | None = None,
        repetition_finder: RepetitionFinder | None = None,
        record_confidence: bool = False,
    ) -> Job[JobResult]:
        """Generate one output for `messages`, as a step of a job.

        Args:
            constraint: The schema of the output.
            messages: The prompt.
            max_tokens: Overrides the option of the same name.
            logits_processor: Modifies the logits before the mask is applied.
            repetition_finder: Called after each token.
            record_confidence: Fill in `JobResult.confidences`.
        """


def compute_confidences(
    answer: bytes,
    sampled_tokens: Mapping[tuple[int, int], SampledToken],
    forced_suffix_start: float = math.inf,
) -> Iterator[tuple[JsonPath, Confidence]]:
    """Yield the path and confidence of each leaf value in the JSON `answer`.

    `sampled_tokens` maps byte spans of `answer` to tokens, in ascending order. Values that end
    after `forced_suffix_start` are omitted.
    """
    spans = list(sampled_tokens)
    for path, value, start, end in iterate_leaves(answer):
        if type(value) in (int, float):
            # Include the next token, whose choice determines that the number has ended.
            end += 1
        if end > forced_suffix_start:
            return
        first_index = bisect.bisect_right(spans, start, key=lambda span: span[1])
        value_spans = spans[first_index : bisect.bisect_left(spans, end, key=lambda span: span[0])]
        probability = round(math.exp(sum(sampled_tokens[span].logprob for span in value_spans)), 4)
        least_probable_span = min(
            value_spans, key=lambda span: sampled_tokens[span].logprob, default=None
        )
        runner_up_prefix = (
            answer[start : least_probable_span[0]]
            + sampled_tokens[least_probable_span].runner_up_piece
            if least_probable_span
            else b""
        )
        yield path, Confidence(probability, runner_up_prefix.lstrip(b" :"))
