"""Constrained token sampling that reads only as many logits as the options require."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.logits import Logits, has_logit_margin
from constrain.decoding.logprobs import describe_token, log_softmax
from constrain.decoding.masking import mask_logits
from constrain.decoding.options import Options
from constrain.decoding.protocols import Sampler
from constrain.matchers.base import Matcher
from constrain.matchers.vocabulary import LogitsArray
from constrain.results import Token

type LogitsProcessorFunction = Callable[[Sequence[int], LogitsArray], LogitsArray]


class SampledToken(NamedTuple):
    """The confidence of one sampled token, after the mask and without the logits processors."""

    logprob: float
    runner_up_piece: bytes
    """The bytes of the most probable other token."""


def _get_candidate_count(options: Options) -> int | None:
    """Return how many top tokens can be sampled, or None if sampling requires all logits."""
    if options.has_penalties or options.logit_bias or options.banned_tokens:
        return None
    if options.temperature == 0:
        return 1
    order_preserving_samplers = (
        ("penalties",) if options.dynatemp_range else ("penalties", "temperature")
    )
    first_filter = next(
        (name for name in options.samplers if name not in order_preserving_samplers), None
    )
    if first_filter != "top_k" or options.mirostat_mode or options.top_k <= 0:
        return None
    return int(options.top_k)


def _get_decisive_margin(options: Options) -> float | None:
    """Return the logit margin above which `min_p` retains only the top token, if there is one."""
    sampler_order = list(options.samplers)
    if not options.temperature or "min_p" not in sampler_order or not options.min_p:
        return None
    has_default_filters = (
        options.typical_p == 1 and options.min_keep <= 1 and not options.mirostat_mode
    )
    if (
        not has_default_filters
        or options.has_penalties
        or "temperature" in sampler_order[: sampler_order.index("min_p")]
    ):
        return None
    return -math.log(options.min_p)


class ConstrainedSampler:
    """Samples the tokens of one output, applying the logit bias, processors and cursor's mask."""

    def __init__(
        self,
        cursor: ReplyCursor,
        sampler: Sampler,
        options: Options,
        processors: Sequence[LogitsProcessorFunction],
        record_confidence: bool,
    ) -> None:
        self.sampler = sampler
        banned_token_bias = dict.fromkeys(options.banned_tokens, -np.inf)
        self.logit_bias: dict[int, float] = {**options.logit_bias, **banned_token_bias}
        self.token_logprobs: list[Token] = []
        self.sampled_tokens: dict[int, SampledToken] | None = {} if record_confidence else None
        """The sampled tokens by output index, or None unless `record_confidence` is set."""
        self.forced_token_count = 0
        """The number of tokens in `token_logprobs` that were the only allowed token."""
        self.cursor = cursor
        self._options = options
        self._processors = processors
        self._processed_logits_cache: tuple[LogitsArray, LogitsArray] | None = None
        self._top_logprob_count = options.logprobs
        requires_all_logits = bool(processors) or options.logprobs is not None
        self._candidate_count = None if requires_all_logits else _get_candidate_count(options)
        self._decisive_margin = _get_decisive_margin(options)
        self._requested_logits: weakref.ref[Logits] | None = None
        self._has_decisive_margin = False
        """True if the top token had the decisive margin at the latest step, so needed no mask."""

    def create_auxiliary_sampler(self, cursor: ReplyCursor) -> ConstrainedSampler:
        """Return a sampler for `cursor`, a generation outside the output, without logprobs."""
        options = self._options.model_copy(update={"logprobs": None})
        return ConstrainedSampler(
            cursor, self.sampler, options, self._processors, record_confidence=False
        )

    def get_biased_top_token(self, logits: Logits) -> int | None:
        """Return the top token after the logit bias, or None if its logit is not finite."""
        return (
            Logits(self.apply_logit_bias(logits.to_array())).top_token
            if self.logit_bias
            else logits.top_token
        )

    def get_top_token(self, logits: Logits, sequence: Sequence[int]) -> int | None:
        """Return the top token after the logit bias and the processors, before the mask."""
        if not self._processors:
            return self.get_biased_top_token(logits)
        return Logits(self._apply_processors(logits.to_array(), sequence)).top_token

    @property
    def _required_candidate_count(self) -> int | None:
        """The number of top candidates to read per step, or None to read all logits."""
        return self._candidate_count if self.sampled_tokens is None else None

    @property
    def matcher_to_mask(self) -> Matcher | None:
        """The matcher whose mask the next step is expected to need, for prefetching."""
        # Greedy decoding needs a mask only if the top token is forbidden.
        return (
            None
            if self._required_candidate_count == 1 or self._has_decisive_margin
            else self.cursor.matcher
        )

    def request_candidates(self, logits: Logits) -> None:
        """Request the top allowed tokens of `logits`, unless the top token alone is sufficient."""
        candidate_count = self._required_candidate_count
        if candidate_count is None or candidate_count == 1:
            return
        margin = self._decisive_margin
        self._has_decisive_margin = margin is not None and logits.has_top_token_margin(margin)
        self._requested_logits = weakref.ref(logits)
        if not self._has_decisive_margin:
            logits.request_candidates(self.cursor.compute_packed_mask(), candidate_count)

    def try_sample_from_candidates(self, logits: Logits) -> int | None:
        """Sample a token from the top candidates, without masking the full row of logits.

        Return None if the caller must use `sample_token`: the top token may be masked, or a
        residual check or the token budget rejects the sampled token.
        """
        candidate_count = self._required_candidate_count
        top_token = logits.top_token
        if (
            candidate_count is None
            or top_token is None
            or not self.cursor.can_accept_without_mask(top_token)
        ):
            return None
        if self._requested_logits is None or self._requested_logits() is not logits:
            self.request_candidates(logits)
        if candidate_count == 1 or self._has_decisive_margin:
            return top_token
        tokens, candidate_logits = logits.get_candidates()
        if not len(tokens):
            return None
        token = int(tokens[self._sample_index(candidate_logits)])
        return token if token == top_token or self.cursor.can_accept_without_mask(token) else None

    def sample_token(self, logits: LogitsArray, sequence: Sequence[int]) -> int:
        """Sample from all `logits`. The processors receive `sequence`, the prompt and output."""
        processed_logits = self._apply_processors(logits, sequence)
        masked_logits = self.cursor.restrict(processed_logits)
        token = self._sample_index(masked_logits)
        if self.sampled_tokens is not None:
            self.sampled_tokens[len(self.cursor.tokens)] = self._create_sampled_token(
                token, masked_logits, logits - processed_logits
            )
        self._record_logprobs(token, logits, masked_logits)
        return token

    def _create_sampled_token(
        self, token: int, masked_logits: LogitsArray, processor_correction: LogitsArray
    ) -> SampledToken:
        unprocessed_logits = masked_logits + np.where(
            np.isfinite(processor_correction), processor_correction, np.float32(0)
        )
        logprob = float(log_softmax(unprocessed_logits)[token])
        unprocessed_logits[token] = -np.inf
        return SampledToken(
            logprob, self.cursor.vocabulary.text_of(int(unprocessed_logits.argmax()))
        )

    def try_force_token(self, token: int, logits: LogitsArray, sequence: Sequence[int]) -> bool:
        """Record the logprobs of a predetermined `token`. Return False if a processor bans it."""
        processed_logits = self._apply_processors(logits, sequence)
        if processed_logits[token] == -np.inf:
            return False
        if self._top_logprob_count is not None:
            _, masked_logits = mask_logits(
                self.cursor.matcher, processed_logits, self.cursor.end_tokens
            )
            # The mask allows only one tokenization of forced text.
            masked_logits[token] = processed_logits[token]
            self._record_logprobs(token, logits, masked_logits)
        return True

    def _apply_processors(self, logits: LogitsArray, sequence: Sequence[int]) -> LogitsArray:
        # A processor may be stateful, so it must run only once per row of logits.
        if self._processed_logits_cache is not None and self._processed_logits_cache[0] is logits:
            return self._processed_logits_cache[1]
        processed_logits = self.apply_logit_bias(logits)
        for processor in self._processors:
            processed_logits = processor(sequence, processed_logits)
        self._processed_logits_cache = (logits, processed_logits) if self._processors else None
        return processed_logits

    def _sample_index(self, logits: LogitsArray) -> int:
        """Return the sampled index into `logits`.

        A step with a decisive margin draws no random number, so a seed gives the same output on
        every code path.
        """
        if self._decisive_margin is not None:
            top_index = int(logits.argmax())
            if has_logit_margin(logits, top_index, self._decisive_margin):
                return top_index
        return self.sampler.pick(logits)

    def apply_logit_bias(self, logits: LogitsArray) -> LogitsArray:
        """Return `logits` with the bias added, copied if a bias or processor would modify them."""
        biased_logits = logits.copy() if self.logit_bias or self._processors else logits
        for token, bias in self.logit_bias.items():
            biased_logits[token] += bias
        return biased_logits

    def _record_logprobs(self, token: int, logits: LogitsArray, masked_logits: LogitsArray) -> None:
        cursor = self.cursor
        if self._top_logprob_count is None or token in cursor.end_tokens:
            return
        token_record = describe_token(cursor.vocabulary, token, logits, self._top_logprob_count)
        logprob = float(log_softmax(masked_logits)[token])
        self.token_logprobs.append(dataclasses.replace(token_record, constrained_logprob=logprob))
        if np.count_nonzero(masked_logits > -np.inf) == 1:
            self.forced_token_count += 1

    def copy_token_records(self, source_sampler: ConstrainedSampler, token_count: int) -> None:
        """Copy the logprobs and confidences of `source_sampler`'s first `token_count` tokens."""
        self.token_logprobs = source_sampler.token_logprobs[:token_count]
        if source_sampler.sampled_tokens is not None:
            self.sampled_tokens = {
                index: sampled_token
                for index, sampled_token in source_sampler.sampled_tokens.items()
                if index < token_count
            }
