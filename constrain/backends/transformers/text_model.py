"""The tokenizer methods of `ChatModel` for a transformers tokenizer. torch is not required."""

from collections.abc import Mapping
from typing import Any

from constrain.chat.messages import Messages


class TokenizerChatModel:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def tokenize(self, text: str, *, first: bool) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=first)
        bos_prefix = [self._tokenizer.bos_token_id]
        if first and tokens[:2] == bos_prefix * 2:
            return tokens[1:]
        return bos_prefix if first and not tokens and bos_prefix != [None] else tokens

    @property
    def chat_templates(self) -> dict[str, str]:
        templates = self._tokenizer.chat_template
        return {"default": templates} if isinstance(templates, str) else templates or {}

    def render(self, template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=True,
            **variables,
        )
        return text
