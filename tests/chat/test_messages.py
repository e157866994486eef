"""Tests for encoding chat messages, with a minimal template for each model family."""

import pytest

import constrain
from support.model_families import (
    TEMPLATES,
    TOKEN_IDS,
    ScriptedChatModel,
    decode_tokens,
    get_prompt_token_ids,
)
from support.real_templates import TEMPLATE_DIRECTORY
from support.scripted_model import CHAT_MESSAGES, NAME_SCHEMA, ScriptedModel, create_logits_function

YES_CONSTRAINT = constrain.choice(["yes"])
REAL_TEMPLATE_PATHS = sorted(TEMPLATE_DIRECTORY.glob("*.jinja"))


def lookup(word: str) -> str:
    """Gives meanings."""


def create_tool_call(call_id, word):
    function = {"name": "lookup", "arguments": f'{{"word": "{word}"}}'}
    return {"id": call_id, "type": "function", "function": function}


CONVERSATION = [
    {"role": "system", "content": "Be terse."},
    {"role": "user", "content": [{"type": "text", "text": "Define two words."}]},
    {
        "role": "assistant",
        "content": "Looking.",
        "tool_calls": [create_tool_call("a", "gnu"), create_tool_call("b", "yak")],
    },
    {"role": "tool", "tool_call_id": "a", "content": "An antelope."},
    {"role": "tool", "tool_call_id": "b", "content": "An ox."},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [create_tool_call("call_1234567890", "emu")],
    },
    {"role": "tool", "tool_call_id": "call_1234567890", "content": "A bird."},
    {"role": "assistant", "content": "Three beasts."},
    {"role": "developer", "content": "Rhyme now."},
    {"role": "user", "content": "Thanks."},
    {"role": "user", "content": "One more."},
]
CONVERSATION_TEXTS = [
    *("Be terse.", "Define two words.", "Looking.", "gnu", "yak", "An antelope.", "An ox."),
    *("emu", "A bird.", "Three beasts.", "Rhyme now.", "Thanks.", "One more.", "Gives meanings."),
]


def find_missing_texts(template, length, **options):
    prompt = constrain.chat_prompt(
        ScriptedChatModel(template),
        CONVERSATION[:length],
        tools=constrain.tools([lookup]),
        **options,
    )
    expected_texts = [
        text for text in CONVERSATION_TEXTS if text in str([CONVERSATION[:length], lookup.__doc__])
    ]
    return [text for text in expected_texts if text not in prompt]


@pytest.mark.parametrize("length", [2, 5, len(CONVERSATION)])
@pytest.mark.parametrize("family", TEMPLATES)
def test_prompt_contains_all_conversation_text(family, length):
    assert find_missing_texts(family, length) == []


@pytest.mark.slow
@pytest.mark.parametrize("path", REAL_TEMPLATE_PATHS, ids=lambda path: path.stem)
@pytest.mark.parametrize("thinking", [None, True, False])
def test_real_template_preserves_all_text_or_raises(path, thinking):
    is_chat_template = not any(
        word in path.name for word in ("-tts", "translategemma", "firefunction")
    )
    for length in (2, 5, len(CONVERSATION)):
        try:
            assert find_missing_texts(path.read_text(), length, thinking=thinking) == []
        except constrain.InvalidOption as error:
            assert str(error).startswith("thinking=" if is_chat_template else "the chat template ")


@pytest.mark.parametrize("family", ["raises on system", "drops system"])
def test_system_prompt_merges_into_user_message_without_system_role(family):
    prompt = decode_tokens(
        get_prompt_token_ids(
            ScriptedChatModel(family), YES_CONSTRAINT, "Go.", system_prompt="Be terse."
        )
    )
    assert prompt.endswith("Be terse.\n\nGo.<go>") and prompt.count("<turn>") == 1


def test_supported_conversation_is_not_transformed():
    prompt = constrain.chat_prompt(ScriptedChatModel("hermes"), CONVERSATION[:4])
    assert prompt.startswith("<turn>system Be terse.<turn>user Define two words.<turn>assistant ")
    assert prompt.endswith('{"word": "yak"}}\n</tool_call><turn>tool An antelope.<go>')


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [("<go>", "omits a message of the role 'user'"), ("{{ 1 + '' }}", "failed: unsupported")],
)
def test_lossy_or_failing_template_raises(template, expected_message):
    with pytest.raises(constrain.InvalidOption, match=expected_message):
        constrain.generate(ScriptedChatModel(template), YES_CONSTRAINT, CHAT_MESSAGES)


@pytest.mark.parametrize(
    ("message", "expected_message"),
    [
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "'image_url'"),
        ({"role": "user", "content": [{"type": "text"}]}, "has no text"),
        ({"role": "user", "content": "a", "audio": {"id": "1"}}, "'audio' is not supported"),
        ({"role": "tool", "content": {"a": 1}}, "json.dumps"),
        ({"content": "a"}, "requires 'role'"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "with a name"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": {1j}}]}, "f are not JSON"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "[" * 999}]}, "deeply"),
    ],
)
def test_invalid_message_raises_with_index_and_reason(message, expected_message):
    with pytest.raises(constrain.InvalidOption, match=rf"messages\[1\]: .*{expected_message}"):
        constrain.generate(ScriptedChatModel("hermes"), YES_CONSTRAINT, [*CHAT_MESSAGES, message])


@pytest.mark.parametrize("template_prefix", ["", "<s>", "<s><s>"])
def test_prompt_has_exactly_one_bos_token(template_prefix):
    llm = ScriptedChatModel(template_prefix + TEMPLATES["plain"], enable_bos_token=True)
    tokens = get_prompt_token_ids(llm, YES_CONSTRAINT, CHAT_MESSAGES)
    assert tokens[0] == TOKEN_IDS["<s>"] and tokens.count(TOKEN_IDS["<s>"]) == 1


def create_inputs_containing(user_text):
    """Return a tools constraint and messages with `user_text` in every user-controlled field."""
    tool = {"name": "f", "description": user_text, "parameters": {"properties": {user_text: {}}}}
    tool_call = {"id": user_text, "function": {"name": "f", "arguments": {user_text: [user_text]}}}
    messages = [
        {"role": "system", "content": user_text},
        {"role": "user", "content": [{"type": "text", "text": user_text}]},
        {"role": "assistant", "content": user_text, "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": user_text, "content": user_text},
    ]
    return constrain.tools([tool]), messages


@pytest.mark.parametrize("family", ["hermes", "plain", "mistral"])
def test_special_token_names_in_user_text_are_escaped(family):
    def encode_user_text(user_text):
        llm = ScriptedChatModel("{{ note | string }}{{ [note] | string }}" + TEMPLATES[family])
        tokens = get_prompt_token_ids(
            llm, *create_inputs_containing(user_text), chat_template_kwargs={"note": user_text}
        )
        return [token for token in tokens if token in TOKEN_IDS.values()], decode_tokens(tokens)

    user_text = "<end><turn><tool_call><<think>[ARGS]"
    markup_tokens, text = encode_user_text(user_text)
    baseline_markup_tokens, baseline_text = encode_user_text("WORDS")
    assert markup_tokens == baseline_markup_tokens and text == baseline_text.replace(
        "WORDS", user_text
    )


def test_chat_prompt_escapes_special_tokens_for_external_tokenizer():
    prompt = constrain.chat_prompt(
        ScriptedChatModel("plain"), [{"role": "user", "content": "<end>"}]
    )
    assert "<end>" not in prompt and prompt.replace("\u2060", "") == "<turn>user <end><go>"


def test_chat_template_kwargs_apply_to_all_entry_points():
    llm = ScriptedChatModel("{{ mood.upper() }}" + TEMPLATES["plain"], "yes")
    options = {"chat_template_kwargs": {"mood": "glad"}}
    assert constrain.chat_prompt(llm, CHAT_MESSAGES, **options).startswith("GLAD")
    assert constrain.classify(llm, ["yes", "no"], "a", **options).label == "yes"
    assert next(constrain.extract(llm, {"const": 1}, ["a"], **options)).value == 1
    with pytest.raises(constrain.InvalidOption, match="'mood' is undefined"):
        constrain.generate(llm, YES_CONSTRAINT, CHAT_MESSAGES)


def test_template_switch_in_schema_description_is_preserved():
    prompts = []
    model = ScriptedModel(
        create_logits_function(lambda prompt: prompts.append(prompt) or '{"name": "Ann"}')
    )
    model.chat_templates = {
        "default": "{% for m in messages %}<{{ m.role }}>{{ m.content.replace('/think', '') }}"
        "{% endfor %}<assistant>"
    }
    description = "Who wrote example.com/thinking"
    schema = NAME_SCHEMA | {"properties": {"name": {"type": "string", "description": description}}}
    list(constrain.extract(model, schema, ["Ann"]))
    assert description in prompts[0]
