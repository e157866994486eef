"""`classify` and `aclassify`, which score a fixed set of labels."""

import asyncio
import copy
import enum
import logging
import math
import warnings
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack, overload

import numpy as np

from constrain.api.request import LocalRequest
from constrain.backends import registry
from constrain.backends.protocols import LLM, Tokenizer
from constrain.chat.escaping import add_data_delimiters, strip_data_delimiters
from constrain.chat.messages import Messages, create_message
from constrain.chat.prompts import EncodedPrompt
from constrain.constraints.reply import ReplySpec
from constrain.constraints.text import choice, map_text_to_members
from constrain.decoding.options import DEFAULT_BATCH_SIZE, Dialect, create_unknown_option_error
from constrain.decoding.request_binding import create_request_binding
from constrain.engine.job_runner import Job, run_jobs_in_order, run_jobs_in_order_async
from constrain.engine.task import ScoringTask
from constrain.errors import InvalidConstraint, LowCoverageWarning, PromptTooLong
from constrain.matchers.llguidance_matcher import validate_tokenizable
from constrain.matchers.segments.formats import ReplyFormat

_logger = logging.getLogger("constrain")

_LOW_COVERAGE_THRESHOLD = 0.05

type Labels = Iterable[str] | type[enum.Enum]


@dataclass(frozen=True, eq=False)
class Classification[L = str](Mapping[L, float]):
    """A mapping from each label to its probability. The probabilities sum to 1."""

    probabilities: dict[L, float]
    coverage: float
    """The probability that the unconstrained model would answer with one of the labels."""

    @property
    def label(self) -> L:
        """The label with the highest probability."""
        return max(self.probabilities, key=self.probabilities.__getitem__)

    def __getitem__(self, label: L) -> float:
        return self.probabilities[label]

    def __iter__(self) -> Iterator[L]:
        return iter(self.probabilities)

    def __len__(self) -> int:
        return len(self.probabilities)


class ClassifyOptions(TypedDict, total=False):
    """The options of `classify` and `aclassify`."""

    instructions: str
    """The task description in the prompt. The default is "Classify the text."."""
    tokenizer: Tokenizer | None
    """The tokenizer, if `llm` is a transformers model and not a pipeline."""
    system_prompt: str | None
    """A system message that is inserted before the messages."""
    chat_template: str | None
    """A Jinja template that replaces the model's chat template."""
    chat_template_kwargs: Mapping[str, Any] | None
    """Additional variables for the chat template."""
    cache_salt: str | None
    """Shares cached prefixes only with calls that have the same value."""
    model: str | None
    """The model name, for a remote server that lists several models."""
    dialect: Dialect | None
    """The request format of a remote server. By default it is detected."""


@overload
def classify[E: enum.Enum](  # type: ignore[overload-overlap]
    llm: LLM, labels: type[E], text: str | Messages, **options: Unpack[ClassifyOptions]
) -> Classification[E]: ...
@overload
def classify(
    llm: LLM, labels: Iterable[str], text: str | Messages, **options: Unpack[ClassifyOptions]
) -> Classification[str]: ...
def classify(
    llm: LLM, labels: Labels, text: str | Messages, **options: Unpack[ClassifyOptions]
) -> Classification[Any]:
    """Return the probability of each label as the model's answer.

    Each complete label is scored, followed by the end token. Reasoning is skipped on a reasoning
    model.

    Args:
        llm: The model, as for `generate`.
        labels: Distinct strings, or an `Enum`. One label may be a prefix of another.
        text: A str, which is inserted into a prompt with `instructions` and the labels, or chat
            messages, which are sent unchanged.
        options: See `ClassifyOptions`.
    """
    if registry.resolve_adapter_layers(llm, options.get("tokenizer"))[-1].is_remote:
        return _classify_remote(llm, labels, text, options)
    scorer = _LabelScorer(llm, labels, text, options)
    return scorer.create_result(
        list(run_jobs_in_order(scorer.driver, scorer.create_jobs(), DEFAULT_BATCH_SIZE))
    )


@overload
async def aclassify[E: enum.Enum](  # type: ignore[overload-overlap]
    llm: LLM, labels: type[E], text: str | Messages, **options: Unpack[ClassifyOptions]
) -> Classification[E]: ...
@overload
async def aclassify(
    llm: LLM, labels: Iterable[str], text: str | Messages, **options: Unpack[ClassifyOptions]
) -> Classification[str]: ...
async def aclassify(
    llm: LLM, labels: Labels, text: str | Messages, **options: Unpack[ClassifyOptions]
) -> Classification[Any]:
    """Return the probability of each label. This is the async version of `classify`."""
    if registry.resolve_adapter_layers(llm, options.get("tokenizer"))[-1].is_remote:
        return await asyncio.to_thread(_classify_remote, llm, labels, text, options)
    scorer = await asyncio.to_thread(_LabelScorer, llm, labels, text, options)

    async def iterate_jobs() -> AsyncIterator[Job[float]]:
        for job in scorer.create_jobs():
            yield job

    logprobs = run_jobs_in_order_async(scorer.driver, iterate_jobs(), DEFAULT_BATCH_SIZE)
    return scorer.create_result([logprob async for logprob in logprobs])


class _LabelScorer:
    """Scores each label as a continuation of one prompt, on a local model."""

    def __init__(
        self, llm: LLM, labels: Labels, text: str | Messages, options: Mapping[str, Any]
    ) -> None:
        self._labels = _map_text_to_labels(labels)
        text, request_options = _build_messages(self._labels, text, options)
        request = LocalRequest(llm, request_options)
        if request.create_prompt_encoder().can_disable_reasoning:
            request = LocalRequest(llm, request_options | {"thinking": False})
        self.driver = request.get_driver()
        self._host = request.host
        self._prompt = _append_answer_header(request, request.encode_prompt(text))

        def create_reply() -> ReplySpec:
            label_constraint = choice(labels if isinstance(labels, enum.EnumType) else self._labels)
            return ReplySpec[Any].from_constraint(label_constraint, ReplyFormat())

        self._cache_salt = request.options.cache_salt
        self._binding = create_request_binding(
            self._host, self._prompt, request.options, create_reply
        )

    def create_jobs(self) -> Iterator[Job[float]]:
        return map(self._score_label, self._labels)

    def _score_label(self, label: str) -> Job[float]:
        """Compute the log probability of `label`.

        A SentencePiece model can generate it with or without a leading space, so both variants are
        summed.
        """
        host = self._host
        vocabulary = host.vocabulary
        validate_tokenizable(vocabulary, label)
        logprobs = []
        for label_text in (label, f" {label}") if vocabulary.leading_space else (label,):
            label_tokens = vocabulary.spell(label_text.encode()) or ()
            if len(self._prompt) + len(label_tokens) > host.context_size:
                raise PromptTooLong(len(self._prompt), host.context_size)
            task = ScoringTask(self._prompt, label_tokens, vocabulary.end_tokens)
            task.cache_salt = self._cache_salt
            task.open_dedicated_session = self._binding.open_session
            yield task
            if task.error is not None:
                raise task.error
            logprobs.append(task.logprob)
        return float(np.logaddexp.reduce(logprobs))

    def create_result(self, logprobs: list[float]) -> Classification[Any]:
        """Return the classification for `logprobs`, which are in the order of the labels."""
        logprobs_by_text = dict(zip(self._labels, logprobs, strict=True))
        prompt = self._host.vocabulary.shown(self._prompt)
        _logger.debug(
            "%s scored labels\nprompt: %s\nscores: %s", self._host.name, prompt, logprobs_by_text
        )
        self._binding.validate_output(
            max(logprobs_by_text, key=logprobs_by_text.__getitem__).encode()
        )
        return _create_classification(self._labels, logprobs_by_text)


def _build_messages(
    labels: Iterable[str], text: str | Messages, options: Mapping[str, Any]
) -> tuple[Messages, dict[str, Any]]:
    """Return the messages that classify `text`, and `options` without `instructions`."""
    for name in options.keys() - ClassifyOptions.__annotations__:
        raise create_unknown_option_error(name, list(ClassifyOptions.__annotations__))
    request_options = dict(options)
    instructions = request_options.pop("instructions", "Classify the text.")
    if not isinstance(text, str):
        return text, request_options
    choices = add_data_delimiters(", ".join(labels))
    question = f"{instructions} Answer with one of these and nothing else: {choices}"
    return [
        create_message("user", f"Text: {add_data_delimiters(text)}\n\n{question}")
    ], request_options


def _classify_remote(
    llm: LLM, labels: Labels, text: str | Messages, options: Mapping[str, Any]
) -> Classification[Any]:
    from constrain.backends.openai.labels import fetch_label_logprobs

    labels_by_text = _map_text_to_labels(labels)
    messages, request_options = _build_messages(labels_by_text, text, options)
    if isinstance(text, str):
        messages = [create_message("user", strip_data_delimiters(messages[0]["content"]))]
    client = registry.resolve_adapter_layers(llm)[-1].llm
    return _create_classification(
        labels_by_text,
        fetch_label_logprobs(client, list(labels_by_text), messages, request_options),
    )


def _create_classification(
    labels: dict[str, Any], logprobs: dict[str, float]
) -> Classification[Any]:
    """Normalize `logprobs`, and emit `LowCoverageWarning` if their total probability is low."""
    total_logprob = float(np.logaddexp.reduce(list(logprobs.values())))
    coverage = math.exp(total_logprob)
    if coverage < _LOW_COVERAGE_THRESHOLD:
        warnings.warn(
            f"the labels cover only {coverage:.2%} of the model's probability mass, so their "
            "probabilities are unreliable; change labels or instructions, or use a larger model",
            LowCoverageWarning,
            stacklevel=4,
        )
    probabilities = {
        labels[text]: math.exp(logprob - total_logprob) for text, logprob in logprobs.items()
    }
    return Classification(probabilities, coverage)


def _map_text_to_labels(labels: Labels) -> dict[str, Any]:
    """Return the labels, keyed by the text that the model generates for each."""
    label_list: list[Any] = list(labels)
    if isinstance(labels, enum.EnumType) and label_list:
        return map_text_to_members(labels)
    are_nonempty_strings = all(isinstance(label, str) and label for label in label_list)
    if (
        isinstance(labels, str)
        or not label_list
        or not are_nonempty_strings
        or len(set(label_list)) < len(label_list)
    ):
        raise InvalidConstraint(
            f"labels must be a list of distinct, non-empty strings, not {labels!r}"
        )
    return {label: label for label in label_list}


def _append_answer_header(request: LocalRequest, prompt: EncodedPrompt) -> EncodedPrompt:
    """Return `prompt` extended to the start of the answer, closing any open reasoning section."""
    reasoning_format = prompt.reply_format.reasoning_format
    if reasoning_format is None:
        return prompt
    reasoning_end = reasoning_format.end if prompt.reply_format.is_reasoning_open else ""
    header = (
        ""
        if reasoning_format.is_header_optional and not reasoning_end
        else reasoning_format.answer_header
    )
    markup = reasoning_end + header if header or not reasoning_end else f"{reasoning_end}\n\n"
    extended_prompt = copy.copy(prompt)
    extended_prompt += request.host.tokenize(markup, first=False)
    return extended_prompt
