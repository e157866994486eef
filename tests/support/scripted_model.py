"""A model whose logits come from a Python function, for fast tests of the decoding loop."""

import functools
import json
import re
import threading
import types
import zlib

import numpy as np
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

import constrain
from constrain.backends.kv_cells import CellTable
from constrain.backends.llama_cpp.sessions.sampling import LlamaSampler

WORDS = [
    *('{"', '":', '",', ' "', '"}', '"]', '["', "},", "],", '""', "},{", "\n\n", "  "),
    *("name", "age", "tags", "true", " true", "false", " false", "null", " null", " the", "the"),
    *("ab", "abc", "ba", "yes", "no", "sun", "ny", "12", "00", "é", "日本", "x" * 40),
]
SPECIAL_TOKEN_TEXTS = ["<user>", "<assistant>", "<system>", "</think>", "<end>", "<stop>"]
PIECES = [
    *(bytes([byte]) for byte in range(256)),
    *(text.encode() for text in WORDS + SPECIAL_TOKEN_TEXTS),
    b"",
]
END_TOKEN_ID, STOP_TOKEN_ID = PIECES.index(b"<end>"), PIECES.index(b"<stop>")
SPECIAL_TOKEN_IDS = {name: PIECES.index(name.encode()) for name in SPECIAL_TOKEN_TEXTS}
VOCABULARY = constrain.Vocabulary(
    PIECES, end_tokens=[END_TOKEN_ID, STOP_TOKEN_ID], special_tokens=SPECIAL_TOKEN_IDS.values()
)
BYTE_VOCABULARY = constrain.Vocabulary([*PIECES[:256], b"<end>"], end_tokens=[256])


def tokenize(text, parse_special_tokens=True):
    parts = re.split(f"({'|'.join(SPECIAL_TOKEN_TEXTS)})", text) if parse_special_tokens else [text]
    return [
        token
        for index, part in enumerate(parts)
        for token in (
            [SPECIAL_TOKEN_IDS[part]] if index % 2 else VOCABULARY.spell_greedily(part.encode())
        )
    ]


def decode_tokens(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace")


def compute_random_logits(tokens):
    """Return logits seeded by all of `tokens`, so that any KV cache error changes the output."""
    rng = np.random.default_rng(zlib.crc32(np.array(tokens, np.int32).tobytes()))
    return rng.standard_normal(len(PIECES), np.float32) * 3


def create_logits_function(get_answer):
    """Return a logits function that favors `get_answer(prompt)` after the last <assistant>."""
    assistant_token_id = SPECIAL_TOKEN_IDS["<assistant>"]

    def compute_logits(tokens):
        prompt_length = len(tokens) - (
            tokens[::-1].index(assistant_token_id) if assistant_token_id in tokens else 0
        )
        answer_bytes = get_answer(decode_tokens(tokens[:prompt_length])).encode()
        generated_bytes = b"".join(PIECES[token] for token in tokens[prompt_length:])
        logits = np.zeros(len(PIECES), np.float32)
        logits[[END_TOKEN_ID, ord('"'), ord("}")]] = 1
        remaining_bytes = (
            answer_bytes[len(generated_bytes) :]
            if answer_bytes.startswith(generated_bytes)
            else b""
        )
        for token in (*remaining_bytes[:1], *range(256, len(PIECES) - 1)):
            if remaining_bytes.startswith(PIECES[token]):
                logits[token] = 12 + 8 * len(PIECES[token])
        logits[END_TOKEN_ID] += 0 if remaining_bytes else 20
        return logits

    return compute_logits


def create_fixed_reply_model(text, **options):
    return ScriptedModel(create_logits_function(lambda _: text), **options)


LENIENT_OPTIONS = {"on_spoiled": "keep", "on_budget": "close", "answer_first": False}
"""Options for a model with random logits, where only the validity of the output matters."""

NO_ANSWER_RESOLUTION = {"answer_first": False}
"""Options for a model that cannot follow the instructions of answer resolution."""

CHAT_MESSAGES = [{"role": "user", "content": "Go."}]


NAME_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "description": "Who"}},
    "required": ["name"],
}


def get_last_user_text(prompt):
    """Return the last user message, without the instructions that `extract` prepends."""
    message = prompt.rpartition("<user>")[2].removesuffix("<assistant>")
    return message.split("Text:\n", 1)[-1]


def create_echo_model(**options):
    """Return a model that generates `{"name": TEXT}`, where TEXT is the last user message."""
    return ScriptedModel(
        create_logits_function(
            lambda prompt: json.dumps({"name": get_last_user_text(prompt)}, ensure_ascii=False)
        ),
        **options,
    )


DEFAULT_CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
)


@functools.cache
def get_chat_formatter(template):
    return Jinja2ChatFormatter(template, eos_token="<end>", bos_token="")


class ScriptedModel:
    """A `Host` that computes logits with `logits_function` and counts its forward passes."""

    name, vocabulary = "scripted", VOCABULARY
    chat_templates = types.MappingProxyType({"default": DEFAULT_CHAT_TEMPLATE})

    def __init__(
        self,
        logits_function=compute_random_logits,
        context_size=4096,
        can_rewind=True,
        cell_count=10**9,
    ):
        self.logits_function = logits_function
        self.context_size = context_size
        self.can_rewind = can_rewind
        self.cell_count = cell_count
        self.session = None
        self.is_closed = False
        self.forward_pass_count = 0
        self.computed_token_count = 0
        self.peak_batch_size = 0
        self.forward_pass_hook = lambda feeds: None

    def close(self):
        self.is_closed = True

    def check(self, options):
        if options.draft:
            options.draft.check(VOCABULARY)

    def tokenize(self, text, *, first):
        return tokenize(text)

    def render(self, template, messages, variables):
        return get_chat_formatter(template)(messages=messages, **variables).prompt

    def sampler(self, options, seed):
        return LlamaSampler(options, seed, len(PIECES))

    def open_session(self, slots, lora):
        slots += 0 if self.can_rewind else 2
        if self.session is None or self.session.slots < slots:
            self.session = ScriptedModelSession(self, slots)
        assert not self.session.is_open
        self.session.is_open = True
        return self.session


class ScriptedBaseModel(ScriptedModel):
    """A base model without a chat template, whose completions are constrained by masking only."""

    chat_templates = types.MappingProxyType({})


class ScriptedModelSession:
    """A `Session` that fails an assertion on any operation that is invalid for a real KV cache."""

    def __init__(self, model, slots):
        self.model = model
        self.slots = slots
        self.can_rewind = model.can_rewind
        self.cell_table = CellTable(slots)
        self.is_open = False
        self.forward_pass_lock = threading.Lock()

    @property
    def free_cells(self):
        return self.model.cell_count - self.cell_table.used_cell_count

    def tokens(self, slot):
        return self.cell_table.tokens[slot]

    def truncate(self, slot, length):
        assert self.can_rewind or length in (0, len(self.tokens(slot)))
        self.cell_table.truncate_slot(slot, length)

    def copy(self, source, target, length):
        assert not self.tokens(target)
        assert self.can_rewind or length == len(self.tokens(source))
        self.cell_table.copy_prefix(source, target, length)

    def release(self):
        self.is_open = False

    def evaluate(self, feeds):
        assert self.is_open and not self.forward_pass_lock.locked()
        with self.forward_pass_lock:
            self.model.forward_pass_hook(feeds)
            if self.model.is_closed:
                raise constrain.UnsupportedModel("this model has been closed")
            for feed in feeds:
                assert feed.tokens and feed.start == len(self.tokens(feed.slot))
                self.cell_table.append_tokens(feed.slot, feed.tokens)
            assert self.free_cells >= 0
            self.model.forward_pass_count += 1
            self.model.computed_token_count += sum(len(feed.tokens) for feed in feeds)
            self.model.peak_batch_size = max(self.model.peak_batch_size, len(feeds))
            return [
                [
                    self.model.logits_function(self.tokens(feed.slot)[: output_index + 1])
                    for output_index in feed.outputs
                ]
                for feed in feeds
            ]


class ScriptedModelAdapter(constrain.Adapter):
    name = "a scripted model"

    def supports(self, llm):
        return isinstance(llm, ScriptedModel)

    def vocabulary(self, llm, tokenizer):
        return llm.vocabulary

    def install(self, llm, dispatcher):
        return lambda: None

    def host(self, llm, tokenizer):
        return llm


constrain.register_adapter(ScriptedModelAdapter())


def is_allowed_by_mask(constraint, text, vocabulary=BYTE_VOCABULARY):
    """Return True if the token masks of `constraint` allow `text` followed by an end token."""
    cursor = constrain.Cursor(constrain.as_constraint(constraint), vocabulary)
    for token in (*vocabulary.spell(text.encode()), vocabulary.end_tokens[0]):
        logits = np.zeros(len(vocabulary), np.float32)
        logits[token] = 20
        try:
            if cursor.restrict(logits)[token] == -np.inf:
                return False
        except constrain.GenerationFailed:
            return False
        cursor.advance(token)
    return True


def can_parse(constraint, text):
    try:
        constrain.as_constraint(constraint).parse(text)
    except constrain.InvalidOutput:
        return False
    return True


def is_allowed_by_parser(parser, text):
    for char in text:
        if char not in parser.get_allowed_characters():
            return False
        parser = parser.add_character(char)
    return parser.can_end()


def generate_random_output(constraint, seed, max_tokens=60, **options):
    options = LENIENT_OPTIONS | {"max_tokens": max_tokens, "temperature": 0} | options
    return constrain.generate(ScriptedModel(), constraint, f"seed {seed}", **options)
