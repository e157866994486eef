"""Propagates the open activations to threads, pools and event loops.

These APIs have no hooks, so their methods are patched while an activation is open.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import multiprocessing.pool
import sys
import threading
import types
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

import wrapt

from constrain.activation import context, generators, propagation
from constrain.activation.activation import Activation
from constrain.activation.context import (
    ActivationOverride,
    ActivationStack,
    ContextEntry,
    get_open_activations,
)
from constrain.activation.patches import AnyCallable, Patch, PatchSet
from constrain.utils.annotations import get_signature

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async")
_LAZY_POOL_METHODS = ("imap", "imap_unordered")
_CALLBACK_METHODS = ("call_soon", "call_soon_threadsafe", "call_later", "call_at")
_EXPIRED_DAEMON_MESSAGE = (
    "this daemon thread was started inside an activation that has ended, so the constraint for "
    "its calls is unknown. Call activate() in the thread, use activate(llm, None) there for an "
    "unconstrained call, or start the thread outside the block"
)

_activated_map_iterators = weakref.WeakSet[Any]()
"""The result iterators of buffered `Executor.map` calls made inside an activation."""


class _ActivatedCallable:
    """A callable that runs `function` in the activations that were open when it was submitted."""

    def __init__(
        self, function: AnyCallable, entry: ContextEntry | None = None, is_single_use: bool = True
    ) -> None:
        self._function = function
        self._entries = [entry or ContextEntry(get_open_activations())]
        self._is_single_use = is_single_use

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A thread or future can outlive the call, and must not keep the hooks installed.
        with ActivationOverride(self._entries.pop() if self._is_single_use else self._entries[0]):
            return self._function(*args, **kwargs)


def _bind_method(original: Any, instance: object) -> Any:
    """Bind `original` to `instance`. Another library may have replaced it with any descriptor."""
    is_descriptor = hasattr(type(original), "__get__")
    return original.__get__(instance, type(instance)) if is_descriptor else original


def _run_with_cross_process_guard(function: AnyCallable, /, *args: Any, **kwargs: Any) -> Any:
    with context.CrossProcessGuard():
        return function(*args, **kwargs)


def _wrap_pool_function(pool: object, function: AnyCallable, is_single_use: bool) -> AnyCallable:
    """Wrap `function` to run in the open activations, or under a guard in a process pool."""
    if isinstance(pool, getattr(concurrent.futures, "InterpreterPoolExecutor", ())):
        # A subinterpreter cannot import pydantic_core, so it cannot unpickle the wrapper.
        return function
    if isinstance(pool, concurrent.futures.ThreadPoolExecutor | multiprocessing.pool.ThreadPool):
        return _ActivatedCallable(function, is_single_use=is_single_use)
    innermost_activations = {
        id(target.llm): activation
        for activation in get_open_activations()
        for target in activation.model_targets
    }
    has_constraint = any(
        activation.constraint is not None for activation in innermost_activations.values()
    )
    return (
        functools.partial(_run_with_cross_process_guard, function) if has_constraint else function
    )


def _create_daemon_entry(activations: ActivationStack) -> ContextEntry:
    """Return an entry that drops each of `activations` when that activation ends.

    A daemon thread can serve any caller, so it must not retain an activation that has ended.
    """
    entry = ContextEntry(activations)
    for activation in activations:
        activation.add_exit_callback(functools.partial(_expire_activation, weakref.ref(entry)))
    return entry


def _expire_activation(entry_reference: weakref.ref[ContextEntry], activation: Activation) -> None:
    """Remove `activation` from a daemon thread's entry, and make calls to its model raise."""
    entry = entry_reference()
    if entry is None:
        return
    # Every call to a wrapper reaches the model, which is the last target.
    for target in activation.model_targets[-1:] if activation.constraint is not None else ():
        # An object without weak reference support cannot be identified unless it is retained.
        with contextlib.suppress(TypeError):
            entry.errors_by_model_id[id(target.llm)] = (
                weakref.ref(target.llm),
                _EXPIRED_DAEMON_MESSAGE,
            )
            # The hooks raise the error, so they must stay installed.
            weakref.finalize(entry, target.hold().transfer_to_model())
    entry.remove_activation(activation)


def _start_thread(original_start: Any, thread: threading.Thread) -> None:
    """Start `thread` so that its `run` method executes in the open activations."""
    activations = get_open_activations()
    # A copy of the context can hold a suspended generator's activation, which `_ActivatedCallable`
    # overrides.
    if (activations or context.has_generator_activation()) and thread.ident is None:
        wrapped_function = _ActivatedCallable(
            thread.run, _create_daemon_entry(activations) if thread.daemon else None
        )

        def run_thread(current_thread: threading.Thread) -> None:
            vars(current_thread).pop("run", None)
            wrapped_function()

        # Sentry extracts the function from the bound method, and calls it with the thread.
        vars(thread)["run"] = types.MethodType(run_thread, thread)
    # With `thread_inherit_context`, the Thread object retains a copy of the context, and so would
    # keep the hooks installed after it has finished.
    with ActivationOverride(()):
        _bind_method(original_start, thread)()


def _submit_to_executor(original_submit: Any, pool: object, /, *args: Any, **kwargs: Any) -> Any:
    if not get_open_activations():
        return _bind_method(original_submit, pool)(*args, **kwargs)
    wrapped_function = (
        args[0]
        if _is_refilling_outside_map()
        else _wrap_pool_function(pool, args[0], is_single_use=True)
    )
    # A worker thread that the pool starts here later runs other callers' work.
    with ActivationOverride(()):
        return _bind_method(original_submit, pool)(wrapped_function, *args[1:], **kwargs)


def _map_on_executor(original_map: Any, executor: object, /, *args: Any, **kwargs: Any) -> Any:
    """Call `Executor.map`, and propagate the open activations to a buffered result iterator.

    With `buffersize`, the result iterator reads the inputs and submits the remaining calls.
    """
    results = _bind_method(original_map, executor)(*args, **kwargs)
    if kwargs.get("buffersize") is None or not (activations := get_open_activations()):
        return results
    _activated_map_iterators.add(results)
    return propagation.propagate_activations(results, activations)


def _is_refilling_outside_map() -> bool:
    """Return True if the caller is the iterator of a `map` called outside any activation.

    `_map_on_executor` is not installed while no activation is open, so only the call stack
    identifies that iterator.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_generator is None:
        frame = frame.f_back
    return (
        frame is not None
        and frame.f_code.co_qualname == "Executor.map.<locals>.result_iterator"
        and frame.f_generator not in _activated_map_iterators
    )


def _add_done_callback(original_add_callback: Any, future: object, fn: AnyCallable) -> None:
    # An asyncio callback only wakes a task. If wrapped, it would still hold the hooks when that
    # task resumes.
    is_asyncio_callback = getattr(fn, "__module__", None) == "asyncio.futures"
    _bind_method(original_add_callback, future)(
        fn if is_asyncio_callback or not get_open_activations() else _ActivatedCallable(fn)
    )


def _call_pool_method(method: Any, pool: object, /, *args: Any, **kwargs: Any) -> Any:
    """Call a pool constructor or a `multiprocessing` pool method, propagating the activations."""
    method = _bind_method(method, pool)
    if not get_open_activations():
        return method(*args, **kwargs)
    bound_arguments = get_signature(method).bind(*args, **kwargs)
    arguments = bound_arguments.arguments
    for name in filter(arguments.get, ("func", "initializer")):
        arguments[name] = _wrap_pool_function(
            pool, arguments[name], is_single_use=method.__name__ == "apply_async"
        )
    for name in filter(arguments.get, ("callback", "error_callback")):
        arguments[name] = _ActivatedCallable(arguments[name])
    if method.__name__ in _LAZY_POOL_METHODS:
        # An internal thread of the pool consumes the iterable.
        arguments["iterable"] = propagation.propagate_activations(
            (item for item in arguments["iterable"]), get_open_activations()
        )
    is_constructor = method.__name__ == "__init__"
    with ActivationOverride(()) if is_constructor else contextlib.nullcontext():
        return method(*bound_arguments.args, **bound_arguments.kwargs)


def _iterate_thread_patches() -> Iterator[Patch]:
    futures = concurrent.futures
    yield threading.Thread, "start", _start_thread
    yield futures.Future, "add_done_callback", _add_done_callback
    yield futures.Executor, "map", _map_on_executor
    for executor_class in (futures.ThreadPoolExecutor, futures.ProcessPoolExecutor):
        yield executor_class, "submit", _submit_to_executor
        yield executor_class, "__init__", _call_pool_method
    for name in ("__init__", *_POOL_METHODS, *_LAZY_POOL_METHODS):
        yield multiprocessing.pool.Pool, name, _call_pool_method


def _schedule_on_loop(original_schedule: Any, loop: object, /, *args: Any, **kwargs: Any) -> Any:
    """Schedule work on `loop` so that it keeps the activations after their generator suspends.

    The event loop copies the context itself, which is sufficient for all other activations.
    """
    if kwargs.get("context") is not None or not context.has_generator_activation():
        return _bind_method(original_schedule, loop)(*args, **kwargs)
    with ActivationOverride(get_open_activations()):
        return _bind_method(original_schedule, loop)(*args, **kwargs)


def _create_task(original_create_task: Any, loop: object, coro: Any, **kwargs: Any) -> Any:
    if kwargs.get("context") is not None and context.has_generator_activation():
        coro = propagation.await_in_activations(coro, get_open_activations())
    return _schedule_on_loop(original_create_task, loop, coro, **kwargs)


async def _run_sync_in_thread(original_run_sync: AnyCallable, /, *args: Any, **kwargs: Any) -> Any:
    if not generators.find_call_stack_activations():
        return await original_run_sync(*args, **kwargs)
    with ActivationOverride(get_open_activations()):
        return await original_run_sync(*args, **kwargs)


def _iterate_event_loop_patches() -> Iterator[Patch]:
    uvloop = sys.modules.get("uvloop")
    for loop_class in (asyncio.BaseEventLoop, *([uvloop.Loop] if uvloop else [])):
        yield loop_class, "create_task", _create_task
        yield from ((loop_class, name, _schedule_on_loop) for name in _CALLBACK_METHODS)
    if (anyio_to_thread := sys.modules.get("anyio.to_thread")) is not None:
        yield anyio_to_thread, "run_sync", _run_sync_in_thread


THREAD_PATCHES = PatchSet(_iterate_thread_patches)
EVENT_LOOP_PATCHES = PatchSet(_iterate_event_loop_patches)
"""The patches that only an activation inside a generator requires."""


class _FastApiDependency:
    """Records the activations that a synchronous FastAPI dependency opens.

    FastAPI runs its `__enter__` and `__exit__` in worker threads, and the endpoint between them.
    """

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.context_entry = ContextEntry(())

    def __enter__(self) -> Any:
        previous_activations = get_open_activations()
        value = self._manager.__enter__()
        self.context_entry = ContextEntry(
            tuple(
                activation
                for activation in get_open_activations()
                if activation not in previous_activations
            )
        )
        return value

    def __exit__(self, *exc_info: Any) -> Any:
        self.context_entry = ContextEntry(())
        return self._manager.__exit__(*exc_info)


def _enter_dependency_in_threadpool(
    original_function: AnyCallable, _: object, args: tuple[Any, ...], kwargs: Any
) -> Any:
    """Wrap `contextmanager_in_threadpool` so that a dependency's activations reach the endpoint."""

    @contextlib.asynccontextmanager
    async def propagate_dependency_activations() -> AsyncIterator[Any]:
        dependency = _FastApiDependency(args[0])
        async with original_function(dependency, *args[1:], **kwargs) as value:
            activations = dependency.context_entry.activations
            for activation in activations:
                context.enter_activation(activation)
            try:
                yield value
            finally:
                for activation in activations:
                    context.exit_activation(activation)

    return propagate_dependency_activations()


def register_fastapi_import_hook() -> None:
    """Patch FastAPI's dependency runner as soon as its module is imported.

    Call this at import time, because the first activation can open inside a dependency that is
    already running.
    """

    def patch_module(module: types.ModuleType) -> None:
        if hasattr(module, "contextmanager_in_threadpool"):
            wrapt.wrap_function_wrapper(
                module, "contextmanager_in_threadpool", _enter_dependency_in_threadpool
            )

    wrapt.register_post_import_hook(patch_module, "fastapi.dependencies.utils")
