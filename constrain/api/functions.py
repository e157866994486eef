"""The `returns` decorator, which turns a prompt function into a validated model call."""

import annotationlib
import asyncio
import contextlib
import functools
import inspect
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, Protocol, Self, Unpack, overload

from constrain.api.argument_resolution import create_constraint_resolver, is_function, resolve_model
from constrain.api.function_call import (
    DecoratedFunctionCall,
    split_function_options,
    to_return_constraint,
)
from constrain.api.options import MODEL_SELECTION_OPTIONS, FunctionOptions
from constrain.api.request import create_request
from constrain.backends.protocols import LLM
from constrain.chat.messages import Messages
from constrain.constraints.base import Constraint
from constrain.constraints.json_schema import is_type
from constrain.decoding.options import parse_options
from constrain.results import Chunk, Generation
from constrain.utils.annotations import get_signature

type FunctionCallFactory = Callable[..., DecoratedFunctionCall]
"""Called with the prompt, followed by the arguments of the decorated function."""


class DecoratedFunction[**P, T = Any](Protocol):
    """A synchronous function decorated with `@returns`."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T: ...

    def generate(self, *args: P.args, **kwargs: P.kwargs) -> Generation[T]: ...

    def stream(self, *args: P.args, **kwargs: P.kwargs) -> Generator[Chunk[T]]: ...

    def with_options(self, **options: Unpack[FunctionOptions]) -> Self: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__[**Rest](
        self: Callable[Concatenate[Any, Rest], Any], instance: object, owner: type, /
    ) -> DecoratedFunction[Rest, T]: ...


class AsyncDecoratedFunction[**P, T = Any](Protocol):
    """An async function decorated with `@returns`."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]: ...

    def generate(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, Generation[T]]: ...

    def stream(self, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[Chunk[T]]: ...

    def with_options(self, **options: Unpack[FunctionOptions]) -> Self: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__[**Rest](
        self: Callable[Concatenate[Any, Rest], Any], instance: object, owner: type, /
    ) -> AsyncDecoratedFunction[Rest, T]: ...


class _Decorator[T = Any]:
    """The decorator that `returns` creates."""

    def __init__(self, llm: object, constraint: object, options: FunctionOptions) -> None:
        # Validate at decoration time whatever does not depend on a call's arguments.
        _, _, generate_options = split_function_options(options)
        parse_options(
            {
                name: generate_options[name]
                for name in generate_options.keys() - MODEL_SELECTION_OPTIONS
            }
        )
        compiled_constraint = None if is_function(constraint) else to_return_constraint(constraint)
        if not is_function(llm):
            create_request(llm, generate_options).validate_constraint(compiled_constraint)
        self._llm = llm
        self._constraint = (
            constraint
            if compiled_constraint is None or is_type(constraint)
            else compiled_constraint
        )
        self._options = options

    @overload
    def __call__[**P](
        self, function: Callable[P, Awaitable[str | Messages]]
    ) -> AsyncDecoratedFunction[P, T]: ...
    @overload
    def __call__[**P](self, function: Callable[P, str | Messages]) -> DecoratedFunction[P, T]: ...
    def __call__(self, function: Callable[..., Any]) -> Any:
        wrapper = self._wrap_function(function)
        is_method = list(get_signature(function).parameters)[:1] == ["self"]
        return _DecoratedMethod(wrapper) if is_method else wrapper

    def _wrap_function(self, function: Callable[..., Any]) -> Any:
        """Return a wrapper of `function` whose return annotation is the value type."""
        resolve_constraint = create_constraint_resolver(self._constraint, function)

        def create_call(prompt: Any, /, *args: Any, **kwargs: Any) -> DecoratedFunctionCall:
            constraint = resolve_constraint(*args, **kwargs)
            return DecoratedFunctionCall(
                resolve_model(self._llm), constraint, prompt, self._options
            )

        def with_options(**options: Unpack[FunctionOptions]) -> Any:
            decorator = _Decorator[T](self._llm, self._constraint, self._options | options)
            return decorator._wrap_function(function)

        create_wrapper = (
            _create_async_wrapper if inspect.iscoroutinefunction(function) else _create_sync_wrapper
        )
        wrapper: Any = functools.wraps(function)(create_wrapper(function, create_call))
        signature = get_signature(function)
        value_type = self._get_value_type()
        wrapper.__signature__ = signature.replace(return_annotation=value_type)
        wrapper.__annotate__ = functools.partial(_get_annotations, function, value_type)
        wrapper.with_options = with_options
        return wrapper

    def _get_value_type(self) -> Any:
        if is_function(self._constraint):
            return Any
        is_python_type = is_type(self._constraint)
        return (
            self._constraint
            if is_python_type
            else to_return_constraint(self._constraint).value_type
        )


def _get_annotations(
    function: Callable[..., Any], return_type: Any, requested_format: int
) -> dict[str, Any]:
    """Return the annotations of `function`, with `return_type` as the return annotation."""
    annotations = annotationlib.get_annotations(
        function, format=annotationlib.Format(requested_format)
    )
    if requested_format == annotationlib.Format.STRING:
        return_type = annotationlib.type_repr(return_type)
    return {**annotations, "return": return_type}


def _create_sync_wrapper(function: Callable[..., Any], create_call: FunctionCallFactory) -> Any:
    """Return a wrapper of `function` that has `generate` and `stream` methods."""

    def generate(*args: Any, **kwargs: Any) -> Generation:
        return create_call(function(*args, **kwargs), *args, **kwargs).generate()

    def stream(*args: Any, **kwargs: Any) -> Generator[Chunk]:
        return create_call(function(*args, **kwargs), *args, **kwargs).stream()

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return generate(*args, **kwargs).value

    return _attach_methods(wrapper, generate, stream)


def _create_async_wrapper(function: Callable[..., Any], create_call: FunctionCallFactory) -> Any:
    """Return a wrapper of the async `function` that has `generate` and `stream` methods."""

    async def prepare_call(*args: Any, **kwargs: Any) -> DecoratedFunctionCall:
        prompt = await function(*args, **kwargs)
        return await asyncio.to_thread(create_call, prompt, *args, **kwargs)

    async def generate(*args: Any, **kwargs: Any) -> Generation:
        return await (await prepare_call(*args, **kwargs)).generate_async()

    async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Chunk]:
        function_call = await prepare_call(*args, **kwargs)
        async with contextlib.aclosing(function_call.stream_async()) as chunks:
            async for chunk in chunks:
                yield chunk

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (await generate(*args, **kwargs)).value

    return _attach_methods(wrapper, generate, stream)


def _attach_methods(wrapper: Any, generate: Callable[..., Any], stream: Callable[..., Any]) -> Any:
    wrapper.generate = generate
    wrapper.stream = stream
    return wrapper


class _DecoratedMethod:
    """A descriptor that binds a decorated method, including its `generate` and `stream`.

    Python binds a function to its instance, but not the functions stored as its attributes.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._function if instance is None else _bind_method(self._function, instance)


def _bind_method(function: Any, instance: object) -> Any:
    """Bind `function` and its `generate`, `stream` and `with_options` to `instance`."""
    bound_function: Any = functools.partial(function, instance)
    vars(bound_function).update(__name__=function.__name__, __doc__=function.__doc__)
    bound_function.with_options = lambda **options: _bind_method(
        function.with_options(**options), instance
    )
    methods = (
        types.MethodType(method, instance) for method in (function.generate, function.stream)
    )
    return _attach_methods(bound_function, *methods)


@overload
def returns[T](
    llm: LLM | Callable[[], LLM],
    constraint: Constraint[T] | type[T],
    **options: Unpack[FunctionOptions],
) -> _Decorator[T]: ...
@overload
def returns[T](
    llm: LLM | Callable[[], LLM],
    constraint: Callable[..., Constraint[T] | type[T]],
    **options: Unpack[FunctionOptions],
) -> _Decorator[T]: ...
@overload
def returns(
    llm: LLM | Callable[[], LLM],
    constraint: object,
    **options: Unpack[FunctionOptions],
) -> _Decorator[Any]: ...
def returns(
    llm: LLM | Callable[[], LLM],
    constraint: object,
    **options: Unpack[FunctionOptions],
) -> _Decorator[Any]:
    """Decorate a sync or async function that returns a user message or a list of messages.

    Calling the decorated function sends that prompt to the model and returns the validated value.
    The prompt includes the schema with its descriptions, or the regex, grammar or choices.

    Its `.generate` and `.stream` methods take the same arguments. `.generate` returns the complete
    `Generation`, and `.stream` yields `Chunk`s and never retries. `.with_options(...)` returns the
    same function with other options.

    Args:
        llm: A model, or a function that returns one. The function runs on every call.
        constraint: A constraint, any input of `as_constraint`, or a function that returns one of
            those from the call's arguments. The function may declare only the ones that it needs.
        options: See `FunctionOptions`. When `retries` is exhausted, a call raises `OutOfRetries`,
            which is also a `SpoiledValue` if the constraint distorted a value.
    """
    return _Decorator(llm, constraint, options)
