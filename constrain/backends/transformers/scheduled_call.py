"""Execution of a constrained `generate` call on the scheduler.

This enables jump-forward decoding, prefix caching and batching with other calls. transformers
still resolves the arguments, and the streamer and stopping criteria still receive every token.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from transformers.generation.configuration_utils import GenerationMode

from constrain.backends.drivers import get_model_driver
from constrain.backends.transformers import internals
from constrain.backends.transformers.device_lock import lock_device, requires_device_lock
from constrain.backends.transformers.host import TransformersHost
from constrain.backends.transformers.packed_session import can_pack_sequences
from constrain.decoding.constrained_sampler import LogitsProcessorFunction
from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.options import Options
from constrain.decoding.truncation import TRUNCATION_MESSAGES
from constrain.engine.driver import SchedulerDriver
from constrain.engine.request import LocalOutput
from constrain.errors import GenerationFailed
from constrain.matchers.vocabulary import LogitsArray
from constrain.results import FinishReason, Generation

_OPTION_NAMES_BY_WARPER = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
    transformers.TypicalLogitsWarper: "typical_p",
}
_PENALTY_CLASS = transformers.RepetitionPenaltyLogitsProcessor
"""This processor forbids no token, so unlike others it can be skipped for forced tokens."""
_NATIVE_LOOP_ARGUMENTS = (
    "logits_processor",
    "assistant_model",
    "synced_gpus",
    "position_ids",
    *internals.CACHE_KEYWORDS,
)
"""Arguments of `generate` that require the decoding loop of transformers."""
_SUPPORTED_INPUTS = {"attention_mask", "position_ids", "logits_to_keep", *internals.CACHE_KEYWORDS}


class ResolvedGenerateArguments(NamedTuple):
    """The arguments of a `generate` call, after transformers has resolved them."""

    config: Any
    input_ids: torch.Tensor
    model_inputs: dict[str, Any]
    processors: list[Any]
    """The logits processors, excluding the constraint's."""

    @property
    def attention_mask(self) -> torch.Tensor:
        """The mask, with one row per output. transformers omits a mask of all ones."""
        mask: torch.Tensor | None = self.model_inputs.get("attention_mask")
        return torch.ones_like(self.sequences) if mask is None else mask

    @property
    def sequences(self) -> torch.Tensor:
        return self.input_ids.repeat_interleave(self.config.num_return_sequences, dim=0)


def can_use_scheduler(
    model: Any, arguments: dict[str, Any], resolved_arguments: ResolvedGenerateArguments
) -> bool:
    """Return True if the scheduler supports every feature that this `generate` call uses."""
    config = resolved_arguments.config
    if any(_is_argument_set(arguments.get(name)) for name in _NATIVE_LOOP_ARGUMENTS):
        return False
    if config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return False
    if config.return_dict_in_generate or config.cache_implementation not in (None, "dynamic"):
        return False
    if any(
        type(processor) not in (*_OPTION_NAMES_BY_WARPER, _PENALTY_CLASS)
        for processor in resolved_arguments.processors
    ):
        return False
    input_names = {
        name for name, value in resolved_arguments.model_inputs.items() if value is not None
    }
    if model.config.is_encoder_decoder or not input_names <= _SUPPORTED_INPUTS:
        return False
    # PEFT's prompt tuning overrides this method to add inputs, and ranks must stay synchronized.
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if "prepare_inputs_for_generation" in vars(model) or is_distributed:
        return False
    mask = resolved_arguments.attention_mask
    is_left_padded = bool((mask.diff() >= 0).all() and mask[:, -1].all())
    return is_left_padded and can_pack_sequences(model)


def _is_argument_set(argument: Any) -> bool:
    return bool(argument) if isinstance(argument, list | bool) else argument is not None


def _build_options(
    resolved_arguments: ResolvedGenerateArguments, extra_options: dict[str, Any]
) -> Options:
    """Translate the call's logits warpers to `Options`, preserving their order."""
    config = resolved_arguments.config
    samplers = [
        _OPTION_NAMES_BY_WARPER[type(processor)]
        for processor in resolved_arguments.processors
        if type(processor) in _OPTION_NAMES_BY_WARPER
    ]
    defaults = {"temperature": float(bool(config.do_sample)), "top_k": 0, "top_p": 1, "min_p": 0}
    sampling_options: dict[str, Any] = defaults | {name: getattr(config, name) for name in samplers}
    return Options.model_construct(**sampling_options, **extra_options, samplers=tuple(samplers))


def _create_penalty_processor(penalty: float) -> LogitsProcessorFunction:
    processor: Any = _PENALTY_CLASS(penalty)

    def apply_penalty(sequence: Sequence[int], logits: LogitsArray) -> LogitsArray:
        rows = processor(torch.tensor([sequence]), torch.from_numpy(logits)[None])
        penalized_logits: LogitsArray = rows[0].numpy()
        return penalized_logits

    return apply_penalty


class _ScheduledSequence:
    """A token-by-token reader for one output of the scheduler."""

    def __init__(self, output: LocalOutput, driver: SchedulerDriver) -> None:
        self.task = output.task
        self.output = output
        self._driver = driver
        self._read_token_count = 0

    def read_next_token(self) -> int:
        """Wait for the next token and return it. Raise if the task failed or was truncated."""
        task = self.task
        self._driver.wait_until(
            lambda: task.is_done or task.snapshot.token_count > self._read_token_count
        )
        self._read_token_count += 1
        if self._read_token_count <= task.snapshot.token_count:
            return task.cursor.tokens[self._read_token_count - 1]
        if not task.cursor.ended:
            message = f"the output is unfinished: {TRUNCATION_MESSAGES.get(task.finish_reason)}"
            raise task.error or GenerationFailed(message, task.cursor.text)
        return task.sequence[-1]

    def stop_reading(self) -> None:
        """Cancel the task, unless its text is complete and may still be under verification."""
        if not self.task.cursor.ended:
            self._driver.cancel_task(self.task)

    def build_result(self) -> Generation:
        """Wait for the task to finish, and return the result for the tokens that were read."""
        task = self.task
        cursor = task.cursor
        self._driver.wait_until(lambda: task.is_done)
        finish_reason = task.finish_reason
        is_complete = finish_reason in (FinishReason.EOS_TOKEN, FinishReason.MAX_TOKENS)
        if len(cursor.tokens) > self._read_token_count or not is_complete:
            # Discard the tokens and any error that came after a stopping criterion was met.
            del cursor.tokens[self._read_token_count :]
            cursor.trim(sum(len(cursor.vocabulary.pieces[token]) for token in cursor.tokens))
            cursor.ended = False
            finish_reason = FinishReason.STOP_SEQUENCE
        return self.output.get_result(finish_reason)


class ScheduledCall:
    """A `generate` call that runs as one scheduler task per row.

    Each row uses the reply specification and the token budget of `initial_cursor`.
    """

    def __init__(
        self,
        model: Any,
        host: TransformersHost,
        resolved_arguments: ResolvedGenerateArguments,
        initial_cursor: ReplyCursor,
        extra_options: dict[str, Any],
    ) -> None:
        self._model = model
        self._host = host
        self._resolved_arguments = resolved_arguments
        self._initial_cursor = initial_cursor
        self._options = _build_options(
            resolved_arguments, extra_options | {"max_tokens": initial_cursor.max_tokens}
        )
        self._driver = get_model_driver(model, host)
        # Another thread can use the device while this one reads tokens without the device lock.
        self._prompt_sequences = (
            resolved_arguments.sequences.cpu()
            if requires_device_lock(model.device)
            else resolved_arguments.sequences
        )
        masks = resolved_arguments.attention_mask.tolist()
        padded_prompts = zip(resolved_arguments.sequences.tolist(), masks, strict=True)
        self._rows = [self._create_row(tokens[mask.count(0) :]) for tokens, mask in padded_prompts]

    def _create_row(self, prompt: list[int]) -> _ScheduledSequence:
        # The seed comes from torch's global generator, so `set_seed` makes a call reproducible.
        seed = int(torch.randint(2**31, ())) if self._options.temperature else 0
        penalties = [
            processor.penalty
            for processor in self._resolved_arguments.processors
            if type(processor) is _PENALTY_CLASS
        ]
        output = LocalOutput(
            self._host,
            self._driver,
            self._initial_cursor.reply,
            prompt,
            self._options.model_copy(update={"seed": seed}),
            processors=list(map(_create_penalty_processor, penalties)),
            end_tokens=self._initial_cursor.end_tokens,
        )
        output.task.batch_size = len(self._resolved_arguments.attention_mask)
        return _ScheduledSequence(output, self._driver)

    def generate_sequences(self, arguments: dict[str, Any]) -> torch.Tensor:
        """Run the tasks, and return their sequences in the format of `generate`."""
        for row in self._rows:
            if arguments.get("streamer") is not None:
                row.output.enable_streaming()
            self._driver.submit_task(row.task)
        try:
            return self._read_sequences(arguments)
        except BaseException:
            for row in self._rows:
                self._driver.cancel_task(row.task)
            raise

    def _read_sequences(self, arguments: dict[str, Any]) -> torch.Tensor:
        """Read one token per row and step, and pass each step to the streamer and the criteria."""
        config = self._resolved_arguments.config
        stopping_criteria = internals.build_stopping_criteria(
            self._model, config, arguments.get("stopping_criteria"), arguments.get("tokenizer")
        )
        end_tokens = self._initial_cursor.end_tokens
        pad_token_id = internals.get_pad_token_id(config)
        pad_token_id = end_tokens[0] if pad_token_id is None else pad_token_id
        sequences = self._prompt_sequences
        active_rows = set(self._rows)
        while active_rows:
            tokens = [
                row.read_next_token() if row in active_rows else pad_token_id for row in self._rows
            ]
            column = sequences.new_tensor(tokens)
            sequences = torch.cat([sequences, column[:, None]], dim=-1)
            if arguments.get("streamer") is not None:
                arguments["streamer"].put(column.cpu())
            stop_flags = stopping_criteria(sequences, None).tolist()
            for row, token, is_stopped in zip(self._rows, tokens, stop_flags, strict=True):
                if row in active_rows and (is_stopped or token in end_tokens):
                    active_rows.remove(row)
                    row.stop_reading()
        with lock_device(self._model.device):
            return sequences.to(self._resolved_arguments.input_ids.device)

    def collect_results(self) -> list[tuple[ReplyCursor, Generation]]:
        return [(row.task.cursor, row.build_result()) for row in self._rows]
