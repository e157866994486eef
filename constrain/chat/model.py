"""The model interfaces that the chat layer depends on."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from constrain.chat.messages import Messages
from constrain.matchers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from PIL.Image import Image


class ChatModel(Protocol):
    """The tokenizer and chat templates of a model."""

    @property
    def name(self) -> str:
        """The model's name, used in results and error messages."""

    @property
    def vocabulary(self) -> Vocabulary:
        """The model's tokens as bytes."""

    @property
    def chat_templates(self) -> Mapping[str, str]:
        """The Jinja templates by name: "default", and optionally "tool_use" for tool calling."""

    def tokenize(self, text: str, *, first: bool) -> list[int]:
        """Tokenize `text`, parsing special token names. `first` adds the prompt's start tokens."""

    def render(self, template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
        """Render `template` with `messages` and `variables`, up to the start of the reply."""


@runtime_checkable
class VisionModel(ChatModel, Protocol):
    """A `ChatModel` that may support image inputs."""

    def tokenize_with_images(self, text: str, images: Sequence[Image]) -> tuple[list[int], object]:
        """Tokenize the escaped prompt `text`, with placeholder tokens at each media marker.

        Return the tokens and the backend-specific inputs that are needed to evaluate `images`.
        """
