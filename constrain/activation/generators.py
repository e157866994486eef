"""Activations that are opened inside a generator.

A generator runs in the context of the caller that resumes it, and Python has no hook for
suspension. Only the generator's frame can therefore distinguish its calls from those of its
consumer.
"""

import inspect
from contextvars import ContextVar
from types import FrameType

from constrain.activation.activation import Activation

_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_CONTEXT_MANAGER_PACKAGES = ("contextlib", "_pytest", "pytest_asyncio")
"""Packages that run a generator as a context manager, whose activation must outlast `yield`."""

_open_entries: list[GeneratorEntry] = []
_context_probe = ContextVar[None]("constrain_probe")


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _GENERATOR_FLAGS)


def _is_context_manager_frame(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in _CONTEXT_MANAGER_PACKAGES or frame.f_code.co_name in (
        "__enter__",
        "__aenter__",
    )


def find_entering_generator_frame(frame: FrameType | None) -> FrameType | None:
    """Return the frame of the generator whose `with` statement `frame` is entering, or None."""
    while frame is not None:
        caller_frame: FrameType | None = frame
        while caller_frame is not None and _is_generator(caller_frame):
            caller_frame = caller_frame.f_back
        if caller_frame is None or not _is_context_manager_frame(caller_frame):
            return frame if _is_generator(frame) else None
        frame = caller_frame.f_back
    return None


class GeneratorEntry:
    """A context entry for an activation that applies only while its generator runs."""

    def __init__(self, frame: FrameType, activation: Activation) -> None:
        self.frame: FrameType | None = frame
        self.activations: tuple[Activation, ...] = (activation,)
        self._token = _context_probe.set(None)
        _open_entries.append(self)

    def close(self) -> None:
        """Release the frame and the activation, because context copies can retain this entry."""
        _open_entries.remove(self)
        self.frame = None
        self.activations = ()
        del self._token

    def is_inherited_by_current_context(self) -> bool:
        """Return True if the current context is a copy that runs work for the running generator."""
        return self._is_running() and not self._is_in_original_context()

    def _is_running(self) -> bool:
        """Return True between a resumption and the next yield, also during an await."""
        generator = self.frame and self.frame.f_generator
        if inspect.isasyncgen(generator):
            return generator.ag_running
        return inspect.isgenerator(generator) and generator.gi_running

    def _is_in_original_context(self) -> bool:
        """Return True in the context that created this entry, where the consumer also runs.

        A `ContextVar` token can be reset only in the context that created it.
        """
        try:
            _context_probe.reset(self._token)
        except ValueError, RuntimeError, AttributeError:
            return False
        self._token = _context_probe.set(None)
        return True


def find_call_stack_activations() -> tuple[Activation, ...]:
    """Return the activations of the generators on the call stack, innermost last."""
    if not _open_entries:
        return ()
    activations_by_frame: dict[FrameType | None, tuple[Activation, ...]] = {}
    for entry in list(_open_entries):
        activations_by_frame[entry.frame] = (
            activations_by_frame.get(entry.frame, ()) + entry.activations
        )
    activations: tuple[Activation, ...] = ()
    frame = inspect.currentframe()
    while frame is not None:
        activations = activations_by_frame.get(frame, ()) + activations
        frame = frame.f_back
    return activations
