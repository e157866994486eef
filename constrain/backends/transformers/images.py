"""Image inputs for transformers vision models, encoded by the model's processor."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from constrain.chat import escaping
from constrain.chat.images import MEDIA_MARKER
from constrain.chat.messages import Message
from constrain.errors import InvalidOption

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageInputs(NamedTuple):
    prompt_token_count: int
    tensors: dict[str, Any]
    """The inputs of the prefill pass other than `input_ids`."""


def convert_to_content_parts(message: Message) -> Message:
    """Convert the content of `message` to the list of parts that vision chat templates require.

    Each media marker becomes an image part, for which the template renders its image tokens.
    """
    content = message["content"]
    if not content:
        return message
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {
        **message,
        "content": [subpart for part in parts for subpart in _split_at_media_markers(part)],
    }


def _split_at_media_markers(part: dict[str, Any]) -> list[dict[str, Any]]:
    if MEDIA_MARKER not in part.get("text", ""):
        return [part]
    parts: list[dict[str, Any]] = []
    for text in part["text"].split(MEDIA_MARKER):
        parts += (
            [{"type": "image"}, {"type": "text", "text": text}] if text else [{"type": "image"}]
        )
    return parts[1:]


def encode_image_prompt(
    processor: Any, text: str, images: Sequence[Image]
) -> tuple[list[int], ImageInputs]:
    """Return the prompt tokens and the image inputs that `processor` produces."""
    bos_token = processor.tokenizer.bos_token
    try:
        inputs = processor(
            text=[escaping.escape_for_external_tokenizer(text)],
            images=[list(images)],
            add_special_tokens=not (bos_token and text.startswith(bos_token)),
            return_tensors="pt",
        )
    except ValueError as error:
        raise InvalidOption(f"the model's processor rejected the images: {error}") from error
    tokens = inputs.pop("input_ids")[0].tolist()
    inputs.pop("attention_mask", None)
    return tokens, ImageInputs(len(tokens), dict(inputs))


def move_inputs_to_device(inputs: ImageInputs, model: Any) -> dict[str, Any]:
    def move_value(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    return {name: move_value(value) for name, value in inputs.tensors.items()}
