"""The `Host` implementation for transformers models."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from constrain.backends.transformers import internals
from constrain.backends.transformers.device_lock import (
    DeviceLockedSession,
    lock_device,
    requires_device_lock,
)
from constrain.backends.transformers.hybrid_session import HybridSession
from constrain.backends.transformers.images import convert_to_content_parts, encode_image_prompt
from constrain.backends.transformers.long_rope_session import (
    LongRopeSession,
    get_short_rope_max_length,
)
from constrain.backends.transformers.packed_session import (
    PackedSession,
    can_pack_sequences,
    is_hybrid,
)
from constrain.backends.transformers.separate_session import SeparateSession
from constrain.backends.transformers.text_model import TokenizerChatModel
from constrain.backends.transformers.vocabulary import get_text_tokenizer
from constrain.chat.messages import Messages
from constrain.decoding.options import Options
from constrain.decoding.protocols import LoraScales, Sampler, Session
from constrain.decoding.sampling import DefaultSampler, validate_sampler_options
from constrain.engine.slots import PREFIX_SLOT_COUNT
from constrain.errors import InvalidOption, UnsupportedModel
from constrain.matchers.vocabulary import Vocabulary
from constrain.utils.fork_safety import pause_openmp_before_fork

if TYPE_CHECKING:
    from PIL.Image import Image

_FALLBACK_CONTEXT_SIZE = 2048


class TransformersHost(TokenizerChatModel):
    def __init__(self, model: Any, tokenizer: Any, vocabulary: Vocabulary) -> None:
        if model.config.is_encoder_decoder:
            raise UnsupportedModel(
                "an encoder-decoder model works only in a with-block; use constrain.activate"
            )
        internals.validate_model(model)
        pause_openmp_before_fork(internals.get_library_path())
        self._model = model
        super().__init__(get_text_tokenizer(tokenizer))
        self._processor = None if self._tokenizer is tokenizer else tokenizer
        self.vocabulary = vocabulary
        self.name: str = model.name_or_path
        max_position_count = getattr(
            model.config.get_text_config(), "max_position_embeddings", None
        )
        self.context_size: int = max_position_count or _FALLBACK_CONTEXT_SIZE

    def check(self, options: Options) -> None:
        validate_sampler_options(options)
        if options.draft is not None:
            options.draft.check(self.vocabulary)
            if not can_pack_sequences(self._model) or is_hybrid(self._model):
                raise InvalidOption(
                    f"draft= requires a cache that supports rollback, and the cache of {self.name} "
                    "does not; omit draft="
                )

    @property
    def chat_templates(self) -> dict[str, str]:
        templates = getattr(self._processor, "chat_template", None)
        return (
            {"default": templates}
            if isinstance(templates, str)
            else templates or super().chat_templates
        )

    def render(self, template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
        if self._processor is not None:
            messages = list(map(convert_to_content_parts, messages))
        return super().render(template, messages, variables)

    def sampler(self, options: Options, seed: int) -> Sampler:
        return DefaultSampler(options, seed)

    def tokenize_with_images(self, text: str, images: Sequence[Image]) -> tuple[list[int], object]:
        if self._processor is None:
            raise UnsupportedModel(
                f"{self.name} has no image processor. If it is a vision model, load it with "
                'task="image-text-to-text", or pass its processor as tokenizer='
            )
        return encode_image_prompt(self._processor, text, images)

    def open_image_session(self, image_inputs: Any, lora: LoraScales) -> Session:
        return self._add_device_lock(SeparateSession(self._model, 1, image_inputs))

    def open_session(self, slots: int, lora: LoraScales) -> Session:
        with lock_device(self._model.device):
            return self._add_device_lock(self._create_session(slots))

    def _add_device_lock(self, session: Session) -> Session:
        if requires_device_lock(self._model.device):
            return cast(Session, DeviceLockedSession(session))
        return session

    def _create_session(self, slot_count: int) -> Session:
        """Create a session of the class that the model's architecture requires."""
        if not can_pack_sequences(self._model):
            return SeparateSession(self._model, slot_count + PREFIX_SLOT_COUNT)
        if is_hybrid(self._model):
            return HybridSession(self._model, slot_count + PREFIX_SLOT_COUNT, self.context_size)
        if (short_max_length := get_short_rope_max_length(self._model)) is not None:
            return LongRopeSession(self._model, slot_count, self.context_size, short_max_length)
        return PackedSession(self._model, slot_count, self.context_size)
