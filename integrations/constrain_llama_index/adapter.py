"""The adapter that supports `constrain.activate` on a LlamaIndex LLM.

The wrapped model enforces the constraint. The wrapper is hooked only for deferred calls and for
state that its calls share. It is a Pydantic model, which rejects methods set on an instance, so its
class is replaced with a subclass for the duration of the activation.
"""

import copy
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import constrain
from constrain_llama_index import async_methods, internals, program_patches

LLAMA_CPP_CLASS_PATH = ("llama_index.llms.llama_cpp.base", "LlamaCPP")
HUGGING_FACE_CLASS_PATH = ("llama_index.llms.huggingface.base", "HuggingFaceLLM")
CONSTRAINED_LLM_CLASS_PATH = ("constrain_llama_index.llm", "ConstrainedLLM")
OPENAI_CLASS_PATH = ("llama_index.llms.openai.base", "OpenAI")
_LOCAL_WRAPPER_CLASS_PATHS = (
    LLAMA_CPP_CLASS_PATH,
    HUGGING_FACE_CLASS_PATH,
    CONSTRAINED_LLM_CLASS_PATH,
)
DEFERRED_METHOD_NAMES = (
    *("acomplete", "achat", "astream_complete", "astream_chat", "apredict", "astream"),
    *("astructured_predict", "stream_structured_predict", "astream_structured_predict"),
)


def is_instance_by_path(llm: Any, class_path: tuple[str, str]) -> bool:
    """Return True if `llm` is an instance of the class at `class_path`, a (module, name) pair.

    The module is not imported, because no instance can exist unless it is already loaded.
    """
    return isinstance(llm, getattr(sys.modules.get(class_path[0]), class_path[1], ()))


def validate_llm_supported(llm: Any) -> None:
    if not (LlamaIndexAdapter().supports(llm) or is_instance_by_path(llm, OPENAI_CLASS_PATH)):
        raise constrain.UnsupportedModel(
            f"cannot constrain a {type(llm).__name__}. Supported: {LlamaIndexAdapter.name}"
        )


class LlamaIndexAdapter(constrain.Adapter):
    name = "LlamaIndex's LlamaCPP and HuggingFaceLLM"

    def supports(self, llm: Any) -> bool:
        return any(
            is_instance_by_path(llm, class_path) for class_path in _LOCAL_WRAPPER_CLASS_PATHS
        )

    def unwrap(self, llm: Any) -> tuple[Any, Any]:
        return internals.get_model(llm), internals.get_tokenizer(llm)

    def install(self, llm: Any, dispatcher: constrain.Dispatcher) -> Callable[[], None]:
        program_patches.patch_program_streams()
        original_class = type(llm)
        object.__setattr__(llm, "__class__", get_hooked_class(llm))
        return lambda: object.__setattr__(llm, "__class__", original_class)


def get_current_activation(llm: Any) -> constrain.Activation | None:
    return constrain.Dispatcher(llm, LlamaIndexAdapter().install).current()


def create_subclass(*bases: type, **methods: Any) -> type:
    """Return a subclass of `bases` that has `methods`.

    The subclass takes its name, module and docstring from the first LLM class in `bases`.
    """
    llm_class = next(base for base in bases if hasattr(base, "model_fields"))
    subclass = type(
        llm_class.__name__,
        bases,
        {"__module__": llm_class.__module__, "__doc__": llm_class.__doc__},
    )
    # LlamaIndex would add a second instrumentation span to methods present at class creation.
    for name, method in methods.items():
        setattr(subclass, name, method)
    return subclass


def get_hooked_class(llm: Any) -> type:
    """Return the class that `llm` has during an activation. Its current class may be that one."""
    if hasattr(type(llm), "constrain_original_class"):
        return type(llm)
    original_class: type = type(llm)
    if is_instance_by_path(llm, OPENAI_CLASS_PATH):
        return _create_remote_hooked_class(original_class)
    module_name, class_name = next(
        path for path in _LOCAL_WRAPPER_CLASS_PATHS if is_instance_by_path(llm, path)
    )
    return _create_local_hooked_class(original_class, getattr(sys.modules[module_name], class_name))


@functools.cache
def _create_remote_hooked_class(original_class: type) -> type:
    """Return the hooked subclass of an OpenAI wrapper.

    Its synchronous streams are deferred too: they send the request on the first iteration.
    """
    return create_context_propagating_class(
        original_class,
        original_class,
        (*DEFERRED_METHOD_NAMES, "stream_complete", "stream_chat", "stream"),
    )


@functools.cache
def _create_local_hooked_class(original_class: type, wrapper_class: type) -> type:
    """Return the hooked subclass of `original_class`, which is or derives from `wrapper_class`."""
    patched_methods = dict(async_methods.ASYNC_METHODS)
    if wrapper_class.__name__ == LLAMA_CPP_CLASS_PATH[1]:
        for name in ("complete", "stream_complete"):
            patched_methods[name] = _wrap_with_copied_options(getattr(wrapper_class, name))
    elif wrapper_class.__name__ == HUGGING_FACE_CLASS_PATH[1]:
        patched_methods["stream_complete"] = _wrap_with_thread_monitor(
            wrapper_class.stream_complete  # type: ignore[attr-defined]
        )
    # A user's subclass precedes the patched methods in the MRO, so its overrides receive the
    # original instance and not the copy that those methods create.
    base_class = create_subclass(wrapper_class, **patched_methods)
    if original_class is not wrapper_class:
        base_class = create_subclass(original_class, base_class)
    return create_context_propagating_class(base_class, original_class, DEFERRED_METHOD_NAMES)


def create_context_propagating_class(
    base_class: type, original_class: type, method_names: Iterable[str]
) -> type:
    """Return a subclass of `base_class` that replaces `original_class` during an activation.

    A coroutine or generator returned by a method in `method_names` runs in the activations that
    were open when the method was called.
    """
    wrapped_methods = {
        name: _wrap_with_context_propagation(getattr(base_class, name)) for name in method_names
    }
    return create_subclass(
        base_class,
        constrain_original_class=original_class,
        __reduce_ex__=_reduce_without_hooks,
        **wrapped_methods,
    )


def copy_without_hooks(llm: Any) -> Any:
    """Return a shallow copy of the hooked `llm` that has its original class."""
    llm_copy = llm.model_copy()
    object.__setattr__(llm_copy, "__class__", type(llm).constrain_original_class)
    return llm_copy


def _reduce_without_hooks(llm: Any, protocol: int) -> Any:
    """Implement `__reduce_ex__` for a hooked LLM, so that it is pickled without its hooks."""
    return copy.copy, (copy_without_hooks(llm),)


def _wrap_with_context_propagation(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call_with_context(self: Any, *args: Any, **kwargs: Any) -> Any:
        return constrain.Dispatcher.carry(method(self, *args, **kwargs))

    return call_with_context


def _wrap_with_copied_options(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method` to use a copy of `generate_kwargs`.

    `LlamaCPP` writes each call's `stream` flag into that dictionary, which all calls share.
    """

    def call_with_copied_options(self: Any, *args: Any, **kwargs: Any) -> Any:
        llm_copy = self.model_copy(update={"generate_kwargs": dict(self.generate_kwargs)})
        return method(llm_copy, *args, **kwargs)

    return call_with_copied_options


def _wrap_with_thread_monitor(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method` to re-raise errors from its generation thread and to stop that thread on close.

    `HuggingFaceLLM` streams from a thread, but does neither.
    """

    def stream_with_monitor(self: Any, *args: Any, **kwargs: Any) -> Any:
        monitored_model = _MonitoredModel(internals.get_model(self))
        llm_copy = internals.copy_with_model(self, monitored_model)
        responses = monitored_model.iterate_responses(method(llm_copy, *args, **kwargs))
        weakref.finalize(responses, monitored_model.abandoned.set)
        return responses

    return stream_with_monitor


class _MonitoredModel:
    """A model proxy that can be stopped, and that stores its error for the stream's consumer."""

    def __init__(self, model: Any) -> None:
        # Bind the method now, while the activation's hooks are guaranteed to be installed.
        self._generate = model.generate
        self.device = model.device
        self.abandoned = threading.Event()
        self._finished = threading.Event()
        self._error: BaseException | None = None

    def generate(self, *, stopping_criteria: Any, **kwargs: Any) -> None:
        criteria = type(stopping_criteria)(
            [*stopping_criteria, lambda *_, **__: self.abandoned.is_set()]
        )
        try:
            self._generate(stopping_criteria=criteria, **kwargs)
        except BaseException as error:
            self._error = error
            kwargs["streamer"].on_finalized_text("", stream_end=True)
        finally:
            self._finished.set()

    def iterate_responses(self, responses: Iterator[Any]) -> Generator[Any]:
        """Yield `responses`, then raise the generation thread's error if there was one."""
        try:
            yield from responses
            self._finished.wait()
        finally:
            self.abandoned.set()
        if self._error is not None:
            raise self._error
