"""The only module that accesses the private API of llama-cpp-python."""

import ctypes
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import Llama, _ctypes_extensions, _internals, _logger, llama_chat_format

from constrain.backends.llama_cpp.original_methods import COMPLETION_METHOD, ORIGINAL_METHODS
from constrain.errors import UnsupportedModel
from constrain.utils.annotations import get_signature

NativeContext = _internals.LlamaContext
NativeModel = _internals.LlamaModel
set_verbose = _logger.set_verbose
convert_completion_to_chat: Any = llama_chat_format._convert_completion_to_chat

_REQUIRED_ATTRIBUTES = (
    COMPLETION_METHOD,
    "_batch",
    "_chat_handlers",
    "_ctx",
    "_logits_all",
    "_lora_adapter",
    "_model",
    "_requires_eval",
    "_seed",
    "_stack",
)
_get_cached_signature = functools.lru_cache(2)(get_signature)


def is_supported(llm: Llama) -> bool:
    return all(hasattr(llm, name) for name in _REQUIRED_ATTRIBUTES) and not has_broken_lora(llm)


@functools.cache
def _load_ggml_libraries() -> list[ctypes.CDLL]:
    """Load the ggml libraries from the directory of the active llama library.

    Both are required because on Windows a library exposes only the symbols that it defines.
    """
    directory = llama_cpp.llama_cpp._base_path
    return [
        _ctypes_extensions.load_shared_library(name, directory) for name in ("ggml", "ggml-base")
    ]


def bind_ggml_function(name: str, result_type: Any, *argument_types: Any) -> Any:
    """Return a ctypes binding for the ggml function `name`."""
    library = next(library for library in _load_ggml_libraries() if hasattr(library, name))
    return ctypes.CFUNCTYPE(result_type, *argument_types)((name, library))


def get_library_path() -> str:
    """Return the path of the ggml library, which links its OpenMP runtime."""
    return str(_load_ggml_libraries()[0]._name)


def validate_model(llm: Llama) -> None:
    """Raise `UnsupportedModel` if a required attribute is missing or the LoRA failed to load."""
    missing_names = [name for name in _REQUIRED_ATTRIBUTES if not hasattr(llm, name)]
    if missing_names:
        raise UnsupportedModel(
            f"this Llama has no {', '.join(missing_names)}, which constrain requires; "
            f"llama-cpp-python {llama_cpp.__version__} may be too old or too new"
        )
    if has_broken_lora(llm):
        raise UnsupportedModel(
            f"this Llama could not load its LoRA adapter {llm.lora_path}; check lora_path"
        )


def get_completion_function() -> Any:
    return ORIGINAL_METHODS[COMPLETION_METHOD]


def bind_arguments(method: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return the arguments of a call to a `Llama` `method` by name, including defaults."""
    bound_arguments = _get_cached_signature(method).bind(None, *args, **kwargs)
    bound_arguments.apply_defaults()
    return {name: value for name, value in bound_arguments.arguments.items() if name != "self"}


def find_chat_formatter(llm: Llama) -> object:
    """Return the prompt formatter of `llm`, or None if its chat handler does more than format."""
    format_name = llm.chat_format or ""
    handler = llm.chat_handler or llm._chat_handlers.get(format_name)
    if handler is None:
        detected_name = llama_chat_format.guess_chat_format_from_gguf_metadata(llm.metadata)
        if format_name == detected_name:
            # llama-cpp-python replaced the model's template with a built-in copy. Use the original.
            handler = llm._chat_handlers.get("chat_template.default")
        handler = handler or llama_chat_format.get_chat_completion_handler(format_name)
    if not getattr(handler, "__qualname__", "").startswith("chat_formatter_to_chat_completion_"):
        return None
    return inspect.getclosurevars(handler).nonlocals["chat_formatter"]


def get_native_model(llm: Llama) -> NativeModel:
    return llm._model


def get_native_context(llm: Llama) -> NativeContext:
    return llm._ctx


def is_closed(llm: Llama) -> bool:
    # `close` frees these in this order, so a `close` in progress in another thread is detected too.
    return llm._batch.batch is None or llm._ctx.ctx is None or llm._model.model is None


def intercept_close(llm: Llama, on_close: Callable[[], None]) -> Callable[[], None]:
    """Make `llm.close()` call only `on_close`. Return the function that frees the model."""
    cleanup_stack = llm._stack.pop_all()
    llm._stack.callback(on_close)
    return cleanup_stack.close


def add_model_cleanup_callback(llm: Llama, callback: Callable[[], None]) -> None:
    """Register `callback` to run before the weights of `llm` are freed."""
    llm._model._exit_stack.callback(callback)


def get_base_lora_adapter(llm: Llama) -> Any:
    """Return the adapter that was loaded from `lora_path`, if any."""
    return llm._lora_adapter


def has_broken_lora(llm: Llama) -> bool:
    """Return True if `lora_path` produced a null adapter, which crashes the first forward pass."""
    return bool(llm.lora_path) and not llm._lora_adapter


def is_logits_all_enabled(llm: Llama) -> bool:
    return llm._logits_all


def get_seed(llm: Llama) -> int:
    return llm._seed


def has_fresh_logits(llm: Llama) -> bool:
    """Return True if the context's latest logits belong to the last token of `llm`."""
    return not llm._requires_eval


def mark_logits_stale(llm: Llama) -> None:
    llm._requires_eval = True


def suspend_generation(llm: Llama) -> Callable[[], None]:
    """Save the state of a paused `Llama.generate`. Return the function that restores it."""
    state = ORIGINAL_METHODS["save_state"](llm)
    sampler = llm._sampler

    def restore_state() -> None:
        ORIGINAL_METHODS["load_state"](llm, state)
        llm._sampler = sampler

    return restore_state


class LlamaProxy:
    """Replaces `self` in one `_create_completion` call, which still builds the responses."""

    def __init__(self, llm: Llama, has_native_context: bool) -> None:
        self.llm = llm
        self.has_native_context = has_native_context
        self.emitted_tokens: list[int] = []
        """The prompt, followed by the tokens that have been yielded to llama-cpp-python."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.llm, name)

    def iterate_backend_responses(self, arguments: dict[str, Any]) -> Iterator[Any]:
        responses: Iterator[Any] = get_completion_function()(self, **arguments)
        return responses

    def is_stopped_by(self, stopping_criteria: Any) -> bool:
        return bool(stopping_criteria and stopping_criteria(self._input_ids, self._scores[-1]))

    @property
    def _input_ids(self) -> Any:
        """This call's tokens. The native context can omit forced tokens or serve another call."""
        return (
            np.array(self.emitted_tokens, np.intc) if self.emitted_tokens else self.llm._input_ids
        )

    @property
    def _scores(self) -> Any:
        """The logits, or one row of zeros, because llama-cpp-python always reads the last row."""
        if self.has_native_context and self.llm.n_tokens:
            return self.llm._scores
        return np.zeros((1, self.llm.scores.shape[1]), np.single)
