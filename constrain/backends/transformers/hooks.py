"""Hooks that apply the current activation to the `generate` method of a transformers model."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from transformers import GenerationMixin, LogitsProcessorList

from constrain.activation.activation import Activation
from constrain.activation.dispatcher import Dispatcher
from constrain.activation.hooks import override_methods
from constrain.activation.threads import get_cancel_event
from constrain.backends.prefix_cursors import PrefixCursorCache, TokenTuple
from constrain.backends.transformers import internals, pipelines
from constrain.backends.transformers.device_lock import lock_device
from constrain.backends.transformers.host import TransformersHost
from constrain.backends.transformers.masking import mask_rows
from constrain.backends.transformers.reasoning import (
    ReasoningFilterStreamer,
    get_tokens_after_reasoning,
    strip_reasoning_tokens,
)
from constrain.backends.transformers.scheduled_call import (
    ResolvedGenerateArguments,
    ScheduledCall,
    can_use_scheduler,
)
from constrain.backends.transformers.vocabulary import get_text_tokenizer
from constrain.constraints.reply import ReplySpec
from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.masking import create_single_token_logits
from constrain.errors import GenerationFailed, InvalidOption, InvalidOutput, UnsupportedModel
from constrain.matchers.vocabulary import LogitsArray
from constrain.results import FinishReason, Generation, Producer
from constrain.utils.annotations import get_signature

_GENERATE_PARAMETER_NAMES = list(get_signature(GenerationMixin.generate).parameters)[1:]
_CONTINUOUS_BATCHING_METHODS = (
    "generate_batch",
    "init_continuous_batching",
    "continuous_batching_context_manager",
)
_UNSUPPORTED_OPTIONS = ("custom_generate", "assistant_tokenizer", "token_healing")

# An assistant model's `generate` runs inside the current call, and uses the same mask.
_current_call: ContextVar[_GenerateCall | None] = ContextVar("constrain_generate", default=None)


class _DelegateToScheduler(BaseException):
    """Exits the original `generate` after it resolves its arguments, before its decoding loop."""


def get_end_tokens(config: Any) -> list[int]:
    eos_token_id = config.eos_token_id
    return [] if eos_token_id is None else torch.as_tensor(eos_token_id).flatten().tolist()


def install_model_hooks(model: Any, dispatcher: Dispatcher) -> Callable[[], None]:
    """Override the generation methods of `model`. Return the uninstall function."""
    internals.validate_model(model)
    original_generate = model.generate
    original_get_processors = getattr(model, internals.LOGITS_PROCESSOR_METHOD)

    def generate_with_constraint(*args: Any, **kwargs: Any) -> Any:
        activation = dispatcher.current()
        outer_call = _current_call.get()
        if activation is None or (outer_call is not None and outer_call.is_drafting(kwargs)):
            return original_generate(*args, **kwargs)
        arguments = dict(zip(_GENERATE_PARAMETER_NAMES[1:], args[1:], strict=False)) | kwargs
        with dispatcher.hold():
            return _GenerateCall(model, activation).run_generate(
                original_generate, args[:1], arguments
            )

    def get_constrained_processors(*args: Any, **kwargs: Any) -> Any:
        call = _current_call.get()
        if call is not None and call.model is model and call.cursors is None:
            call.initialize_cursors(
                kwargs["generation_config"],
                kwargs["input_ids_seq_length"],
                kwargs["encoder_input_ids"],
            )
            user_processors = kwargs.get("logits_processor") or ()
            kwargs["logits_processor"] = LogitsProcessorList([*user_processors, call])
            processors = original_get_processors(*args, **kwargs)
            # An overridden `generate` may post-process the loop's output, so it must run in full.
            if getattr(original_generate, "__func__", None) is GenerationMixin.generate:
                call.try_delegate_to_scheduler(
                    ResolvedGenerateArguments(
                        kwargs["generation_config"],
                        kwargs["encoder_input_ids"],
                        kwargs["model_kwargs"],
                        [processor for processor in processors if processor is not call],
                    )
                )
            return processors
        if call is None and dispatcher.current():
            raise UnsupportedModel(
                "this generate method was looked up before the block was entered, so it would run "
                "unconstrained; call model.generate inside the with-block"
            )
        return original_get_processors(*args, **kwargs)

    def create_method_guard(method_name: str) -> Callable[..., Any]:
        original_method = getattr(model, method_name)

        def call_if_unconstrained(*args: Any, **kwargs: Any) -> Any:
            if dispatcher.current() is not None:
                raise UnsupportedModel(
                    f"{method_name} and the paged cache accept no per-call mask, so they cannot be "
                    "constrained; use constrain.generate_many for a batch"
                )
            return original_method(*args, **kwargs)

        return call_if_unconstrained

    overrides = {
        "generate": generate_with_constraint,
        internals.LOGITS_PROCESSOR_METHOD: get_constrained_processors,
        **{
            name: create_method_guard(name)
            for name in _CONTINUOUS_BATCHING_METHODS
            if hasattr(model, name)
        },
    }
    return override_methods(model, **overrides)


class _GenerateCall:
    """The state of one constrained `generate` call. It is also that call's logits processor."""

    def __init__(self, model: Any, activation: Activation) -> None:
        self.model = model
        self._activation = activation
        self._cancel_event = get_cancel_event()
        self.cursors: PrefixCursorCache | None = None
        self._errors_by_output: dict[TokenTuple, GenerationFailed] = {}
        self._scheduled_call: ScheduledCall | None = None

    def is_drafting(self, kwargs: dict[str, Any]) -> bool:
        """Return True if `kwargs` belong to the nested `generate` call of an assistant model."""
        return bool(getattr(kwargs.get("generation_config"), "is_assistant", False))

    def initialize_cursors(
        self, config: Any, prompt_token_count: int, input_ids: torch.Tensor
    ) -> None:
        """Create the cursor cache from the generation `config` that `generate` has resolved."""
        # Forced BOS and EOS tokens are not part of the output text.
        self._output_start = prompt_token_count + (
            config.forced_bos_token_id is not None and prompt_token_count == 1
        )
        self._token_budget = (
            config.max_length - self._output_start - (config.forced_eos_token_id is not None)
        )
        # A forced end uses the first end token. Prefer the tokenizer's EOS, which ends a chat turn.
        tokenizer_eos = getattr(
            get_text_tokenizer(self._activation.tokenizer), "eos_token_id", None
        )
        self._end_tokens = sorted(get_end_tokens(config), key=lambda token: token != tokenizer_eos)
        self._pad_token_id = internals.get_pad_token_id(config)
        cursor = self._activation.cursor(
            self._token_budget, self._end_tokens, prompt=self._get_representative_prompt(input_ids)
        )
        has_reasoning = cursor.reply.reply_format.reasoning_format is not None
        # Returned scores and caches have one entry per token, so reasoning must remain with them.
        self._should_strip_reasoning &= not config.return_dict_in_generate
        self._should_strip_reasoning &= (
            has_reasoning and cursor.reply.reasoning_options.after is None
        )
        self._forced_end_token = cursor.end_tokens[0]
        self._initial_cursor = cursor
        self.cursors = PrefixCursorCache(cursor.fork)

    def _create_host(self) -> TransformersHost:
        activation = self._activation
        assert activation.vocabulary is not None
        return TransformersHost(self.model, activation.tokenizer, activation.vocabulary)

    def try_delegate_to_scheduler(self, resolved_arguments: ResolvedGenerateArguments) -> None:
        """Raise `_DelegateToScheduler` if the scheduler can run this call."""
        if not can_use_scheduler(self.model, self._arguments, resolved_arguments):
            return
        host = self._create_host()
        if resolved_arguments.config.max_length <= host.context_size:
            extra_options = self._activation.output_options | {"cancel": self._cancel_event}
            self._scheduled_call = ScheduledCall(
                self.model, host, resolved_arguments, self._initial_cursor, extra_options
            )
            raise _DelegateToScheduler

    def _get_representative_prompt(self, input_ids: torch.Tensor) -> list[int]:
        """Return the first prompt. All rows share cursors, so their reply formats must be equal."""
        activation = self._activation
        if self.model.config.is_encoder_decoder or input_ids.dim() != 2:
            return []
        assert activation.constraint is not None
        encoder = activation.create_prompt_encoder(self._create_host())
        prompts = [encoder.wrap_tokens(row) for row in input_ids.tolist()]
        reply_formats = {
            ReplySpec.from_constraint(activation.constraint, prompt.reply_format).reply_format
            for prompt in prompts
        }
        if len(reply_formats) > 1:
            raise InvalidOption(
                "some prompts in input_ids allow reasoning and others do not; "
                "generate them in separate calls, and use padding_side='left'"
            )
        return prompts[0]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        assert self.cursors is not None
        if self._cancel_event is not None and self._cancel_event.is_set():
            raise GenerationFailed("the call was cancelled")
        if input_ids.shape[-1] < self._output_start:
            return scores
        outputs = [tuple(row) for row in input_ids[:, self._output_start :].tolist()]
        cursors = self.cursors.resolve_cursors(outputs)

        def mask_row(row_index: int, logits: LogitsArray) -> LogitsArray:
            cursor = cursors[row_index]
            try:
                return (
                    create_single_token_logits(self._forced_end_token, len(logits))
                    if cursor is None
                    else cursor.restrict(logits)
                )
            except GenerationFailed as error:
                # The row may be a beam or a draft, so defer the error until the row is returned.
                self._errors_by_output[outputs[row_index]] = error
                return create_single_token_logits(self._forced_end_token, len(logits))

        return mask_rows(scores, mask_row)

    def run_generate(
        self, generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call `generate` under the constraint, record its results, and return its output."""
        streamer = kwargs.get("streamer")
        self._arguments = kwargs
        self._should_strip_reasoning = all(
            kwargs.get(name) is None for name in internals.CACHE_KEYWORDS
        )
        context_token = _current_call.set(self)
        try:
            for name in filter(kwargs.get, _UNSUPPORTED_OPTIONS):
                raise InvalidOption(f"{name}= cannot be combined with a constraint")
            if streamer is not None:
                kwargs["streamer"] = ReasoningFilterStreamer(streamer, self._get_visible_tokens)
            output, finished_rows = self._generate_rows(generate, args)
            for cursor, _ in finished_rows:
                self._validate_decoded_text(cursor)
            results = [result for _, result in finished_rows]
            self._activation.results += results
            pipelines.record_results(results)
            if not self._should_strip_reasoning:
                return output
            return strip_reasoning_tokens(
                output,
                self._output_start,
                [cursor for cursor, _ in finished_rows],
                self._pad_token_id,
            )
        finally:
            _current_call.reset(context_token)
            # End the streamer even after an error, or its consumer would block forever.
            if streamer is not None:
                streamer.end()

    def _generate_rows(
        self, generate: Callable[..., Any], args: tuple[Any, ...]
    ) -> tuple[Any, list[tuple[ReplyCursor, Generation]]]:
        """Return the output of `generate`, and the final cursor and result of each row."""
        with contextlib.suppress(_DelegateToScheduler), lock_device(self.model.device):
            output = generate(*args, **self._arguments)
        if self._scheduled_call is not None:
            return (
                self._scheduled_call.generate_sequences(self._arguments),
                self._scheduled_call.collect_results(),
            )
        if self.cursors is None:
            raise UnsupportedModel(
                "this generation mode does not use logits processors, so it cannot be constrained"
            )
        sequences = getattr(output, "sequences", output)[:, self._output_start :].tolist()
        return output, [self._finalize_row(tuple(sequence)) for sequence in sequences]

    def _get_visible_tokens(self, output: TokenTuple) -> list[int] | None:
        """Return the tokens of `output` after its reasoning, or None if none are stripped."""
        if self.cursors is None or not self._should_strip_reasoning:
            return None
        if self._scheduled_call is not None:
            # The scheduler bypasses `__call__`, which otherwise keeps the cursors up to date.
            self.cursors.resolve_cursors([output[:-1]])
        return get_tokens_after_reasoning(self.cursors.build_final_cursor(output, len(output)))

    def _finalize_row(self, output: TokenTuple) -> tuple[ReplyCursor, Generation]:
        """Return the final cursor and result for `output`, or raise its deferred error."""
        assert self.cursors is not None
        for prefix, error in self._errors_by_output.items():
            if output[: len(prefix) + 1] == (*prefix, self._forced_end_token):
                raise error
        # A stopping criterion ends a row without an end token, and transformers then pads it.
        unpadded_length = len(output)
        while unpadded_length and output[unpadded_length - 1] == self._pad_token_id:
            unpadded_length -= 1
        cursor = self.cursors.build_final_cursor(output, unpadded_length)
        finish_reason = (
            FinishReason.MAX_TOKENS if cursor.out_of_tokens else FinishReason.STOP_SEQUENCE
        )
        result = cursor.result(
            finish_reason,
            input_token_count=self._output_start,
            producer=Producer(self.model.name_or_path),
        )
        return cursor, result

    def _validate_decoded_text(self, cursor: ReplyCursor) -> None:
        """Raise `InvalidOutput` if the clean-up in `tokenizer.decode` invalidates the output."""
        tokenizer = get_text_tokenizer(self._activation.tokenizer)
        decoded_text = tokenizer.decode(cursor.tokens, skip_special_tokens=True)
        if decoded_text != cursor.text and not cursor.reply.has_segments:
            try:
                cursor.reply.constraint.parse(decoded_text)
            except InvalidOutput as error:
                raise InvalidOutput(
                    f"tokenizer.decode changed the output ({error}); "
                    "load the tokenizer with clean_up_tokenization_spaces=False",
                    decoded_text,
                ) from error
