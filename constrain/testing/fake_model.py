"""`FakeModel`, with its backend and adapter."""

import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pydantic

from constrain.activation.dispatcher import Dispatcher
from constrain.activation.hooks import uninstall_noop
from constrain.backends import registry
from constrain.backends.adapter import Adapter
from constrain.chat import escaping
from constrain.chat import images as chat_images
from constrain.chat.messages import Messages
from constrain.chat.prompts import create_turn_editor
from constrain.constraints.reply import ReplySpec
from constrain.decoding.options import Options
from constrain.decoding.protocols import LoraScales, Session
from constrain.decoding.request_binding import PerRequestBackend, RequestBinding
from constrain.errors import GenerationFailed, InvalidOption
from constrain.matchers.vocabulary import LogitsArray, Vocabulary
from constrain.testing import vocabulary as fake_vocabulary
from constrain.testing.completions import LlamaCompletionMixin
from constrain.testing.scripted_session import ReplyScript

_EXHAUSTED = object()


class FakeModel(LlamaCompletionMixin):
    """A model that generates scripted replies through the real token masks.

    A reply that violates the constraint raises `SpoiledValue` or `InvalidOutput`.

    Args:
        replies: One reply per call, in order, or a function that returns the reply for a prompt.
            A reply is a value, a text, a result of `answer`, a result of `call` or a list of
            those, or an exception to raise.
        context_size: The context size in tokens. A token has up to three letters.
    """

    prompts: list[str]
    """The prompts that the model has received, including the chat template's markup."""

    def __init__(
        self, replies: Iterable[Any] | Callable[[str], Any], *, context_size: int = 32768
    ) -> None:
        if isinstance(replies, str | Mapping | pydantic.BaseModel):
            raise InvalidOption(
                f"replies must be a list or a function, not a {type(replies).__name__}; "
                "wrap a single reply in a list"
            )
        self.prompts = []
        self.context_size = context_size
        self._replies = replies if callable(replies) else iter(replies)

    def pop_next_reply(self, prompt: str) -> Any:
        """Internal: record `prompt` and return its reply. Only the decoding thread calls this."""
        self.prompts.append(prompt)
        replies = self._replies
        reply = replies(prompt) if callable(replies) else next(replies, _EXHAUSTED)
        if reply is _EXHAUSTED:
            call_count = len(self.prompts)
            raise GenerationFailed(
                f"the fake model has no reply for call {call_count}; add one to replies. "
                f"The prompt ends with {prompt[-300:]!r}"
            )
        if isinstance(reply, Exception):
            raise reply
        return reply


class _GreedySampler:
    def pick(self, scores: LogitsArray) -> int:
        return int(scores.argmax())

    def accept(self, token: int) -> None:
        """Ignore `token`, because this sampler applies no penalties."""


class _FakeBackend(PerRequestBackend):
    name = "fake"
    chat_templates = types.MappingProxyType({"default": fake_vocabulary.CHAT_TEMPLATE})

    def __init__(self, model: FakeModel) -> None:
        self._model = model
        self.context_size = model.context_size
        self.vocabulary = fake_vocabulary.get_vocabulary()

    def tokenize(self, text: str, *, first: bool) -> list[int]:
        return fake_vocabulary.tokenize_text(text)

    def render(self, template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
        return fake_vocabulary.render_chat_template(template, messages, variables)

    def tokenize_with_images(self, text: str, images: Sequence[object]) -> tuple[list[int], object]:
        return escaping.tokenize_escaped_text(
            self, text.replace(chat_images.MEDIA_MARKER, fake_vocabulary.IMAGE_TOKEN)
        ), images

    def check(self, options: Options) -> None:
        """Accept all options."""

    def sampler(self, options: Options, seed: int) -> _GreedySampler:
        return _GreedySampler()

    def open_session(self, slots: int, lora: LoraScales) -> Session:
        raise NotImplementedError("FakeModel opens one session per request, in bind_request")

    def bind_request(self, prompt: Sequence[int], reply: ReplySpec) -> RequestBinding:
        def get_scripted_reply() -> Any:
            return self._model.pop_next_reply(self.vocabulary.shown(prompt))

        script = ReplyScript(
            prompt, reply, get_scripted_reply, create_turn_editor(self, prompt).assistant_header
        )
        return RequestBinding(script.open_session, script.validate_output)


class _FakeAdapter(Adapter):
    name = "constrain.testing.FakeModel"

    def supports(self, llm: Any) -> bool:
        return isinstance(llm, FakeModel)

    def vocabulary(self, llm: Any, tokenizer: Any) -> Vocabulary:
        return fake_vocabulary.get_vocabulary()

    def install(self, llm: Any, dispatcher: Dispatcher) -> Callable[[], None]:
        return uninstall_noop

    def host(self, llm: Any, tokenizer: Any) -> _FakeBackend:
        return _FakeBackend(llm)


registry.register_adapter(_FakeAdapter())
