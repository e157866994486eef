"""The `Host` implementation for `llama_cpp.Llama`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from llama_cpp import Llama
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from constrain.backends.drivers import get_model_driver
from constrain.backends.llama_cpp import internals
from constrain.backends.llama_cpp.sessions.context_lock import ContextLease
from constrain.backends.llama_cpp.sessions.lifetime import ModelLifetime
from constrain.backends.llama_cpp.sessions.native_session import NativeContextSession
from constrain.backends.llama_cpp.sessions.resources import (
    ContextAllocationError,
    get_llama_resources,
)
from constrain.backends.llama_cpp.sessions.sampling import LlamaSampler
from constrain.backends.llama_cpp.sessions.session import LlamaSession, can_rewind
from constrain.backends.llama_cpp.sessions.vocabulary import tokenize_text
from constrain.chat import escaping
from constrain.chat.images import MEDIA_MARKER
from constrain.chat.messages import Messages
from constrain.decoding.options import Options
from constrain.decoding.protocols import LoraScales, Sampler, Session
from constrain.errors import InvalidOption, UnsupportedModel

if TYPE_CHECKING:
    from PIL.Image import Image

_CHAT_TEMPLATE_KEY = "tokenizer.chat_template"
_get_chat_formatter = functools.lru_cache(16)(Jinja2ChatFormatter)


class LlamaHost:
    def __init__(self, llm: Llama) -> None:
        if llm.model_params.vocab_only:
            raise UnsupportedModel(
                "a Llama with vocab_only=True cannot generate; load it with vocab_only=False"
            )
        self._llm = llm
        self._resources = get_llama_resources(llm)
        self.name = llm.model_path
        self.vocabulary = self._resources.vocabulary
        with self._resources.lifetime.keep_alive():
            self.context_size = llm.n_ctx()
            self.start_token = llm.token_bos()
            self._end_token = llm.token_eos()
            self._can_rewind = can_rewind(llm)

    def check(self, options: Options) -> None:
        self._resources.load_lora_adapters(self._llm, options.lora or {})
        if options.draft is not None:
            options.draft.check(self.vocabulary)
            if not self._can_rewind:
                raise InvalidOption(
                    f"draft= requires a cache that supports rollback, and the cache of {self.name} "
                    "does not; omit draft="
                )

    def tokenize(self, text: str, *, first: bool) -> list[int]:
        with self._resources.lifetime.keep_alive():
            tokens = tokenize_text(
                internals.get_native_model(self._llm).vocab, text, first, parse_special=True
            )
        if first and tokens[:2] == [self.start_token] * 2:
            return tokens[1:]
        if first and not tokens and self.start_token >= 0:
            return [self.start_token]
        return tokens

    @property
    def chat_templates(self) -> dict[str, str]:
        keys = {"default": _CHAT_TEMPLATE_KEY, "tool_use": f"{_CHAT_TEMPLATE_KEY}.tool_use"}
        metadata = self._llm.metadata
        return {name: metadata[key] for name, key in keys.items() if key in metadata}

    def render(self, template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
        untyped_messages: Any = messages
        variables = dict(variables)
        eos_text = variables.pop("eos_token", self._get_token_text(self._end_token))
        bos_text = variables.pop("bos_token", self._get_token_text(self.start_token))
        return _get_chat_formatter(template, eos_text, bos_text)(
            messages=untyped_messages, **variables
        ).prompt

    def _get_token_text(self, token: int) -> str:
        return self.vocabulary.pieces[token].decode() if token >= 0 else ""

    def sampler(self, options: Options, seed: int) -> Sampler:
        return LlamaSampler(options, seed, len(self.vocabulary))

    def open_session(self, slots: int, lora: LoraScales) -> Session:
        """Open a session. A single call borrows the native context, which needs no extra memory.

        A model that cannot rewind uses the batch context even then, because the native context has
        only one sequence and therefore no slot for a cached prefix.
        """
        can_use_native_context = not lora and self._llm.draft_model is None
        if slots == 1 and can_use_native_context and self._can_rewind:
            session = self._borrow_native_context(blocking=False)
            if session is not None:
                return session
        try:
            return self._resources.get_batch_session(self._llm, slots, lora)
        except ContextAllocationError as error:
            if not can_use_native_context:
                raise
            warnings.warn(f"{error}. Calls will run one at a time", RuntimeWarning, stacklevel=2)
        session = self._borrow_native_context(blocking=True)
        assert session is not None
        return session

    def tokenize_with_images(self, text: str, images: Sequence[Image]) -> tuple[list[int], object]:
        # The import is lazy because it loads the mtmd library.
        from constrain.backends.llama_cpp.sessions.images import ImagePrompt

        first_segment, *other_segments = text.split(MEDIA_MARKER)
        if len(other_segments) != len(images):
            raise InvalidOption(
                f"the chat template rendered {len(other_segments)} image markers for "
                f"{len(images)} images; it must render each image exactly once"
            )
        with self._resources.lifetime.keep_alive():
            prompt = ImagePrompt(self._llm)
            prompt.tokens += escaping.tokenize_escaped_text(self, first_segment)
            bos_prefix = self.tokenize("a", first=True)[:1]
            if bos_prefix == [self.start_token] != prompt.tokens[:1]:
                prompt.tokens[:0] = bos_prefix
            for image, segment in zip(images, other_segments, strict=True):
                prompt.add_image(image)
                prompt.tokens += escaping.tokenize_escaped_text(self, segment)
        return prompt.tokens, prompt

    def open_image_session(self, image_inputs: Any, lora: LoraScales) -> Session:
        from constrain.backends.llama_cpp.sessions.images import ImageSession

        if lora:
            raise InvalidOption(
                "lora= cannot be combined with images; load the model with lora_path= instead"
            )
        create_session = functools.partial(ImageSession, prompt=image_inputs)
        if self._resources.context_lock.is_held_by_current_thread:
            return create_session(self._llm, self._resources.lifetime)
        session = self._borrow_native_context(blocking=True, create_session=create_session)
        assert session is not None
        return session

    def _borrow_native_context(
        self,
        blocking: bool,
        create_session: Callable[[Llama, ModelLifetime], LlamaSession] = NativeContextSession,
    ) -> Session | None:
        """Return a session that leases the native context, or None if busy and not `blocking`."""

        def run_until_released() -> None:
            get_model_driver(self._llm, self).wait_until(lambda: lease.is_released)

        lease = ContextLease(self._resources.context_lock, on_preempt=run_until_released)
        with contextlib.ExitStack() as exit_stack:
            exit_stack.callback(lease.release)
            if blocking:
                lease.acquire()
            elif not lease.try_acquire():
                return None
            with self._resources.lifetime.keep_alive():
                session = create_session(self._llm, self._resources.lifetime)
            session.on_release = exit_stack.pop_all().close
            return session
