"""The stack of open activations, stored per thread and task in a context variable.

The context managers here are classes, because `contextlib.contextmanager` assigns attributes on the
exceptions that propagate through it.
"""

import threading
import weakref
from contextvars import ContextVar
from types import FrameType

from constrain.activation import generators
from constrain.activation.activation import Activation
from constrain.activation.generators import GeneratorEntry
from constrain.activation.hooks import HookLease
from constrain.errors import GenerationFailed

type ActivationStack = tuple[Activation, ...]


def acquire_hook_leases(activations: ActivationStack) -> list[HookLease]:
    """Return a lease on every hook target of `activations`. On failure, release all of them."""
    leases: list[HookLease] = []
    try:
        leases.extend(
            target.hold() for activation in activations for target in activation.hook_targets
        )
    except BaseException:
        release_hook_leases(leases)
        raise
    return leases


def release_hook_leases(leases: list[HookLease]) -> None:
    while leases:
        leases.pop().release()


class ContextEntry:
    """Activations stored in a context. Their hooks stay installed while the entry is referenced.

    A task that starts inside an activation has a copy of the context, and can call the model at any
    later time. That copy is freed with the task, so tasks do not need to be tracked.
    """

    def __init__(
        self, activations: ActivationStack, shadowed_activations: ActivationStack = ()
    ) -> None:
        self.activations = activations
        self.shadowed_activations = shadowed_activations
        """The activations of enclosing generators, which must not count as nested in this entry."""
        self.errors_by_model_id: dict[int, tuple[weakref.ref[object], str]] = {}
        """Maps a model's id to a weak reference to it and the error message for calls to it."""
        self._leases = acquire_hook_leases(activations)
        weakref.finalize(self, release_hook_leases, self._leases)
        for activation in activations:
            if activation in _entries_by_activation:
                _entries_by_activation[activation].add(self)

    def remove_activation(self, activation: Activation) -> None:
        """Remove `activation` from this entry, and thereby from every copy of the context."""
        previous_leases = list(self._leases)
        self.activations = tuple(other for other in self.activations if other is not activation)
        self.shadowed_activations = tuple(
            other for other in self.shadowed_activations if other is not activation
        )
        self._leases[:] = acquire_hook_leases(self.activations)
        release_hook_leases(previous_leases)


_entries: ContextVar[tuple[ContextEntry | GeneratorEntry, ...]] = ContextVar(
    "constrain_activations", default=()
)
_entries_by_activation: dict[Activation, weakref.WeakSet[ContextEntry]] = {}
"""Maps each open activation, except those of generators, to the entries that contain it."""
_is_cross_process_work = ContextVar("constrain_is_cross_process_work", default=False)


def _get_unshadowed_generator_activations() -> ActivationStack:
    """Return the generator activations on the call stack that no context entry shadows."""
    call_stack_activations = generators.find_call_stack_activations()
    if not call_stack_activations:
        return ()
    entries = (entry for entry in _entries.get() if isinstance(entry, ContextEntry))
    shadowed_activations = {
        activation for entry in entries for activation in entry.shadowed_activations
    }
    return tuple(
        activation
        for activation in call_stack_activations
        if activation not in shadowed_activations
    )


def get_open_activations() -> ActivationStack:
    """Return the open activations of the current thread or task, innermost last."""
    entries = (
        entry
        for entry in _entries.get()
        if isinstance(entry, ContextEntry) or entry.is_inherited_by_current_context()
    )
    return (
        tuple(activation for entry in entries for activation in entry.activations)
        + _get_unshadowed_generator_activations()
    )


def has_generator_activation() -> bool:
    """Return True if a generator has an activation here, which a context copy can misrepresent."""
    entries = _entries.get()
    has_generator_entry = any(
        isinstance(entry, GeneratorEntry) and entry.activations for entry in entries
    )
    return has_generator_entry or bool(generators.find_call_stack_activations())


def find_constraining_activation(llm: object) -> Activation | None:
    """Return the activation that constrains a call to `llm` in the current context, or None.

    Raise `GenerationFailed` if the call may belong to an activation that cannot be applied to it.
    """
    for activation in reversed(get_open_activations()):
        if activation.applies_to(llm):
            return activation if activation.constraint else None
    if _is_cross_process_work.get():
        raise GenerationFailed(
            "this work was submitted to another process inside activate(), and an activation "
            "cannot cross processes. Call activate() in the submitted function, or submit it "
            "outside the with block"
        )
    for entry in _entries.get():
        model_error = (
            entry.errors_by_model_id.get(id(llm)) if isinstance(entry, ContextEntry) else None
        )
        if model_error is not None and model_error[0]() is llm:
            raise GenerationFailed(model_error[1])
    for activation, entries in list(_entries_by_activation.items()):
        if not entries and activation.constraint is not None and activation.applies_to(llm):
            raise GenerationFailed(
                "activate() was entered for this model in a thread or task that has ended, so the "
                "calls that it applies to cannot be identified. Enter it in the thread or task "
                "that calls the model"
            )
    return None


class ActivationOverride:
    """A context manager that replaces the open activations with `activations`."""

    def __init__(self, activations: ActivationStack | ContextEntry) -> None:
        self._activations = activations

    def __enter__(self) -> None:
        activations = self._activations
        self._activations = ()
        shadowed_activations = generators.find_call_stack_activations()
        self._previous_entries = _entries.get()
        _entries.set(
            (
                activations
                if isinstance(activations, ContextEntry)
                else ContextEntry(activations, shadowed_activations),
            )
        )

    def __exit__(self, *_: object) -> None:
        _entries.set(self._previous_entries)
        del self._previous_entries


class CrossProcessGuard:
    """Makes model calls raise in work that was submitted from another process's activation."""

    def __enter__(self) -> None:
        self._entries_token = _entries.set(())
        self._flag_token = _is_cross_process_work.set(True)

    def __exit__(self, *_: object) -> None:
        _is_cross_process_work.reset(self._flag_token)
        _entries.reset(self._entries_token)


def enter_activation(activation: Activation) -> ContextEntry:
    """Push `activation` onto the stack of the current context, and return its entry."""
    generator_activations = _get_unshadowed_generator_activations()
    entry = ContextEntry(
        (*generator_activations, activation), shadowed_activations=generator_activations
    )
    _entries.set((*_entries.get(), entry))
    return entry


def exit_activation(activation: Activation) -> bool:
    """Remove `activation` from the current context, and return True if it was present.

    `ContextVar.reset` is not usable, because activations can end in any order.
    """
    previous_entries = _entries.get()
    retained_entries = []
    for entry in previous_entries:
        if activation not in entry.activations:
            retained_entries.append(entry)
        elif isinstance(entry, ContextEntry):
            remaining_activations = tuple(
                other
                for other in entry.activations
                if other not in (activation, *entry.shadowed_activations)
            )
            retained_entries += (
                [ContextEntry(remaining_activations, entry.shadowed_activations)]
                if remaining_activations
                else []
            )
    _entries.set(tuple(entry for entry in retained_entries if not _is_empty_entry(entry)))
    return any(activation in entry.activations for entry in previous_entries)


def _is_empty_entry(entry: ContextEntry | GeneratorEntry) -> bool:
    return not (
        entry.activations
        or (
            isinstance(entry, ContextEntry)
            and (entry.shadowed_activations or entry.errors_by_model_id)
        )
    )


class ActivationScope:
    """Opens `activation` on construction, and closes it in `__exit__`.

    `generator_frame` is the frame of the generator that owns the activation, if any.
    """

    def __init__(self, activation: Activation, generator_frame: FrameType | None = None) -> None:
        self._activation = activation
        self._leases = acquire_hook_leases((activation,))
        self._thread_id = threading.get_ident()
        self._generator_entry = generator_frame and GeneratorEntry(generator_frame, activation)
        if self._generator_entry:
            retained_entries = (entry for entry in _entries.get() if not _is_empty_entry(entry))
            _entries.set((*retained_entries, self._generator_entry))
        else:
            entry = enter_activation(activation)
            self._entry_reference = weakref.ref(entry)
            _entries_by_activation[activation] = weakref.WeakSet([entry])

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        activation = self._activation
        try:
            activation.run_exit_callbacks()
            if self._generator_entry:
                self._generator_entry.close()
                return
            del _entries_by_activation[activation]
            is_original_context = (
                exit_activation(activation) and self._thread_id == threading.get_ident()
            )
            if not is_original_context and (entry := self._entry_reference()) is not None:
                # The original context is not accessible here, so clear its entry in place.
                for entry_activation in entry.activations:
                    entry.remove_activation(entry_activation)
        finally:
            release_hook_leases(self._leases)
