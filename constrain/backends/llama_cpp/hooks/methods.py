"""Method hooks that route each `Llama` call to the shared batch or to the native context."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from contextvars import ContextVar
from typing import Any

from llama_cpp import Llama
from llama_cpp.llama_chat_format import Jinja2ChatFormatter, MTMDChatHandler

from constrain.activation.context import find_constraining_activation
from constrain.activation.dispatcher import Dispatcher
from constrain.backends.llama_cpp import internals
from constrain.backends.llama_cpp.hooks import chat
from constrain.backends.llama_cpp.hooks.completion import (
    LlamaCompletionRequest,
    requires_native_context,
)
from constrain.backends.llama_cpp.hooks.split_completion import create_constrained_completion
from constrain.backends.llama_cpp.host import LlamaHost
from constrain.backends.llama_cpp.sessions.context_lock import (
    ContextLease,
    hold_context_lease,
    stream_with_context_lease,
)
from constrain.backends.llama_cpp.sessions.resources import get_llama_resources
from constrain.errors import GenerationFailed, UnsupportedModel

type Method = Callable[..., Any]


_is_chat_call = ContextVar("constrain_is_chat_call", default=False)


def _call_chat_handler(handler: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Call `handler`, and mark the completions that it starts as chat completions."""
    context_token = _is_chat_call.set(True)
    try:
        return handler(*args, **kwargs)
    finally:
        _is_chat_call.reset(context_token)


def create_method_hooks(llm: Llama) -> _LlamaMethodHooks | None:
    """Return the hooks for `llm`, or None if it is unsupported and its calls run unmodified."""
    return _LlamaMethodHooks(llm) if internals.is_supported(llm) else None


class _LlamaMethodHooks:
    """The hooks for one `Llama`. Each receives the original method, then the call's arguments."""

    def __init__(self, llm: Llama) -> None:
        self._llm = llm
        self._resources = get_llama_resources(llm)
        self._context_lock = self._resources.context_lock
        self._lifetime = self._resources.lifetime

    def call_without_default_max_tokens(
        self, original: Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Disable the default `max_tokens=16`, which would truncate most constrained outputs."""
        # `max_tokens` is the third positional parameter, after `prompt` and `suffix`.
        has_positional_max_tokens = len(args) > 2
        if not has_positional_max_tokens and find_constraining_activation(self._llm):
            kwargs.setdefault("max_tokens", None)
        return original(*args, **kwargs)

    def create_completion(self, original: Method, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Run a completion, with the active constraint if any, and with a lease if it needs one."""
        llm = self._llm
        arguments = internals.bind_arguments(internals.get_completion_function(), *args, **kwargs)
        activation = find_constraining_activation(self._llm)
        has_outer_lease = self._context_lock.is_held_by_current_thread
        if has_outer_lease and self._context_lock.is_generating:
            raise GenerationFailed("a Llama cannot be called from inside its own generation")

        has_native_context = (
            activation is None or has_outer_lease or requires_native_context(llm, arguments)
        )
        if activation is None:
            source = original(**arguments)
        else:
            request = LlamaCompletionRequest(
                LlamaHost(llm), activation, arguments, has_native_context, _is_chat_call.get()
            )
            source = create_constrained_completion(llm, request).iterate_responses()
        responses = self._iterate_while_open(source, has_native_context)
        if has_native_context and not has_outer_lease:
            responses = stream_with_context_lease(self._context_lock, responses)
        return responses if arguments["stream"] else iter(list(responses))

    def _iterate_while_open(
        self, source: Iterator[Any], has_native_context: bool
    ) -> Generator[Any]:
        """Yield from `source`, keeping the model alive in each step. Raise if it is closed."""
        while True:
            generation_scope = (
                self._context_lock.mark_generating()
                if has_native_context
                else contextlib.nullcontext()
            )
            with self._lifetime.keep_alive(), generation_scope:
                response = next(source, None)
            if response is None:
                return
            yield response

    def create_chat_completion(self, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Run a chat completion. A handler that uses the context holds one lease throughout."""
        llm = self._llm
        formatter = internals.find_chat_formatter(llm)
        activation = find_constraining_activation(self._llm)
        if activation is not None:
            arguments = internals.bind_arguments(Llama.create_chat_completion, *args, **kwargs)
            if isinstance(formatter, Jinja2ChatFormatter):
                host = LlamaHost(llm)
                return chat.create_chat_completion(
                    llm, host, activation, formatter.template, arguments
                )
            if isinstance(
                llm.chat_handler, MTMDChatHandler
            ) and chat.list_template_dependent_settings(activation):
                # This handler also uses the model's template, but accepts no template settings.
                return chat.create_chat_completion(llm, LlamaHost(llm), activation, None, arguments)
            args = ()
            kwargs = chat.build_chat_handler_arguments(
                llm, self._resources.vocabulary, activation, arguments
            )
        if formatter is not None or self._context_lock.is_held_by_current_thread:
            with self._lifetime.keep_alive():
                return _call_chat_handler(original, *args, **kwargs)

        def yield_response_and_chunks() -> Iterator[Any]:
            with self._lifetime.keep_alive():
                response = _call_chat_handler(original, *args, **kwargs)
            yield response
            if isinstance(response, Iterator):
                yield from response

        stream = stream_with_context_lease(
            self._context_lock, Dispatcher.carry(yield_response_and_chunks())
        )
        response = next(stream)
        if isinstance(response, Iterator):
            return stream
        stream.close()
        return response

    def call_with_context_lease(self, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as exit_stack:
            if not self._context_lock.is_held_by_current_thread:
                exit_stack.enter_context(hold_context_lease(self._context_lock))
            exit_stack.enter_context(self._lifetime.keep_alive())
            return original(*args, **kwargs)

    def generate_tokens(self, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Run `Llama.generate`. Raise `UnsupportedModel` if a constraint is active."""
        if self._context_lock.is_held_by_current_thread:
            return original(*args, **kwargs)
        if find_constraining_activation(self._llm):
            raise UnsupportedModel(
                "Llama.generate never ends, so its output cannot be validated; use "
                "create_completion, or pass constrain.logits_processor outside the with-block"
            )
        return self._iterate_with_preemption(original(*args, **kwargs))

    def _iterate_with_preemption(self, tokens: Generator[int, Any]) -> Generator[int, Any]:
        """Yield from `tokens` under a lease.

        The generator is infinite and cannot be buffered, so preemption saves its state instead.
        """
        restore_state: Callable[[], None] | None = None

        def save_state() -> None:
            nonlocal restore_state
            with self._lifetime.keep_alive():
                restore_state = internals.suspend_generation(self._llm)

        lease = ContextLease(self._context_lock, on_preempt=save_state)
        sent_value = None
        try:
            while True:
                with (
                    lease.use_context(),
                    self._lifetime.keep_alive(),
                    self._context_lock.mark_generating(),
                ):
                    if lease.is_released:
                        lease = ContextLease(self._context_lock, on_preempt=save_state)
                        continue
                    if restore_state is not None:
                        restore_state()
                        restore_state = None
                    try:
                        token = tokens.send(sent_value)
                    except StopIteration:
                        return
                sent_value = yield token
        finally:
            lease.release_if_idle()
