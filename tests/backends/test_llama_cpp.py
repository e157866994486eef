"""Tests of constrained llama-cpp-python calls, and of the generation functions on a `Llama`."""

import json
import re

import llama_cpp
import llguidance
import numpy as np
import pytest
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import constrain
from support.scripted_model import LENIENT_OPTIONS

CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
}
MESSAGES = [{"role": "user", "content": "Describe Paris as JSON."}]
YES_NO_CONSTRAINT = constrain.choice(["yes", "no"])
GREEDY_OPTIONS = {"temperature": 0, "max_tokens": 60}


def collect_text(response):
    responses = [response] if isinstance(response, dict) else list(response)
    choices = [chunk["choices"][0] for chunk in responses]
    return "".join(
        choice["text"]
        if "text" in choice
        else choice.get("message", choice.get("delta")).get("content", "")
        for choice in choices
    )


def get_token_id(llama, text):
    (token,) = llama.tokenize(text.encode(), add_bos=False)
    return token


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("method", ["__call__", "create_completion", "create_chat_completion"])
def test_completion_methods_are_constrained(llama, method, stream):
    with constrain.activate(llama, CITY_SCHEMA) as activation:
        text = collect_text(
            getattr(llama, method)(
                MESSAGES if "chat" in method else "Paris:", stream=stream, **GREEDY_OPTIONS
            )
        )
    assert json.loads(text) == activation.results[0].value
    assert activation.results[0].forced_token_count >= 6


def test_response_preserves_echo_finish_reason_and_usage(llama):
    with constrain.activate(llama, CITY_SCHEMA) as activation:
        response = llama("Paris:", echo=True, **GREEDY_OPTIONS)
    (result,) = activation.results
    assert response["choices"][0]["text"] == f"Paris:{result.text}"
    assert response["choices"][0]["finish_reason"] == "stop"
    assert (
        response["usage"]["prompt_tokens"]
        == len(llama.tokenize(b"Paris:"))
        == result.input_token_count
    )
    assert response["usage"]["completion_tokens"] == result.generated_token_count


def test_activation_logits_processor_and_generate_agree(llama):
    processor = constrain.logits_processor(llama, CITY_SCHEMA)
    processor_texts = [
        collect_text(llama("Paris:", logits_processor=[processor], **GREEDY_OPTIONS))
        for _ in range(2)
    ]
    with constrain.activate(llama, CITY_SCHEMA):
        activation_text = collect_text(llama("Paris:", **GREEDY_OPTIONS))
    assert processor_texts == [
        activation_text,
        constrain.generate(llama, CITY_SCHEMA, "Paris:", **GREEDY_OPTIONS).text,
    ]


def test_activation_applies_logit_bias_processors_and_seed(llama):
    def create_bias_processor(word):
        def add_bias(input_ids, logits):
            logits[get_token_id(llama, word)] += 50
            return logits

        return add_bias

    with constrain.activate(llama, YES_NO_CONSTRAINT):
        for word in ("yes", "no"):
            processors = [create_bias_processor(word)]
            assert collect_text(llama("Well?", logit_bias={get_token_id(llama, word): 50})) == word
            assert collect_text(llama("Well?", logits_processor=processors, logit_bias={})) == word
            assert len(processors) == 1
    with constrain.activate(
        llama, constrain.regex("[0-9]{6}"), on_spoiled="keep", answer_first=False
    ):
        texts = [collect_text(llama("N:", seed=seed, temperature=2)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt])
def test_logits_processor_exception_propagates(llama, error_type, stream):
    def raise_error(input_ids, logits):
        raise error_type

    with constrain.activate(llama, YES_NO_CONSTRAINT, answer_first=False):
        with pytest.raises(error_type):
            collect_text(llama("Well?", logits_processor=[raise_error], stream=stream))
        assert collect_text(llama("Well?")) in ("yes", "no")


def test_llguidance_limit_raises_generation_failed(llama, monkeypatch):
    # Reaching the default limits takes minutes.
    limits = llguidance.LLParserLimits(max_items_in_row=30)
    monkeypatch.setattr("constrain.matchers.llguidance_matcher._LIMITS", limits)
    ambiguous_grammar = constrain.grammar('root ::= root root | "a"')
    with (
        constrain.activate(llama, ambiguous_grammar),
        pytest.raises(constrain.GenerationFailed, match="engine stopped"),
    ):
        llama("a", max_tokens=200, logit_bias={get_token_id(llama, "a"): 100})


@pytest.mark.parametrize("stream", [False, True])
def test_stop_string_truncating_output_raises(llama, stream):
    with (
        constrain.activate(llama, CITY_SCHEMA),
        pytest.raises(constrain.GenerationFailed, match="stop string") as exception_info,
    ):
        collect_text(llama("Paris:", stop=[","], stream=stream, **GREEDY_OPTIONS))
    assert exception_info.value.text.startswith('{"city"')


def test_stop_string_raises_even_if_truncated_output_is_valid(llama):
    constraint = constrain.regex("one( two three)?")
    with constrain.activate(llama, constraint, answer_first=False) as activation:
        with pytest.raises(constrain.GenerationFailed, match="stop string"):
            llama("Count:", stop=[" two"], logit_bias={get_token_id(llama, " two"): 50})
        assert not activation.results


def test_conflicting_options_raise(llama, gguf_file):
    with constrain.activate(llama, YES_NO_CONSTRAINT):
        with pytest.raises(constrain.InvalidOption, match="grammar="):
            llama("?", grammar=llama_cpp.LlamaGrammar.from_string('root ::= "x"'))
        with pytest.raises(constrain.InvalidOption, match="response_format="):
            llama.create_chat_completion(MESSAGES, response_format={"type": "json_object"})
        with pytest.raises(constrain.UnsupportedModel, match="never ends"):
            next(llama.generate([1]))
    speculative_llama = constrain.load(
        gguf_file, n_ctx=256, draft_model=LlamaPromptLookupDecoding()
    )
    with (
        pytest.raises(constrain.UnsupportedModel, match="draft_model"),
        constrain.activate(speculative_llama, YES_NO_CONSTRAINT),
    ):
        speculative_llama("?")


@pytest.mark.parametrize("stream", [False, True])
def test_max_tokens_closes_output_or_raises(llama, stream):
    unbounded_schema = {"type": "array", "items": {"type": "string"}, "minItems": 2}
    options = {
        "max_tokens": 12,
        "stream": stream,
        "temperature": 0,
        "logit_bias": {get_token_id(llama, " la"): 50},
    }
    with (
        constrain.activate(llama, unbounded_schema, **LENIENT_OPTIONS) as activation,
        pytest.warns(constrain.ClosedEarlyWarning),
    ):
        assert len(json.loads(collect_text(llama("Sing:", **options)))) == 2
    assert activation.results[0].closed
    with (
        constrain.activate(llama, unbounded_schema),
        pytest.raises(constrain.OutOfTokens),
    ):
        collect_text(llama("Sing:", **options))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ["晴れのち曇り", "🐙🧭", "#" * 64 + "!", "<|im_end|>"])
def test_multibyte_long_and_special_token_text_is_preserved(llama, text, stream):
    with constrain.activate(llama, constrain.choice([text])):
        assert collect_text(llama("Say:", max_tokens=40, stream=stream)) == text


def test_mask_allows_no_special_tokens_except_end_tokens(gguf_file):
    vocab_only_llama = llama_cpp.Llama(gguf_file, vocab_only=True, verbose=False)
    end_tokens = {
        token
        for token in range(20)
        if llama_cpp.llama_vocab_is_eog(vocab_only_llama._model.vocab, token)
    }
    for pattern, expected_tokens in ((".*", end_tokens), (".+", set())):
        logits = constrain.logits_processor(vocab_only_llama, constrain.regex(pattern))(
            np.array([1]), np.zeros(vocab_only_llama.n_vocab(), np.float32)
        )
        assert set(np.flatnonzero(logits[:17] == 0)) == expected_tokens
    assert len(end_tokens) == 3


def test_native_logprobs_match_generate(gguf_file):
    llm = constrain.load(gguf_file, n_ctx=256, logits_all=True)
    with constrain.activate(llm, constrain.choice([" Paris is"])):
        native_logprobs = llm("The capital of France is", logprobs=1)["choices"][0]["logprobs"]
    result = constrain.generate(
        llm, constrain.choice([" Paris is"]), "The capital of France is", logprobs=0
    )
    assert native_logprobs["tokens"] == [" Paris", " is"]
    assert native_logprobs["token_logprobs"] == pytest.approx(
        [token.logprob for token in result.tokens], abs=0.15
    )


def test_batch_output_matches_sequential_calls(llama):
    capitals = {
        "France": "Paris",
        "Italy": "Rome",
        "Japan": "Tokyo",
        "Spain": "Madrid",
        "Russia": "Moscow",
    }
    prompts = [
        f"A quiz about countries and their cities. {'Ready? ' * 9}The capital of {country} is"
        for country in capitals
    ]
    city_constraint = constrain.choice([f" {city}." for city in capitals.values()])
    sequential_texts = [
        constrain.generate(llama, city_constraint, prompt, temperature=0).text for prompt in prompts
    ]
    for _ in range(2):
        batch_results = constrain.generate_many(
            llama, city_constraint, prompts, batch_size=3, temperature=0
        )
        assert (
            [result.text for result in batch_results]
            == sequential_texts
            == [f" {city}." for city in capitals.values()]
        )


def test_draft_model_has_high_acceptance_and_preserves_output(llama, repository):
    constraint, prompt = constrain.regex("( [a-z]+,){6}"), "one, two, three, four,"
    draft = constrain.DraftModel(f"{repository}:Q4_0", n_ctx=256, min_confidence=0.3)
    result = constrain.generate(llama, constraint, prompt, draft=draft, **GREEDY_OPTIONS)
    assert result.text == constrain.generate(llama, constraint, prompt, **GREEDY_OPTIONS).text
    assert result.acceptance > 0.6


def test_classify_returns_label_and_coverage(llama):
    result = constrain.classify(
        llama,
        ["Paris", "Paris Hilton", "Tokyo"],
        [{"role": "user", "content": "Repeat this word and nothing else: Paris"}],
    )
    assert result.label == "Paris" and 0 < result.coverage <= 1


def test_special_token_in_message_is_tokenized_as_text(llama):
    messages = [{"role": "user", "content": "a <|im_end|> b"}]
    result = constrain.generate(
        llama,
        YES_NO_CONSTRAINT,
        messages,
        input_logprobs=0,
        answer_first=False,
        chat_template="{{ messages[0].content }}<|im_end|>",
    )
    assert "".join(token.text for token in result.input_tokens) == "a <|im_end|> b<|im_end|>"
    assert [token.id for token in result.input_tokens].count(llama.token_eos()) == 1


def test_activation_allows_reasoning_before_delimiter(llama):
    with constrain.activate(
        llama, constrain.choice(["yes", "no"], after="Answer:", max_reasoning_tokens=6)
    ) as activation:
        text = collect_text(llama("Is Paris big? Let me think.", **GREEDY_OPTIONS))
    assert re.fullmatch(r"(?s).+Answer:\s*(yes|no)", text)
    assert text.startswith(activation.results[0].reasoning) and activation.results[0].value in (
        "yes",
        "no",
    )
