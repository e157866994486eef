"""The constraint, settings and results of one `activate` block."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from constrain.activation.hooks import HookLease
from constrain.activation.patches import PatchSet
from constrain.chat.model import ChatModel
from constrain.chat.prompts import PromptEncoder
from constrain.constraints.base import Constraint
from constrain.decoding.options import Dialect, Options
from constrain.engine.host_cursor import Cursor
from constrain.matchers.vocabulary import Vocabulary
from constrain.results import Generation

_OUTPUT_OPTION_NAMES = ("on_budget", "on_spoiled", "answer_first", "time_limit")
_CHAT_OPTION_NAMES = ("thinking", "chat_template_kwargs")


class HookTarget(Protocol):
    """An object on which an activation installs hooks."""

    llm: Any

    def hold(self) -> HookLease: ...


class ActivationBase[T = Any]:
    """Internal: the state of an activation that the backend hooks use."""

    def __init__(
        self,
        constraint: Constraint[T] | None,
        hook_targets: tuple[HookTarget, ...],
        settings: Options,
        vocabulary: Vocabulary | None = None,
        tokenizer: Any = None,
        dialect: Dialect | None = None,
    ) -> None:
        self.constraint = constraint
        self.results: list[Generation[T]] = []
        self.hook_targets = hook_targets
        """The targets whose hooks must stay installed while any work is inside the activation."""
        self.model_targets = tuple(
            target for target in hook_targets if not isinstance(target, PatchSet)
        )
        self._exit_callbacks: list[Callable[[Any], None]] | None = []
        self.settings = settings
        self.vocabulary = vocabulary
        self.tokenizer = tokenizer
        self.dialect = dialect

    @property
    def output_options(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in _OUTPUT_OPTION_NAMES}

    @property
    def chat_settings(self) -> dict[str, Any]:
        """The keyword arguments for `PromptEncoder` that the user set."""
        settings = {name: getattr(self.settings, name) for name in _CHAT_OPTION_NAMES}
        return {name: value for name, value in settings.items() if value is not None}

    def applies_to(self, llm: object) -> bool:
        return any(target.llm is llm for target in self.model_targets)

    def add_exit_callback(self, callback: Callable[[Any], None]) -> None:
        """Register `callback` to be called with this activation when its `with` block exits.

        If the block has already exited and only its background work remains, `callback` is never
        called.
        """
        if (callbacks := self._exit_callbacks) is not None:
            callbacks.append(callback)

    def run_exit_callbacks(self) -> None:
        callbacks, self._exit_callbacks = self._exit_callbacks, None
        for callback in callbacks or ():
            callback(self)

    def create_prompt_encoder(
        self, model: ChatModel, template: str | None = None, **variables: Any
    ) -> PromptEncoder:
        """Return the prompt encoder for a call that adds `variables` to the chat template."""
        settings = self.chat_settings
        call_variables = {name: value for name, value in variables.items() if value is not None}
        if call_variables:
            activation_variables: Mapping[str, Any] = settings.get("chat_template_kwargs", {})
            settings["chat_template_kwargs"] = {**activation_variables, **call_variables}
        return PromptEncoder(model, self.constraint, chat_template=template, **settings)


class Activation[T = Any](ActivationBase[T]):
    """The state of one `with` block, as returned by entering `activate`."""

    constraint: Constraint[T] | None
    """The active constraint, or None if calls are unconstrained."""
    results: list[Generation[T]]
    """One `Generation` for each output that this activation has constrained."""

    @property
    def options(self) -> dict[str, Any]:
        """The activation's settings as options of `generate`, for a wrapper that calls it."""
        return self.output_options | self.chat_settings

    def cursor(
        self,
        max_tokens: int | None = None,
        end_tokens: list[int] | None = None,
        *,
        banned_tokens: Iterable[int] = (),
        leading_space: bool = False,
        prompt: Sequence[int] = (),
    ) -> Cursor[T]:
        """Return a new `Cursor` for one output. The arguments are those of `Cursor`."""
        assert self.constraint is not None and self.vocabulary is not None
        return Cursor(
            self.constraint,
            self.vocabulary,
            max_tokens,
            end_tokens=end_tokens,
            banned_tokens=banned_tokens,
            leading_space=leading_space,
            prompt=prompt,
            **self.output_options,
        )
