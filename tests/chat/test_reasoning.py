import pytest

import constrain
from support.model_families import ScriptedChatModel, decode_tokens, get_prompt_token_ids
from support.scripted_model import CHAT_MESSAGES, NAME_SCHEMA

ANSWER = '{"name": "Ann"}'
HARMONY_TURN_HEADER = "<|end|><|start|>assistant"
HARMONY_FINAL_HEADER = "<|channel|>final<|message|>"
YES_NO_CONSTRAINT = constrain.choice(["yes", "no"])


def generate_scripted_reply(family, script, constraint=NAME_SCHEMA, **options):
    return constrain.generate(
        ScriptedChatModel(family, script), constraint, CHAT_MESSAGES, temperature=0, **options
    )


@pytest.mark.parametrize(
    ("family", "script", "options", "reasoning"),
    [
        ("always thinks", "<think>\nHm {é}.</think>\n\n", {}, "Hm {é}."),
        ("opens", "<think>Hm.</think>", {"thinking": True}, "Hm."),
        ("opens", "<think></think>", {"thinking": False}, None),
        ("opens", "<think></think>", {"chat_template_kwargs": {"enable_thinking": False}}, None),
        ("leaves it", "\n<think>Hm.</think>\n", {}, "Hm."),
        ("leaves it", "", {}, None),
        ("leaves it", "<think></think>", {"thinking": False}, None),
        ("channel", "<|channel>thought\n<channel|>", {}, None),
        ("channel", "<|channel>thought\nHm.<channel|>", {"thinking": True}, "Hm."),
        (
            "harmony",
            f"{HARMONY_TURN_HEADER}<|channel|>analysis<|message|>Hm.{HARMONY_TURN_HEADER}{HARMONY_FINAL_HEADER}",
            {},
            "Hm.",
        ),
        ("harmony", HARMONY_TURN_HEADER + HARMONY_FINAL_HEADER, {}, None),
        ("plain", "", {"thinking": False}, None),
    ],
)
@pytest.mark.parametrize("constraint", [NAME_SCHEMA, None])
def test_constraint_applies_only_to_answer(family, script, options, reasoning, constraint):
    result = generate_scripted_reply(family, script + ANSWER, constraint, **options)
    assert (result.reasoning, result.text, result.overruled) == (reasoning, ANSWER, {})
    llm = ScriptedChatModel(family, script + ANSWER)
    chunks = list(constrain.stream(llm, constraint, CHAT_MESSAGES, temperature=0, **options))
    assert "".join(chunk.text for chunk in chunks) == ANSWER
    assert "".join(chunk.reasoning for chunk in chunks) == (reasoning or "")


@pytest.mark.parametrize(
    ("family", "thinking"), [("plain", True), ("always thinks", False), ("harmony", False)]
)
def test_unsupported_thinking_option_raises(family, thinking):
    with pytest.raises(constrain.InvalidOption, match=f"thinking={thinking}: this chat template"):
        generate_scripted_reply(family, "", thinking=thinking)


def test_reasoning_is_detected_for_text_prompt():
    llm = ScriptedChatModel("leaves it", "<think>Hm.</think>no")
    for prompt in (constrain.chat_prompt(llm, CHAT_MESSAGES), "Well?<go><think>"):
        result = constrain.generate(llm, YES_NO_CONSTRAINT, prompt, temperature=0)
        assert (result.reasoning, result.text) == ("Hm.", "no")


@pytest.mark.parametrize("on_budget", ["close", "raise"])
def test_unbounded_reasoning_reserves_tokens_for_answer(on_budget):
    class EndlessReasoningModel(ScriptedChatModel):
        def _compute_scripted_logits(self, tokens):
            reasoning_parts = decode_tokens(tokens).rpartition("<think>\n")[2].partition("</think>")
            self.script = f"<think>\n{reasoning_parts[0]}" + (
                f"</think>{ANSWER}" if reasoning_parts[1] else "q"
            )
            return super()._compute_scripted_logits(tokens)

    result = constrain.generate(
        EndlessReasoningModel("always thinks"),
        NAME_SCHEMA,
        CHAT_MESSAGES,
        temperature=0,
        max_tokens=40,
        on_budget=on_budget,
    )
    assert (result.reasoning, result.text, result.closed) == ("q" * 20, ANSWER, False)
    limited_constraint = constrain.json_schema(NAME_SCHEMA, max_reasoning_tokens=3)
    assert (
        constrain.generate(
            EndlessReasoningModel("always thinks"), limited_constraint, CHAT_MESSAGES
        ).reasoning
        == "qqq"
    )


def test_answer_without_after_marker_is_accepted():
    constraint = constrain.json_schema(NAME_SCHEMA, after="</think>")
    chunks = list(
        constrain.stream(
            ScriptedChatModel("plain", ANSWER), constraint, CHAT_MESSAGES, temperature=0
        )
    )
    result = chunks[-1].generation
    assert (result.reasoning, result.text, result.closed) == ("", ANSWER, False)
    assert not any(chunk.reasoning for chunk in chunks)


def test_end_token_during_reasoning_forces_answer():
    result = generate_scripted_reply(
        "always thinks", "<think>\nI say no.", YES_NO_CONSTRAINT, answer_first=False
    )
    assert (result.reasoning, result.closed) == ("I say no.", False)


def test_after_marker_at_prompt_end_skips_reasoning():
    constraint = constrain.choice(["yes", "no"], after="</think>")
    result = generate_scripted_reply("opens", "<think></think>no", constraint, thinking=False)
    assert (result.reasoning, result.text) == (None, "no")


def test_regex_with_reasoning_markers_retains_them_in_text():
    constraint = constrain.regex("<think>[a-z]+</think>no")
    assert (
        generate_scripted_reply("leaves it", "<think>hm</think>no", constraint).text
        == "<think>hm</think>no"
    )


def test_stop_string_applies_only_to_answer():
    result = generate_scripted_reply("always thinks", "<think>\nA. B.</think>C. D.", None, stop=".")
    assert (result.reasoning, result.text) == ("A. B.", "C")


def test_distorted_answer_after_reasoning_raises():
    schema = {"properties": {"n": {"type": "integer", "maximum": 60}}, "required": ["n"]}
    with pytest.raises(constrain.SpoiledValue) as exc_info:
        generate_scripted_reply(
            "always thinks", '<think>\nHm.</think>\n{"n": 74}', schema | {"type": "object"}
        )
    assert list(exc_info.value.overruled) == ["/n"]


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("always thinks", "<think>\n</think>\n\nno"),
        ("leaves it", "<think></think>no"),
        ("harmony", f"{HARMONY_TURN_HEADER}{HARMONY_FINAL_HEADER}no"),
    ],
)
def test_classify_scores_answer_after_reasoning(family, script):
    scores = constrain.classify(ScriptedChatModel(family, script), ["yes", "no"], "a")
    assert scores.label == "no" and scores.coverage > 0.9


def test_extract_parses_answer_after_reasoning():
    llm = ScriptedChatModel("opens", f"<think>Hm.</think>{ANSWER}")
    (record,) = constrain.extract(llm, NAME_SCHEMA, ["Ann"], confidence=True, thinking=True)
    assert record.value == {"name": "Ann"} and record.confidence["/name"] > 0.9
    assert record.generation.reasoning == "Hm."


def test_extract_disables_reasoning_by_default():
    (record,) = constrain.extract(
        ScriptedChatModel("opens", f"<think></think>{ANSWER}"), NAME_SCHEMA, ["Ann"]
    )
    assert (record.value, record.generation.reasoning) == ({"name": "Ann"}, None)


def test_next_prompt_includes_reasoning_before_call():
    llm = ScriptedChatModel(
        "{{ messages[1].reasoning_content if messages[1] }}"
        + ScriptedChatModel("opens").chat_templates["default"]
    )
    llm.script = '<think>Hm.</think>\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    result = constrain.generate(llm, constrain.tools([{"name": "f"}]), CHAT_MESSAGES, temperature=0)
    assert decode_tokens(
        get_prompt_token_ids(llm, YES_NO_CONSTRAINT, [*CHAT_MESSAGES, result.message])
    ).startswith("Hm.")
