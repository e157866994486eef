"""Keeps a coroutine or generator inside the activations in which it was created."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, cast

from constrain.activation.activation import Activation
from constrain.activation.context import ActivationOverride, get_open_activations


class _PropagatedActivations:
    """The activations that a generator or coroutine enters each time it is resumed."""

    def __init__(self, activations: tuple[Activation, ...]) -> None:
        self._activations = activations

    def __enter__(self) -> None:
        self._override = ActivationOverride(self._activations)
        self._override.__enter__()

    def __exit__(self, *exc_info: object) -> None:
        # The generator or coroutine may have opened further activations.
        self._activations = get_open_activations()
        self._override.__exit__(*exc_info)

    async def wrap_coroutine(self, coroutine: Awaitable[Any]) -> Any:
        """Await `coroutine` inside the activations, and propagate them to its result."""
        with self:
            return propagate_activations(await coroutine, self._activations)

    def wrap_generator(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Delegate to `generator`, entering the activations only while it runs."""
        resume: Callable[[Any], Any] = generator.send
        resume_argument: Any = None
        while True:
            try:
                with self:
                    item = resume(resume_argument)
            except StopIteration as stop:
                return stop.value
            try:
                resume_argument = yield item
                resume = generator.send
            except BaseException as error:
                resume_argument = error
                resume = generator.throw


def _create_async_generator_wrapper(
    create_generator: Callable[..., tuple[_PropagatedActivations, AsyncGenerator[Any, Any]]],
) -> Callable[..., AsyncGenerator[Any, Any]]:
    """Return an async generator function that delegates to the result of `create_generator`.

    A factory is needed because async generators do not support `yield from`.
    """

    async def drive_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        propagated_activations, generator = create_generator(*args, **kwargs)
        resume: Callable[[Any], Awaitable[Any]] = generator.asend
        resume_argument: Any = None
        while True:
            try:
                with propagated_activations:
                    item = await resume(resume_argument)
            except StopAsyncIteration:
                return
            try:
                resume_argument = yield item
                resume = generator.asend
            except BaseException as error:
                resume_argument = error
                resume = generator.athrow

    return drive_generator


def wrap_async_generator_function(
    function: Callable[..., AsyncGenerator[Any, Any]], create_activation: Callable[..., Activation]
) -> Callable[..., AsyncGenerator[Any, Any]]:
    """Wrap `function` so that each of its generators runs inside a new activation.

    `create_activation` is called with the arguments of `function`.
    """

    def create_generator(
        *args: Any, **kwargs: Any
    ) -> tuple[_PropagatedActivations, AsyncGenerator[Any, Any]]:
        return _PropagatedActivations(
            (*get_open_activations(), create_activation(*args, **kwargs))
        ), function(*args, **kwargs)

    return _create_async_generator_wrapper(create_generator)


async def await_in_activations[T](
    coroutine: Awaitable[T], activations: tuple[Activation, ...]
) -> T:
    with ActivationOverride(activations):
        return await coroutine


def propagate_activations[T](result: T, activations: tuple[Activation, ...]) -> T:
    """Bind a coroutine or generator to `activations`. Return any other `result` unchanged."""
    propagated_activations = _PropagatedActivations(activations)
    if inspect.iscoroutine(result):
        return cast(T, propagated_activations.wrap_coroutine(result))
    if inspect.isgenerator(result):
        return cast(T, propagated_activations.wrap_generator(result))
    if inspect.isasyncgen(result):
        return cast(T, _create_async_generator_wrapper(lambda: (propagated_activations, result))())
    return result
