"""The chat templates that ship with llama.cpp, and a scripted model that can use any of them."""

import functools
import json
import re
import sys
from pathlib import Path
from unittest import mock

import jinja2.sandbox
import numpy as np
from llama_cpp import llama_chat_format

import constrain
from constrain.backends.llama_cpp.sessions.sampling import LlamaSampler
from constrain.chat.prompts import PromptEncoder
from support import scripted_model

TEMPLATE_DIRECTORY = Path(sys.prefix) / "llama.cpp" / "models" / "templates"
TEMPLATE_NAMES = sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja"))
USER_MESSAGE = {"role": "user", "content": "QUESTION"}
_CONTROL_TOKEN_PATTERN = re.compile(r"<\|[^<>]+>|<[^<>]+\|>|<｜[^<>｜]+｜>|｜DSML｜|\[[A-Z_]{4,}\]")
_WORDS = [
    *scripted_model.WORDS,
    ">\n",
    "\n<",
    "</",
    "param",
    "eter",
    '")',
    "},",
    "<tool_call>",
    "=[",
]


@functools.cache
def read_template(name):
    return (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def _get_formatter(name):
    # A few templates mutate a list, which the backends' immutable sandbox forbids.
    mutable_sandbox = jinja2.sandbox.SandboxedEnvironment
    with mock.patch.object(llama_chat_format, "ImmutableSandboxedEnvironment", mutable_sandbox):
        return llama_chat_format.Jinja2ChatFormatter(
            read_template(name), eos_token="<end>", bos_token=""
        )


def _build_conversation(calls, convert_arguments, content):
    tool_calls = [
        {
            "id": f"abcdefgh{index}",
            "type": "function",
            "function": {"name": name, "arguments": convert_arguments(arguments)},
        }
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [
        {"role": "tool", "content": "RESULT", "tool_call_id": tool_call["id"], "name": calls[0][0]}
        for tool_call in tool_calls
    ]
    reply = {
        "role": "assistant",
        "content": content,
        "reasoning_content": "",
        "tool_calls": tool_calls,
    }
    return [USER_MESSAGE, reply, *results]


def render_tool_calls(name, tools, calls):
    """Return the text that template `name` renders for `calls` after its generation prompt.

    The result is None if the template does not render tool calls.
    """
    render = _get_formatter(name)
    for convert_arguments, content in [(dict, ""), (json.dumps, None)]:
        try:
            prompt = render(messages=[USER_MESSAGE], tools=tools).prompt
            conversation_text = render(
                messages=_build_conversation(calls, convert_arguments, content), tools=tools
            ).prompt
        except TypeError, ValueError, jinja2.TemplateError:
            continue
        prompt_suffix = prompt.rpartition("QUESTION")[2]
        turn = conversation_text.rpartition("QUESTION")[2].partition("RESULT")[0]
        common_prefix_length = next(
            length
            for length in range(len(prompt_suffix), -1, -1)
            if turn.startswith(prompt_suffix[:length])
        )
        if common_prefix_length < len(prompt_suffix) and (
            tag := re.search(r"<[^<>]*\Z", turn[:common_prefix_length])
        ):
            common_prefix_length = tag.start()
        if calls[0][0] in turn:
            # Strip the prefixes that the generation prompt already contains in a different form.
            is_reasoning_closed = prompt_suffix.endswith("</think>")
            return (
                turn[common_prefix_length:]
                .removeprefix("</think>" * is_reasoning_closed)
                .removeprefix("<|CHATBOT_TOKEN|>")
            )
    return None


class RealTemplateModel(scripted_model.ScriptedModel):
    """A model whose logits favor generating `script` after the prompt, or are random if it is None.

    With `has_control_tokens`, the tags in the template and in `script` are control tokens.
    """

    def __init__(self, name, script, has_control_tokens=True):
        super().__init__(self._compute_logits, context_size=1 << 16)
        self.chat_templates = {"default": read_template(name)}
        self._script = script
        control_texts = (
            _CONTROL_TOKEN_PATTERN.findall(read_template(name) + (script or ""))
            * has_control_tokens
        )
        self._control_token_texts = sorted({*control_texts, "<end>"})
        words = [word.encode() for word in (*_WORDS, *self._control_token_texts)]
        self._pieces = [*scripted_model.PIECES[:256], *words]
        self._end_token_id = self._pieces.index(b"<end>")
        special_token_ids = range(256 + len(_WORDS), len(self._pieces))
        self.vocabulary = constrain.Vocabulary(
            self._pieces, end_tokens=[self._end_token_id], special_tokens=special_token_ids
        )
        self._prompt_token_count = None

    def tokenize(self, text, *, first):
        tokens = []
        for index, part in enumerate(
            re.split(f"({'|'.join(map(re.escape, self._control_token_texts))})", text)
        ):
            data = part.encode()
            tokens += [self._pieces.index(data)] if index % 2 else list(data)
        return tokens

    def sampler(self, options, seed):
        return LlamaSampler(options, seed, len(self._pieces))

    def generate_reply(self, constraint, generate_function=constrain.generate, **options):
        self._prompt_token_count = len(
            PromptEncoder(self, constraint).encode_prompt([USER_MESSAGE])
        )
        return generate_function(
            self, constraint, [USER_MESSAGE], **{"temperature": 0, "max_tokens": 900} | options
        )

    def _compute_logits(self, tokens):
        if self._script is None:
            return np.resize(scripted_model.compute_random_logits(tokens[-40:]), len(self._pieces))
        generated_bytes = b"".join(
            self._pieces[token] for token in tokens[self._prompt_token_count :]
        )
        script_bytes = self._script.encode()
        remaining_bytes = (
            script_bytes[len(generated_bytes) :]
            if script_bytes.startswith(generated_bytes)
            else b""
        )
        logits = np.zeros(len(self._pieces), np.float32)
        logits[list(b'"}<)')] = 1
        for token, piece in enumerate(self._pieces):
            if remaining_bytes.startswith(piece):
                logits[token] = 12 + 8 * len(piece)
        logits[self._end_token_id] += 0 if remaining_bytes else 20
        return logits
