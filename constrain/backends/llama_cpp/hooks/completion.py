"""A constrained completion on a `Llama`.

llama-cpp-python still builds the prompt and the responses, but the tokens come from the scheduler.
Its native loop is unsuitable: it runs logits processors in a C callback that suppresses exceptions,
and it discards them if `logit_bias` is set.
"""

import codecs
import functools
import random
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llama_cpp import Llama

from constrain.activation.activation import Activation
from constrain.activation.threads import get_cancel_event
from constrain.backends.drivers import get_model_driver, settings_registry
from constrain.backends.llama_cpp import internals
from constrain.backends.llama_cpp.host import LlamaHost
from constrain.backends.llama_cpp.sessions.native_session import (
    EvaluatedPromptSession,
    NativeContextSession,
    is_already_evaluated,
)
from constrain.backends.llama_cpp.sessions.resources import get_llama_resources
from constrain.chat.prompts import EncodedPrompt
from constrain.constraints.reply import ReplySpec
from constrain.decoding.constrained_sampler import LogitsProcessorFunction
from constrain.decoding.options import Options
from constrain.decoding.protocols import LoraScales, Session
from constrain.decoding.token_healing import is_missing_trailing_space
from constrain.engine.driver import SchedulerDriver
from constrain.engine.generation_task import GenerationTask
from constrain.engine.request import LocalOutput
from constrain.errors import GenerationFailed, InvalidOption, UnsupportedModel
from constrain.matchers.vocabulary import LogitsArray
from constrain.results import FinishReason, Generation

CONSTRAINT_CONFLICT_MESSAGE = (
    "grammar=, response_format= and a forced tool_choice= conflict with the active constraint; "
    "omit them, or suspend the constraint with activate(llm, None)"
)
_SAMPLING_OPTION_NAMES = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "mirostat_mode",
    "mirostat_tau",
    "mirostat_eta",
    "repeat_penalty",
    "frequency_penalty",
    "presence_penalty",
)
"""Options that have the same name in llama-cpp-python and in `Options`."""


def requires_native_context(llm: Llama, arguments: dict[str, Any]) -> bool:
    """Return True if a call runs user code at each step, or depends on the state of `llm`."""
    requires_logits = arguments["logprobs"] is not None or arguments["stopping_criteria"]
    return bool(
        arguments["logits_processor"]
        or llm.cache is not None
        or (requires_logits and internals.is_logits_all_enabled(llm))
        or is_already_evaluated(llm, arguments["prompt"])
    )


def _open_native_session(llm: Llama, prompt: object, slots: int, lora: LoraScales) -> Session:
    session_class = (
        EvaluatedPromptSession if is_already_evaluated(llm, prompt) else NativeContextSession
    )
    return session_class(llm, get_llama_resources(llm).lifetime)


def _adapt_logits_processor(processor: Any) -> LogitsProcessorFunction:
    def process_logits(sequence: Sequence[int], logits: LogitsArray) -> LogitsArray:
        return np.asarray(processor(np.array(sequence, np.intc), logits), np.float32)

    return process_logits


class LlamaCompletionRequest(NamedTuple):
    host: LlamaHost
    activation: Activation
    arguments: dict[str, Any]
    has_native_context: bool
    """True if the call must run under a `ContextLease`, False if it joins the running batch."""
    is_chat: bool
    """True if a chat handler rendered the prompt."""


class ConstrainedCompletion(internals.LlamaProxy):
    """A `Llama` proxy whose `generate` yields constrained tokens from a scheduler task."""

    def __init__(self, llm: Llama, request: LlamaCompletionRequest, reply: ReplySpec) -> None:
        host, activation, arguments, has_native_context, self._is_chat = request
        super().__init__(llm, has_native_context)
        if arguments["grammar"] is not None:
            raise InvalidOption(CONSTRAINT_CONFLICT_MESSAGE)
        if llm.draft_model is not None:
            raise UnsupportedModel(
                "a Llama with a draft_model cannot be constrained; load it without draft_model, "
                "and pass draft= to constrain.generate"
            )
        self._host = host
        self._reply = reply
        self._engine_stop_strings: tuple[str, ...] = ()
        self._resources = get_llama_resources(llm)
        self._activation = activation
        self._arguments = arguments
        self._cancel_event = get_cancel_event()
        self._call_seed = 0
        self._output: LocalOutput
        """Set after llama-cpp-python has tokenized the prompt."""
        self._detokenize_cache: tuple[list[int], bytes] = ([], b"")
        if has_native_context:
            open_session = functools.partial(_open_native_session, llm, arguments["prompt"])
            self._driver = SchedulerDriver(open_session, settings_registry.create_settings())
        else:
            self._driver = get_model_driver(llm, self._host)

    # llama-cpp-python calls `set_seed`, `detokenize` and `generate` on this proxy.

    def set_seed(self, seed: int) -> None:
        """Set this call's seed. For an unseeded call, `Llama` derives it from its previous seed."""
        user_seed = self._arguments["seed"]
        context_lock = self._resources.context_lock
        with context_lock.queue_lock:
            if context_lock.lease_queue and not self.has_native_context:
                # Do not modify the shared seed, because the lease holder may be about to read it.
                seed = random.SystemRandom().randrange(2**32) if user_seed is None else user_seed
            else:
                if user_seed is None:
                    # Derive it again under the lock, so that no other thread gets the same seed.
                    seed = random.Random(internals.get_seed(self.llm)).randint(0, 2**32)
                self.llm.set_seed(seed)
        self._call_seed = seed % 2**32

    def detokenize(self, tokens: Sequence[int], **_: Any) -> bytes:
        """Return the bytes of `tokens`. `Llama.detokenize` drops pieces longer than 32 bytes.

        llama-cpp-python detokenizes the entire output after each token, so the prefix is cached.
        """
        cached_tokens, text = self._detokenize_cache
        if tokens[: len(cached_tokens)] != cached_tokens:
            cached_tokens, text = [], b""
        text += self._join_pieces(tokens[len(cached_tokens) :])
        if len(tokens) >= len(self._detokenize_cache[0]):
            self._detokenize_cache = (list(tokens), text)
        return text

    def _join_pieces(self, tokens: Sequence[int]) -> bytes:
        vocabulary = self._host.vocabulary
        if self._reply.has_segments:
            bos_token = self._host.start_token
            return b"".join(vocabulary.pieces[token] for token in tokens if token != bos_token)
        return b"".join(map(vocabulary.text_of, tokens))

    def generate(self, prompt: list[int], stopping_criteria: Any, **_: Any) -> Iterator[int]:
        """Submit a task for `prompt`, and yield its tokens until `stopping_criteria` is met."""
        original_prompt = self._arguments["prompt"]
        # An `EncodedPrompt` is preserved because it can contain images.
        prompt_tokens = (
            original_prompt
            if isinstance(original_prompt, EncodedPrompt) and original_prompt == prompt
            else list(prompt)
        )
        self._output = self._create_output(prompt_tokens or [self._host.start_token])
        if self._arguments["stream"] or stopping_criteria:
            self._output.enable_streaming()
        task = self._output.task
        self.emitted_tokens = list(task.sequence)
        driver = self._driver
        driver.submit_task(task)
        try:
            for token in self._iterate_task_tokens(driver, task):
                if self.is_stopped_by(stopping_criteria):
                    return
                self.emitted_tokens.append(token)
                yield token
        finally:
            driver.cancel_task(task)

    def _iterate_task_tokens(self, driver: SchedulerDriver, task: GenerationTask) -> Iterator[int]:
        """Yield the tokens of `task` and then an end token. Raise if it fails or is cancelled."""
        emitted_count = 0

        def has_pending_update() -> bool:
            return task.is_done or task.snapshot.token_count > emitted_count

        while True:
            driver.wait_until(has_pending_update)
            was_done = task.is_done
            new_tokens = task.cursor.tokens[emitted_count : task.snapshot.token_count]
            emitted_count += len(new_tokens)
            yield from new_tokens
            if was_done:
                break
        if task.error is not None:
            raise task.error
        if task.finish_reason is FinishReason.CANCELLED:
            raise GenerationFailed("the call was cancelled", task.cursor.text)
        # After `max_tokens`, llama-cpp-python requests this token only if its own count is wrong.
        yield task.cursor.end_tokens[0]

    @property
    def _stop_strings(self) -> tuple[str, ...]:
        stop = self._arguments["stop"]
        return (stop,) if isinstance(stop, str) else tuple(stop or ())

    def _create_output(self, prompt: list[int]) -> LocalOutput:
        """Translate the call's arguments to `Options`, and create the output for `prompt`."""
        arguments = self._arguments
        sampling_options = {name: arguments[name] for name in _SAMPLING_OPTION_NAMES}
        if arguments["temperature"] < 0:
            # In llama-cpp-python, a negative temperature samples the unmodified distribution.
            sampling_options |= {"temperature": 1.0, "samplers": ("penalties",), "mirostat_mode": 0}
        processors = [
            _adapt_logits_processor(processor) for processor in arguments["logits_processor"] or ()
        ]
        logit_bias = {
            int(token): float(bias) for token, bias in (arguments["logit_bias"] or {}).items()
        }
        options = Options.model_construct(
            **sampling_options,
            **self._activation.output_options,
            # In llama-cpp-python, a value below 1 means no limit.
            max_tokens=max(arguments["max_tokens"] or 0, 0) or None,
            seed=self._call_seed,
            repeat_last_n=self.llm.last_n_tokens_size,
            logit_bias=logit_bias,
            cancel=self._cancel_event,
            stop=self._engine_stop_strings,
            # Logits processors and logprobs require the logits of every step.
            jump_forward=not processors and arguments["logprobs"] is None,
        )
        host = self._host
        has_space_prefixed_stop = any(stop.startswith(" ") for stop in self._stop_strings)
        return LocalOutput(
            host,
            self._driver,
            self._reply,
            prompt,
            options,
            processors=processors,
            allow_leading_space=is_missing_trailing_space(host.vocabulary, prompt)
            and not has_space_prefixed_stop,
            # Both evaluate extra tokens, which a call on the native context could observe.
            enable_token_healing=isinstance(arguments["prompt"], str)
            and not self.has_native_context,
            enable_lookahead=not self.has_native_context,
            is_chat=self._is_chat,
            # llama-cpp-python reads logprobs from `Llama.scores` by token position.
            allow_resolution=arguments["logprobs"] is None,
        )

    def iterate_responses(self) -> Generator[Any]:
        """Yield llama-cpp-python's responses, and validate the output before the last one."""
        arguments = self._arguments | {"logits_processor": None, "logit_bias": None}
        echoed_prompt = arguments["prompt"] if arguments["echo"] and not arguments["stream"] else ""
        utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = ""
        for index, response in enumerate(self.iterate_backend_responses(arguments)):
            task = self._output.task
            choice = response["choices"][0]
            if arguments["stream"] and choice["logprobs"]:
                # Each chunk is one token, and llama-cpp-python drops characters that span tokens.
                piece = self.detokenize([task.cursor.tokens[index]])
                decoded_text = utf8_decoder.decode(piece)
                if decoded_text.encode() != piece:
                    choice["text"] = decoded_text
            is_first_text = not text
            text += choice["text"].removeprefix(echoed_prompt)
            if is_first_text and not echoed_prompt and self._has_dummy_space(task):
                choice["text"] = choice["text"].removeprefix(" ")
            if choice["finish_reason"] is not None:
                self._finalize_output(task, text)
            yield self._add_resolution_usage(response)

    def _add_resolution_usage(self, response: dict[str, Any]) -> dict[str, Any]:
        """Add the resolution's tokens to the usage of `response`, which counts emitted tokens."""
        for name in ("completion_tokens", "total_tokens") if "usage" in response else ():
            response["usage"][name] += self._output.task.statistics.resolution_token_count
        return response

    def _has_dummy_space(self, task: GenerationTask) -> bool:
        """Return True if the output starts with a space that is not part of the answer."""
        snapshot = task.snapshot
        generated_bytes = self.detokenize(task.cursor.tokens[: snapshot.token_count])
        return not self._reply.has_segments and snapshot.answer != generated_bytes

    def _finalize_output(self, task: GenerationTask, text: str) -> None:
        """Truncate the output to the returned `text`, then validate and record its result."""
        # If llama-cpp-python stopped early, another thread may still run the task's last step.
        self._driver.wait_until(lambda: task.is_done)
        cursor = task.cursor
        generated_text = cursor.data.decode(errors="ignore")
        if not generated_text.startswith(text):
            raise GenerationFailed("llama-cpp-python changed the constrained text", text)
        finish_reason = task.finish_reason
        if text != generated_text or finish_reason in (FinishReason.CANCELLED, FinishReason.ERROR):
            # Discard the tokens and any error that came after a stop string.
            cursor.trim(len(text.encode()))
            del cursor.tokens[len(self.emitted_tokens) - task.prompt_token_count :]
            finish_reason = FinishReason.STOP_SEQUENCE
        self._record_result(finish_reason)

    def _record_result(self, finish_reason: FinishReason) -> Generation:
        result = self._output.get_result(finish_reason)
        self._activation.results.append(result)
        return result
