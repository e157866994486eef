"""The interface through which an adapter's hooks access the open activations."""

from collections.abc import Callable
from typing import Any

from constrain.activation import hooks, propagation, threads
from constrain.activation.activation import Activation
from constrain.activation.context import find_constraining_activation, get_open_activations

type InstallCallback = Callable[[Any, Dispatcher], hooks.UninstallCallback]


class Dispatcher:
    """An adapter's access to the activations that are open on one object."""

    def __init__(self, llm: object, install: InstallCallback) -> None:
        self.llm: Any = llm
        self._install = install

    def current(self) -> Activation | None:
        """Return the activation that constrains a call in the current context, or None."""
        return find_constraining_activation(self.llm)

    def hold(self) -> hooks.HookLease:
        """Return a context manager that keeps the hooks installed after all activations end."""
        return hooks.HookLease(self.llm, lambda: self._install(self.llm, self))

    @staticmethod
    def carry[T](result: T) -> T:
        """Bind a coroutine or generator to the currently open activations, wherever it runs.

        Any other `result` is returned unchanged.
        """
        activations = get_open_activations()
        return propagation.propagate_activations(result, activations) if activations else result

    @staticmethod
    async def in_thread[T](function: Callable[[], T]) -> T:
        """Run the blocking `function` in a worker thread, inside the currently open activations.

        Cancelling the awaiting task stops the constrained generations that `function` starts.
        """
        return await threads.run_in_thread_pool(function)
