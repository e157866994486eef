"""Views: shallow copies of an LLM that share its weights and add behaviour through mixins."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any, Literal, cast

from llama_index.core.base.llms.generic_utils import (
    messages_to_prompt as generic_messages_to_prompt,
)
from llama_index.core.llms import LLM, ChatMessage
from llama_index.core.llms.llm import default_completion_to_prompt

import constrain
from constrain_llama_index import adapter, internals
from constrain_llama_index.llm import render_chat_template, to_llama_index_llm

_MIXINS_KEY = "constrain_mixins"
_SETTINGS_KEY = "constrain_settings"

# The mixins are not Pydantic models. They precede the LLM's class in the MRO.
if TYPE_CHECKING:
    LLMMixinBase = Any
else:
    LLMMixinBase = object


@functools.cache
def _apply_mixin(mixin: type, base_class: type) -> type:
    if issubclass(base_class, mixin):
        return base_class
    return adapter.create_subclass(mixin, base_class, *vars(mixin).get("constrain_bases", ()))


def create_view(llm: Any, *mixins: type, **settings: Any) -> Any:
    """Return a view of `llm`, with `mixins` and `settings` added to any that `llm` has."""
    adapter.validate_llm_supported(llm)
    view = llm.model_copy()
    view_class = adapter.get_hooked_class(llm)
    binding_mixins = (
        (_BindingMixin, _RemoteBindingMixin)
        if adapter.is_instance_by_path(llm, adapter.OPENAI_CLASS_PATH)
        else (_BindingMixin,)
    )
    for mixin in (*binding_mixins, *mixins):
        view_class = _apply_mixin(mixin, view_class)
    object.__setattr__(view, "__class__", view_class)
    private_attributes = view.__pydantic_private__
    private_attributes[_MIXINS_KEY] = (*private_attributes.get(_MIXINS_KEY, ()), *mixins)
    private_attributes[_SETTINGS_KEY] = private_attributes.get(_SETTINGS_KEY, {}) | settings
    return view


def _create_configured_view(llm: Any, mixins: tuple[type, ...], settings: dict[str, Any]) -> Any:
    """Return a view that renders the model's chat template if `settings` enable that."""
    view = create_view(llm, *mixins, **settings)
    if settings.get("use_model_template"):
        view.messages_to_prompt = functools.partial(render_chat_template, llm)
    return view


class _BindingMixin(LLMMixinBase):  # type: ignore[misc]
    """The base mixin of every view. Completions run under the bound constraint, if any."""

    @property
    def constrain_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = self.__pydantic_private__[_SETTINGS_KEY]
        return settings

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickle the original LLM and the arguments that rebuild the view.

        The view's class is created at run time, so it cannot be pickled by name.
        """
        llm = adapter.copy_without_hooks(self)
        mixins = llm.__pydantic_private__.pop(_MIXINS_KEY)
        settings = llm.__pydantic_private__.pop(_SETTINGS_KEY)
        if settings.get("use_model_template"):
            llm.messages_to_prompt = generic_messages_to_prompt
        return _create_configured_view, (llm, mixins, settings)

    def enter_constraint_context(self) -> contextlib.AbstractContextManager[Any]:
        binding = self.constrain_settings.get("binding")
        if binding is not None:
            return constrain.activate(self, binding[0], **binding[1])
        # An unconstrained call must still be scheduled with the other calls on a shared model.
        return constrain.shared(self)

    def complete(self, *args: Any, **kwargs: Any) -> Any:
        with self.enter_constraint_context():
            return super().complete(*args, **kwargs)

    def stream_complete(self, *args: Any, **kwargs: Any) -> Any:
        with self.enter_constraint_context():
            return super().stream_complete(*args, **kwargs)


class _RemoteBindingMixin(LLMMixinBase):  # type: ignore[misc]
    """A mixin that binds an OpenAI wrapper's chat and async methods, which bypass `complete`."""


def _create_constrained_method(method_name: str) -> Any:
    def call_with_constraint(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.enter_constraint_context():
            return getattr(super(_RemoteBindingMixin, self), method_name)(*args, **kwargs)

    return call_with_constraint


for _method_name in (
    "chat",
    "stream_chat",
    "achat",
    "astream_chat",
    "acomplete",
    "astream_complete",
):
    setattr(_RemoteBindingMixin, _method_name, _create_constrained_method(_method_name))


def bind[L: LLM](
    llm: L,
    constraint: Any,
    *,
    on_budget: Literal["raise", "close"] = "raise",
    on_spoiled: Literal["raise", "keep"] = "raise",
    answer_first: bool | Literal["auto"] = "auto",
) -> L:
    """Return a view of `llm` that applies `constraint` to every call.

    `llm` is not modified. The keyword arguments have the same meaning as in `constrain.activate`.
    """
    compiled_constraint = None if constraint is None else constrain.as_constraint(constraint)
    options = {"on_budget": on_budget, "on_spoiled": on_spoiled, "answer_first": answer_first}
    view = create_view(to_llama_index_llm(llm), binding=(compiled_constraint, options))
    # Activate once, to raise immediately if the model does not support the constraint.
    with view.enter_constraint_context():
        return cast(L, view)


def rebind_constraint[L: LLM](llm: L, constraint: object, **overrides: Any) -> L:
    """Call `bind`, with the view's `on_budget` and `on_spoiled` as the defaults."""
    settings = llm.constrain_settings if isinstance(llm, _BindingMixin) else {}
    return bind(llm, constraint, **(settings.get("failure_options", {}) | overrides))


def create_chat_template_view[L: LLM](llm: L) -> L:
    """Return a view of `llm` that uses the model's chat template, unless a custom format is set."""
    llm = to_llama_index_llm(llm)
    if isinstance(llm, _ChatTemplateMixin) or adapter.is_instance_by_path(
        llm, adapter.OPENAI_CLASS_PATH
    ):
        return llm
    adapter.validate_llm_supported(llm)
    default_formatter = getattr(
        type(llm), "_tokenizer_messages_to_prompt", generic_messages_to_prompt
    )
    has_custom_chat_format = (
        getattr(llm.messages_to_prompt, "__func__", llm.messages_to_prompt) is not default_formatter
    )
    query_template = getattr(llm.query_wrapper_prompt, "template", "{query_str}")
    has_custom_completion_format = (
        llm.completion_to_prompt is not default_completion_to_prompt
        or query_template != "{query_str}"
    )
    has_template = _has_chat_template(llm)
    use_model_template = has_template and not (
        has_custom_chat_format or has_custom_completion_format
    )
    is_chat = has_custom_chat_format or use_model_template
    settings = {
        "has_template": has_template,
        "use_model_template": use_model_template,
        "is_chat": is_chat,
        "wrap_completion_prompt": is_chat and not has_custom_completion_format,
    }
    return cast(L, _create_configured_view(llm, (_ChatTemplateMixin,), settings))


def _has_chat_template(llm: LLM) -> bool:
    try:
        constrain.chat_prompt(llm, [{"role": "user", "content": "."}])
    except constrain.UnsupportedModel:
        return False
    return True


class _ChatTemplateMixin(LLMMixinBase):  # type: ignore[misc]
    """A mixin that formats completion prompts as user messages of a chat."""

    @property
    def metadata(self) -> Any:
        base_metadata = super().metadata
        is_chat = base_metadata.is_chat_model or self.constrain_settings["is_chat"]
        return base_metadata.model_copy(update={"is_chat_model": is_chat})

    def _format_completion_prompt(self, prompt: str, formatted: bool) -> tuple[str, bool]:
        """Return the `prompt` and `formatted` arguments for the base class's method."""
        if formatted or not self.constrain_settings["wrap_completion_prompt"]:
            return prompt, formatted
        messages = internals.prepend_system_prompt(self, [ChatMessage(role="user", content=prompt)])
        return self.messages_to_prompt(messages), True

    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> Any:
        return super().complete(*self._format_completion_prompt(prompt, formatted), **kwargs)

    def stream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> Any:
        return super().stream_complete(*self._format_completion_prompt(prompt, formatted), **kwargs)
