"""A minimal chat template for each model family, and a scripted model that uses them."""

import re

import numpy as np

import constrain
from constrain.backends.llama_cpp.sessions.sampling import LlamaSampler
from support import scripted_model

CONTROL_TOKEN_TEXTS = [
    *("<turn>", "<go>", "<end>", "<s>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<channel|>"),
    *("<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|start|>", "<|channel>"),
]
ADDED_TOKEN_TEXTS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
WORDS = [
    *scripted_model.WORDS,
    ' {"',
    '"}}\n',
    "}}\n",
    '"}}',
    ">\n",
    "city",
    "weather",
    "arguments",
]
PIECES = [
    *scripted_model.PIECES[:256],
    *(text.encode() for text in [*WORDS, *ADDED_TOKEN_TEXTS, *CONTROL_TOKEN_TEXTS]),
]
TOKEN_IDS = {name: PIECES.index(name.encode()) for name in ADDED_TOKEN_TEXTS + CONTROL_TOKEN_TEXTS}
VOCABULARY = constrain.Vocabulary(
    PIECES,
    end_tokens=[TOKEN_IDS["<end>"]],
    special_tokens=[TOKEN_IDS[name] for name in CONTROL_TOKEN_TEXTS],
    added_tokens=[TOKEN_IDS[name] for name in ADDED_TOKEN_TEXTS],
)


def build_chat_template(
    call_template="", generation_header="", turn_prefix="", calls_prefix="", calls_suffix=""
):
    """Return a Jinja chat template.

    `call_template` renders one tool call, which is bound to `c`. If it is empty, the template has
    no tool support.
    """
    tools = "{% if tools %}<turn>tools {{ tools | tojson }}{% endif %}" if call_template else ""
    calls = (
        f"{{% if m.tool_calls %}}{calls_prefix}{{% for each in m.tool_calls %}}"
        f"{{% set c = each.function %}}{call_template}{{% endfor %}}{calls_suffix}{{% endif %}}"
    )
    turn = (
        f"{turn_prefix}<turn>{{{{ m.role }}}} {{{{ m.content }}}}{calls if call_template else ''}"
    )
    return f"{tools}{{% for m in messages %}}{turn}{{% endfor %}}<go>{generation_header}"


def build_template_guard(condition):
    """Return a Jinja fragment that raises an exception if `condition` is true."""
    return f"{{% if {condition} %}}{{{{ raise_exception('not for this model') }}}}{{% endif %}}"


ARGUMENTS_TEMPLATE = "{{ c.arguments | tojson }}"
JSON_CALL_TEMPLATE = '{"name": "{{ c.name }}", "arguments": ' + ARGUMENTS_TEMPLATE + "}"
HERMES_CALL_TEMPLATE = f"<tool_call>\n{JSON_CALL_TEMPLATE}\n</tool_call>"
REASONING_DISABLED_CONDITION = "enable_thinking is defined and not enable_thinking"
TEMPLATES = {
    "plain": build_chat_template(),
    "hermes": build_chat_template(HERMES_CALL_TEMPLATE),
    "llama3": build_chat_template(
        '{"name": "{{ c.name }}", "parameters": ' + ARGUMENTS_TEMPLATE + "}",
        turn_prefix=build_template_guard("m.tool_calls and m.tool_calls | length > 1"),
    ),
    "mistral": build_chat_template(
        "[TOOL_CALLS]{{ c.name }}[ARGS]" + ARGUMENTS_TEMPLATE,
        turn_prefix=build_template_guard("m.role == 'tool' and m.tool_call_id | length != 9"),
    ),
    "mistral list": build_chat_template(
        JSON_CALL_TEMPLATE, calls_prefix="[TOOL_CALLS][", calls_suffix="]"
    ),
    "harmony": build_chat_template(
        " to=functions.{{ c.name }}<|channel|>commentary<|message|>" + ARGUMENTS_TEMPLATE,
        generation_header="{# <|channel|>analysis<|message|> <|channel|>final<|message|> #}"
        "<|end|><|start|>assistant",
    ),
    "xml": build_chat_template(
        "<tool_call><function={{ c.name }}>" + ARGUMENTS_TEMPLATE + "</function></tool_call>"
    ),
    "always thinks": build_chat_template(generation_header="<think>{{ '\\n' }}"),
    "opens": build_chat_template(
        HERMES_CALL_TEMPLATE,
        f"<think>{{% if {REASONING_DISABLED_CONDITION} %}}</think>{{% endif %}}",
    ),
    "leaves it": build_chat_template(
        HERMES_CALL_TEMPLATE,
        f"{{% if {REASONING_DISABLED_CONDITION} %}}<think></think>{{% endif %}}",
    ),
    "channel": build_chat_template(
        generation_header="{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}"
    ),
    "raises on system": build_chat_template(turn_prefix=build_template_guard("m.role == 'system'")),
    "drops system": "{% for m in messages if m.role in ('user', 'assistant') %}"
    "<turn>{{ m.content }}{% endfor %}<go>",
    "alternates": build_chat_template(
        turn_prefix=build_template_guard("(m.role == 'user') != (loop.index0 % 2 == 0)")
    ),
    "wants parts": "{% for m in messages %}<turn>{% for p in m.content %}{{ p.text }}{% endfor %}"
    "{% endfor %}<go>",
    "last only": "<turn>{{ messages[-1].content }}<go>",
}


def tokenize(text):
    parts = re.split(f"({'|'.join(map(re.escape, TOKEN_IDS))})", text)
    tokens = []
    for index, part in enumerate(parts):
        tokens += [TOKEN_IDS[part]] if index % 2 else VOCABULARY.spell_greedily(part.encode())
    return tokens


def decode_tokens(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace")


class ScriptedChatModel(scripted_model.ScriptedModel):
    """A model whose logits favor generating `script` after <go>, or are random if it is None.

    `script` must therefore start with the template's generation header.
    """

    vocabulary = VOCABULARY

    def __init__(self, family, script="", enable_bos_token=False):
        super().__init__(
            self._compute_random_logits if script is None else self._compute_scripted_logits
        )
        self.chat_templates = {"default": TEMPLATES.get(family, family)}
        self.script = script
        self.enable_bos_token = enable_bos_token

    def tokenize(self, text, *, first):
        return [TOKEN_IDS["<s>"]] * (first and self.enable_bos_token) + tokenize(text)

    def sampler(self, options, seed):
        return LlamaSampler(options, seed, len(PIECES))

    def _compute_random_logits(self, tokens):
        logits = np.resize(scripted_model.compute_random_logits(tokens), len(PIECES))
        logits[list(TOKEN_IDS.values())] += 2
        return logits

    def _compute_scripted_logits(self, tokens):
        generated_bytes = b"".join(PIECES[token] for token in tokens).rpartition(b"<go>")[2]
        script_bytes = self.script.encode()
        remaining_bytes = (
            script_bytes[len(generated_bytes) :]
            if script_bytes.startswith(generated_bytes)
            else b""
        )
        logits = np.zeros(len(PIECES), np.float32)
        logits[[ord('"'), ord("}")]] = 1
        for token, piece in enumerate(PIECES):
            if remaining_bytes.startswith(piece):
                logits[token] = 12 + 8 * len(piece)
        logits[TOKEN_IDS["<end>"]] += 0 if remaining_bytes else 20
        return logits


def get_prompt_token_ids(llm, constraint, messages, **options):
    result = constrain.generate(
        llm, constraint, messages, input_logprobs=0, answer_first=False, **options
    )
    return [token.id for token in result.input_tokens]
