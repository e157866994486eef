"""The MLX adapter. An activation applies to `mlx_lm.generate` and `mlx_lm.stream_generate`."""

import contextlib
import functools
import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from constrain.activation import context, hooks, propagation
from constrain.activation.activation import Activation
from constrain.activation.dispatcher import Dispatcher
from constrain.backends.adapter import Adapter
from constrain.backends.drivers import get_model_driver
from constrain.backends.mlx import internals
from constrain.backends.mlx.host import MlxHost
from constrain.chat.prompts import PromptEncoder
from constrain.constraints.reply import ReplySpec
from constrain.decoding.constrained_sampler import LogitsProcessorFunction
from constrain.decoding.logprobs import log_softmax
from constrain.decoding.options import Options, parse_options
from constrain.decoding.protocols import Host, Sampler
from constrain.decoding.token_healing import is_missing_trailing_space
from constrain.engine.request import LocalOutput
from constrain.errors import InvalidOption
from constrain.matchers.vocabulary import LogitsArray, Vocabulary
from constrain.utils.annotations import get_signature

# The function `mlx_lm.generate` shadows the module of the same name.
_generate_module: Any = importlib.import_module("mlx_lm.generate")
_STREAM_GENERATE_SIGNATURE = get_signature(_generate_module.stream_generate)
_COMPATIBLE_OPTIONS = ("sampler", "logits_processors", "prefill_step_size", "num_draft_tokens")


class MlxModelAdapter(Adapter):
    name = "an mlx-lm model"

    def supports(self, llm: Any) -> bool:
        is_pair = isinstance(llm, tuple) and len(llm) == 2
        return isinstance(llm[0] if is_pair else llm, Module)

    def unwrap(self, llm: Any) -> tuple[Any, Any] | None:
        return (llm[0], llm[1]) if isinstance(llm, tuple) else None

    def vocabulary(self, llm: Any, tokenizer: Any) -> Vocabulary:
        return MlxHost(llm, tokenizer).vocabulary

    def host(self, llm: Any, tokenizer: Any) -> Host:
        return MlxHost(llm, tokenizer)

    def install(self, llm: Any, dispatcher: Dispatcher) -> Callable[[], None]:
        return hooks.HookLease(_generate_module, _install_function_hooks).release


def _install_function_hooks() -> Callable[[], None]:
    """Hook mlx-lm's generation functions. Return the uninstall function."""
    exit_stack = contextlib.ExitStack()
    exit_stack.callback(
        internals.wrap_in_place(_generate_module.stream_generate, _intercept_stream_generate)
    )
    for function in (_generate_module.generate_step, _generate_module.BatchGenerator.insert):
        guard = functools.partial(_reject_constrained_call, function.__qualname__)
        exit_stack.callback(internals.wrap_in_place(function, guard))
    return exit_stack.close


def _reject_constrained_call(
    function_name: str, original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Raise `InvalidOption` if an argument is a constrained model. Otherwise call `original`."""
    for argument in (*args, *kwargs.values()):
        model = (
            argument.model if isinstance(argument, _generate_module.BatchGenerator) else argument
        )
        if isinstance(model, Module) and context.find_constraining_activation(model):
            raise InvalidOption(
                f"{function_name} cannot be constrained by activate; "
                "use stream_generate or constrain.generate_many"
            )
    return original(*args, **kwargs)


def _intercept_stream_generate(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a `stream_generate` call on the scheduler if an activation constrains its model."""
    bound_arguments = _STREAM_GENERATE_SIGNATURE.bind(*args, **kwargs)
    bound_arguments.apply_defaults()
    arguments = bound_arguments.arguments
    activation = context.find_constraining_activation(arguments["model"])
    if activation is None:
        # The stream must remain unconstrained even if it is consumed inside a later activation.
        return propagation.propagate_activations(
            original(*args, **kwargs), context.get_open_activations()
        )
    options = arguments["kwargs"]
    for name, value in (options | {"draft_model": arguments["draft_model"]}).items():
        if value is not None and name not in _COMPATIBLE_OPTIONS:
            raise InvalidOption(
                f"{name}= is not supported while a constraint is active on an MLX model; omit it"
            )
    host = _UserSamplerHost(arguments["model"], arguments["tokenizer"], options.get("sampler"))
    return _iterate_responses(activation, _create_output(activation, host, arguments))


class _UserSampler:
    """Adapts an mlx-lm sampler function to the `Sampler` protocol."""

    def __init__(self, sample_token: Any) -> None:
        self._sample_token = sample_token

    def pick(self, scores: LogitsArray) -> int:
        return int(self._sample_token(mx.array(log_softmax(scores))[None]).item())

    def accept(self, token: int) -> None:
        """Do nothing, because mlx-lm samplers are stateless."""


class _UserSamplerHost(MlxHost):
    """The host for one call. It uses the caller's sampler, if the call has one."""

    def __init__(self, model: Any, tokenizer: Any, user_sampler: Any) -> None:
        super().__init__(model, tokenizer)
        self.user_sampler = user_sampler

    def sampler(self, options: Options, seed: int) -> Sampler:
        return (
            _UserSampler(self.user_sampler) if self.user_sampler else super().sampler(options, seed)
        )


def _adapt_logits_processor(mlx_processor: Any) -> LogitsProcessorFunction:
    def process_logits(sequence: Sequence[int], logits: LogitsArray) -> LogitsArray:
        return np.array(
            mlx_processor(mx.array(list(sequence)), mx.array(logits)[None])[0], np.float32
        )

    return process_logits


def _create_output(
    activation: Activation, host: _UserSamplerHost, arguments: dict[str, Any]
) -> LocalOutput:
    """Create the output for a `stream_generate` call with these `arguments`."""
    assert activation.constraint is not None
    prompt = arguments["prompt"]
    prompt_tokens = (
        host.tokenize(prompt, first=True) if isinstance(prompt, str) else list(map(int, prompt))
    )
    encoded_prompt = PromptEncoder(host, activation.constraint).wrap_tokens(prompt_tokens)
    # These options disable truncation, so the caller's sampler receives all logits.
    sampling_options = {"temperature": float(bool(host.user_sampler)), "top_k": 0, "min_p": 0}
    max_tokens = arguments["max_tokens"] if arguments["max_tokens"] > 0 else None
    return LocalOutput(
        host,
        get_model_driver(arguments["model"], host),
        ReplySpec.from_constraint(activation.constraint, encoded_prompt.reply_format),
        encoded_prompt,
        parse_options({"max_tokens": max_tokens, **sampling_options, **activation.output_options}),
        processors=list(
            map(_adapt_logits_processor, arguments["kwargs"].get("logits_processors") or ())
        ),
        allow_leading_space=is_missing_trailing_space(host.vocabulary, prompt_tokens),
    )


def _iterate_responses(activation: Activation, output: LocalOutput) -> Iterator[Any]:
    """Yield mlx-lm responses, without logprobs. One with forced text can span several tokens."""
    start_time = time.perf_counter()
    first_token_seconds = 0.0
    with contextlib.closing(output.iterate_chunks()) as chunks:
        for chunk in chunks:
            elapsed_seconds = time.perf_counter() - start_time
            first_token_seconds = first_token_seconds or elapsed_seconds
            token_count = output.task.snapshot.token_count
            finish_reason = None
            if chunk.generation is not None:
                activation.results.append(chunk.generation)
                finish_reason = "length" if chunk.generation.closed else "stop"
            yield _generate_module.GenerationResponse(
                text=chunk.text,
                token=(output.cursor.tokens[:token_count] or output.cursor.end_tokens)[-1],
                logprobs=None,
                from_draft=False,
                prompt_tokens=output.task.prompt_token_count,
                prompt_tps=output.task.prompt_token_count / first_token_seconds,
                generation_tokens=token_count,
                generation_tps=token_count / elapsed_seconds,
                peak_memory=mx.get_peak_memory() / 1e9,
                finish_reason=finish_reason,
            )
