"""The interface that connects a backend or a model wrapper to this library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from constrain.activation.dispatcher import Dispatcher
from constrain.constraints.base import Constraint
from constrain.decoding.protocols import Host
from constrain.errors import UnsupportedModel
from constrain.matchers.vocabulary import Vocabulary


class Adapter(ABC):
    """Adds support for one type of LLM object to `activate` and the generation functions.

    An adapter for a model implements `vocabulary`, and also `host` to support `generate`.
    An adapter for a wrapper implements `unwrap` or `clients`.
    """

    name: str
    """The description of the supported objects in the message of `UnsupportedModel`."""

    @abstractmethod
    def supports(self, llm: Any) -> bool:
        """Return True if this adapter handles `llm`."""

    def unwrap(self, llm: Any) -> tuple[Any, Any] | None:
        """Return the wrapped model and its tokenizer (or None), or None if `llm` wraps no model."""
        return None

    def clients(self, llm: Any) -> Sequence[Any]:
        """Return the `openai` clients that a wrapper of a remote model calls, async ones first."""
        return ()

    def vocabulary(self, llm: Any, tokenizer: Any) -> Vocabulary:
        """Return the model's `Vocabulary`. Cache it, because every activation calls this method."""
        raise UnsupportedModel(
            f"the adapter for {self.name} provides no vocabulary; implement Adapter.vocabulary"
        )

    @abstractmethod
    def install(self, llm: Any, dispatcher: Dispatcher) -> Callable[[], None]:
        """Hook `llm` so that each call consults `dispatcher`. Return the uninstall function."""

    def host(self, llm: Any, tokenizer: Any) -> Host:
        """Return the `Host` that the generation functions run on. Every call requests one."""
        raise UnsupportedModel(
            f"{self.name} works only in a with-block, because its adapter does not implement "
            "Adapter.host; use constrain.activate"
        )


class RemoteAdapter(Adapter):
    """The internal base class for models that run on a server and expose no tokens."""

    @abstractmethod
    def validate_constraint(self, constraint: Constraint) -> None:
        """Raise if `constraint` cannot be serialized for a server."""
