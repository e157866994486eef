"""`activate`, `constrained`, `shared` and the low-level logits hooks."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Unpack, cast, overload

from constrain.activation import concurrency_patches, generators, propagation
from constrain.activation.activation import Activation, HookTarget
from constrain.activation.context import ActivationScope
from constrain.activation.dispatcher import Dispatcher
from constrain.api.argument_resolution import create_constraint_resolver, is_function, resolve_model
from constrain.api.options import BlockOptions
from constrain.api.request import validate_remote_only_options
from constrain.backends import registry
from constrain.backends.adapter import RemoteAdapter
from constrain.backends.logits_processors import (
    ConstraintLogitsProcessor,
    PrefixAllowedTokensFunction,
)
from constrain.backends.protocols import LLM, Tokenizer
from constrain.chat.prompts import PromptEncoder
from constrain.constraints.base import Constraint
from constrain.constraints.conversion import as_constraint
from constrain.constraints.tools import ToolsConstraint
from constrain.decoding.options import create_unknown_option_error, parse_options, validate_dialect
from constrain.decoding.truncation import OnBudget
from constrain.engine.host_cursor import Cursor
from constrain.errors import InvalidOption
from constrain.matchers.vocabulary import Vocabulary


def _create_activation(llm: object, constraint: object, options: Mapping[str, Any]) -> Activation:
    """Validate `options` and `constraint` for `llm`, and return an activation that is not open."""
    for name in options.keys() - BlockOptions.__annotations__:
        raise create_unknown_option_error(name, list(BlockOptions.__annotations__))
    remaining_options = dict(options)
    layers = registry.resolve_adapter_layers(llm, remaining_options.pop("tokenizer", None))
    model = layers[-1]
    dialect = validate_dialect(remaining_options.pop("dialect", None))
    validate_remote_only_options(model, dialect=dialect)
    settings = parse_options(remaining_options)
    dispatchers = tuple(Dispatcher(layer.llm, layer.adapter.install) for layer in layers)
    targets: tuple[HookTarget, ...] = (concurrency_patches.THREAD_PATCHES, *dispatchers)
    if constraint is None:
        unconstrained_activation = Activation[Any](None, targets, settings)
        for name in unconstrained_activation.chat_settings:
            raise InvalidOption(
                f"{name} requires a constraint, because constraint=None leaves calls unchanged"
            )
        return unconstrained_activation
    compiled_constraint = as_constraint(constraint)
    if isinstance(model.adapter, RemoteAdapter):
        model.adapter.validate_constraint(compiled_constraint)
        return Activation(compiled_constraint, targets, settings, dialect=dialect)
    activation = Activation(
        compiled_constraint, targets, settings, model.get_vocabulary(), model.tokenizer
    )
    # Bind the constraint now, so that an incompatible model raises before the first call.
    prompt: list[int] = []
    if isinstance(compiled_constraint, ToolsConstraint):
        prompt = PromptEncoder(
            model.adapter.host(model.llm, model.tokenizer), compiled_constraint
        ).wrap_tokens([])
    activation.cursor(prompt=prompt)
    return activation


@overload
def activate[T](
    llm: LLM, constraint: Constraint[T] | type[T], **options: Unpack[BlockOptions]
) -> contextlib.AbstractContextManager[Activation[T]]: ...
@overload
def activate(
    llm: LLM, constraint: object, **options: Unpack[BlockOptions]
) -> contextlib.AbstractContextManager[Activation[Any]]: ...
def activate(
    llm: LLM, constraint: object, **options: Unpack[BlockOptions]
) -> contextlib.AbstractContextManager[Activation[Any]]:
    """Return a context manager that constrains the calls to `llm` made inside its `with` block.

    The constraint also applies to work that the block passes to other threads and tasks.

    Args:
        llm: A `Llama`, a transformers pipeline or model, an `openai` client, or a wrapper of one.
        constraint: A constraint, any input of `as_constraint`, or None for unconstrained calls.
        options: See `BlockOptions`.
    """
    return _ActivationContextManager(llm, constraint, options)


class _ActivationContextManager(contextlib.AbstractContextManager[Activation[Any]]):
    """The single-use context manager that `activate` returns."""

    def __init__(self, llm: LLM, constraint: object, options: BlockOptions) -> None:
        self._pending_arguments = [(llm, constraint, options)]

    def __enter__(self) -> Activation[Any]:
        if not self._pending_arguments:
            raise InvalidOption(
                "the result of activate() can be entered only once; call activate() again"
            )
        activation = _create_activation(*self._pending_arguments.pop())
        generator_frame = generators.find_entering_generator_frame(inspect.currentframe())
        if generator_frame is not None:
            activation.hook_targets += (concurrency_patches.EVENT_LOOP_PATCHES,)
        self._scope = ActivationScope(activation, generator_frame)
        return activation

    def __exit__(self, *exc_info: object) -> None:
        self._scope.__exit__(*exc_info)
        del self._scope


@contextlib.contextmanager
def shared(llm: LLM) -> Iterator[None]:
    """Keep the hooks installed that make a wrapper, such as LlamaIndex's, thread-safe.

    The hooks do not change the constraint of any call. A `Llama` is thread-safe without them.
    """
    with contextlib.ExitStack() as leases:
        for layer in registry.resolve_adapter_layers(llm):
            leases.enter_context(Dispatcher(layer.llm, layer.adapter.install).hold())
        yield


def constrained[F: Callable[..., Any]](
    llm: LLM | Callable[[], LLM], constraint: object, **options: Unpack[BlockOptions]
) -> Callable[[F], F]:
    """Return a decorator that runs each call of a function inside `activate`.

    The function may be a coroutine or generator function. As with `returns`, `llm` and `constraint`
    may each be a function that returns one.
    """
    if constraint is not None and not is_function(constraint):
        constraint = as_constraint(constraint)
    if not is_function(llm) and not is_function(constraint):
        # Raise at decoration time any error that every call would raise.
        _create_activation(llm, constraint, options)

    def decorate(function: F) -> F:
        resolve_constraint = create_constraint_resolver(constraint, function)

        def create_call_activation(*args: Any, **kwargs: Any) -> Activation:
            return _create_activation(
                resolve_model(llm), resolve_constraint(*args, **kwargs), options
            )

        def sync_wrapper(*args: Any, **kwargs: Any) -> Any:
            with ActivationScope(create_call_activation(*args, **kwargs)):
                return Dispatcher.carry(function(*args, **kwargs))

        # Frameworks check for coroutine and generator functions, so the wrapper must be the same
        # kind of function as `function`.
        async def coroutine_wrapper(*args: Any, **kwargs: Any) -> Any:
            with ActivationScope(create_call_activation(*args, **kwargs)):
                return Dispatcher.carry(await function(*args, **kwargs))

        def generator_wrapper(*args: Any, **kwargs: Any) -> Any:
            return (yield from sync_wrapper(*args, **kwargs))

        wrapper: Callable[..., Any] = sync_wrapper
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine_wrapper
        elif inspect.isgeneratorfunction(function):
            wrapper = generator_wrapper
        elif inspect.isasyncgenfunction(function):
            wrapper = propagation.wrap_async_generator_function(function, create_call_activation)
        return cast(F, functools.wraps(function)(wrapper))

    return decorate


def _create_cursor_factory(
    llm: object, constraint: object, max_tokens: int | None, on_budget: OnBudget
) -> Callable[[], Cursor]:
    """Validate `constraint` for `llm`, and return a function that creates one cursor per output."""
    vocabulary = registry.resolve_hook_vocabulary(llm)
    compiled_constraint = as_constraint(constraint)

    def create_cursor(_owner: Any = llm) -> Cursor:
        # The default argument keeps the model alive, because `vocabulary` uses its tokenizer.
        # `spare_step` reserves a step for the end token, which is the only signal to the hook's
        # caller that the output is complete.
        return Cursor(
            compiled_constraint, vocabulary, max_tokens, on_budget=on_budget, spare_step=True
        )

    create_cursor()
    return create_cursor


def logits_processor(
    llm_or_tokenizer: LLM | Tokenizer | Vocabulary,
    constraint: object,
    max_tokens: int | None = None,
    *,
    on_budget: OnBudget = "raise",
) -> Callable[[Any, Any], Any]:
    """Return a reusable item for the `logits_processor` list of llama-cpp-python or transformers.

    Pass the call's `max_tokens` and `on_budget="close"` to complete the output within that limit.
    """
    return ConstraintLogitsProcessor(
        _create_cursor_factory(llm_or_tokenizer, constraint, max_tokens, on_budget)
    )


def prefix_allowed_tokens_fn(
    tokenizer: LLM | Tokenizer | Vocabulary,
    constraint: object,
    max_tokens: int | None = None,
    *,
    on_budget: OnBudget = "raise",
) -> Callable[[int, Any], list[int]]:
    """Return a reusable function for the `prefix_allowed_tokens_fn` argument of transformers."""
    return PrefixAllowedTokensFunction(
        _create_cursor_factory(tokenizer, constraint, max_tokens, on_budget)
    )
