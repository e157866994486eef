"""The fake model's vocabulary and chat template."""

import functools
import itertools
import json
import re
import string
from collections.abc import Mapping
from typing import Any

from constrain.chat.messages import Messages
from constrain.matchers.vocabulary import Vocabulary

IMAGE_TOKEN = "<|picture|>"
_END_TOKEN = "<|im_end|>"
_SPECIAL_TOKENS = ("<|im_start|>", _END_TOKEN, IMAGE_TOKEN)
_TAG_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_SPECIAL_TOKEN_PATTERN = re.compile(f"({'|'.join(map(re.escape, _SPECIAL_TOKENS))})")
_PUNCTUATION_PIECES = ('{"', '":', '",', ' "', '"}', '"]', '["', "},", "],", "\n\n", "  ")

CHAT_TEMPLATE = """\
{% if tools %}<|im_start|>system
You may call these tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}"""


@functools.cache
def get_vocabulary() -> Vocabulary:
    """Return the vocabulary. Pieces have up to three letters, for realistic token counts."""
    lowercase = string.ascii_lowercase
    pairs = itertools.product(f" {string.ascii_letters}", lowercase)
    triples = itertools.product(f" {lowercase}", lowercase, lowercase)
    texts = [
        *map("".join, itertools.chain(pairs, triples)),
        *_PUNCTUATION_PIECES,
        *_TAG_TOKENS,
        *_SPECIAL_TOKENS,
    ]
    pieces = [*(bytes([byte]) for byte in range(256)), *(text.encode() for text in texts)]

    def get_token_ids(names: tuple[str, ...]) -> list[int]:
        return [pieces.index(name.encode()) for name in names]

    return Vocabulary(
        pieces,
        end_tokens=get_token_ids((_END_TOKEN,)),
        special_tokens=get_token_ids(_SPECIAL_TOKENS),
        added_tokens=get_token_ids(_TAG_TOKENS),
    )


def tokenize_text(text: str) -> list[int]:
    vocabulary = get_vocabulary()
    special_token_ids = {
        vocabulary.pieces[token].decode(): token for token in vocabulary.special_tokens
    }
    tokens: list[int] = []
    for part in _SPECIAL_TOKEN_PATTERN.split(text):
        if part in special_token_ids:
            tokens.append(special_token_ids[part])
        else:
            tokens += vocabulary.spell_greedily(part.encode(errors="replace")) or ()
    return tokens


def render_chat_template(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    text: str = _compile_template(template).render(
        messages=messages, add_generation_prompt=True, **variables
    )
    return text


@functools.lru_cache(8)
def _compile_template(template: str) -> Any:
    # Import lazily, so that only programs that use `FakeModel` load Jinja.
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(template)
