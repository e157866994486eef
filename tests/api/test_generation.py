"""The decoding loop, tested with a scripted model."""

import asyncio
import dataclasses
import itertools
import json
import math
import threading
from collections import Counter

import numpy as np
import pytest

import constrain
from constrain import FinishReason
from support.scripted_model import (
    CHAT_MESSAGES,
    END_TOKEN_ID,
    LENIENT_OPTIONS,
    PIECES,
    STOP_TOKEN_ID,
    ScriptedModel,
    compute_random_logits,
    create_fixed_reply_model,
    create_logits_function,
    decode_tokens,
)

PERSON_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 999},
        "tags": {"type": "array", "items": {"enum": ["abc abc", "sunny day"]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
}
ANSWER = '{"name": "é🐙", "age": 125, "tags": ["sunny day"]}'
PROMPTS = [f"a shared beginning that is long enough to be copied, {'ab' * n}{n}" for n in range(12)]
CONSTRAINTS = [PERSON_SCHEMA, constrain.regex("(abc|ba)-fixed-[0-9]{1,3}"), None] * 4


class ImperfectProposer:
    """Proposes the model's top token, except for an incorrect token at every third position."""

    def check(self, vocabulary):
        pass

    def propose(self, draft):
        while not draft.done and draft.guessed < 4:
            sign = -1 if len(draft.context) % 3 == 0 else 1
            draft.push(int(draft.restrict(sign * compute_random_logits(draft.context)).argmax()))


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0}, {"seed": 3, "repeat_penalty": 1.3}, {"seed": 4, "mirostat_mode": 2}],
)
@pytest.mark.parametrize(
    ("model_options", "options"),
    [
        ({}, {"batch_size": 1}),
        ({}, {"batch_size": 5}),
        ({}, {"batch_size": 5, "jump_forward": False}),
        ({}, {"batch_size": 5, "draft": ImperfectProposer()}),
        ({}, {"batch_size": 1, "draft": constrain.PromptLookup(min_match=1)}),
        ({}, {"batch_size": 5, "logprobs": 1}),
        ({"can_rewind": False}, {"batch_size": 5}),
        ({"cell_count": 300}, {"batch_size": 5}),
    ],
)
@pytest.mark.slow
def test_optimized_decoding_matches_baseline(model_options, options, sampling, ignore_early_close):
    sampling = {"max_tokens": 36, **LENIENT_OPTIONS, **sampling}
    pairs = zip(CONSTRAINTS, PROMPTS, strict=True)
    baseline_results = [
        constrain.generate(ScriptedModel(), *pair, jump_forward=False, **sampling) for pair in pairs
    ]
    optimized_results = list(
        constrain.generate_many(
            ScriptedModel(**model_options), CONSTRAINTS, PROMPTS, **options, **sampling
        )
    )
    assert [(result.text, result.error) for result in optimized_results] == [
        (result.text, None) for result in baseline_results
    ]
    if isinstance(options.get("draft"), ImperfectProposer):
        assert (
            0
            < sum(result.accepted_token_count for result in optimized_results)
            < sum(result.drafted_token_count for result in optimized_results)
        )


def test_forced_tokens_require_no_forward_pass():
    model = create_fixed_reply_model("the answer is surely no")
    constraint = constrain.choice(["the answer is surely yes", "the answer is surely no"])
    result = constrain.generate(model, constraint, CHAT_MESSAGES)
    assert result.text.endswith("no") and model.forward_pass_count == 1
    assert result.forced_token_count == result.generated_token_count - 1


def test_shared_prefix_is_evaluated_once():
    model, prompts = ScriptedModel(), [f"{'q' * 300}{n}\n" for n in range(10)]
    assert (
        len(
            list(
                constrain.generate_many(
                    model, constrain.choice(["c", "d"]), prompts, answer_first=False
                )
            )
        )
        == 10
    )
    assert model.computed_token_count == 320


@pytest.mark.slow
def test_speculative_decoding_preserves_distribution():
    def compute_logits(tokens):
        logits = np.full(len(PIECES), -30, np.float32)
        logits[[ord("p"), ord("q")]] = np.log([0.8, 0.2] if tokens[-1] == ord("q") else [0.3, 0.7])
        return logits

    class ConstantProposer(ImperfectProposer):
        def propose(self, draft):
            while draft.push(ord("p")):
                pass

    options = {"temperature": 1, "top_p": 1, "min_p": 0, "draft": ConstantProposer()}
    model, constraint = ScriptedModel(compute_logits), constrain.regex("[pq]{2}")
    counts = Counter(
        constrain.generate(model, constraint, "?", seed=n, **options).text for n in range(1500)
    )
    for text, probability in {"pp": 0.09, "pq": 0.21, "qp": 0.56, "qq": 0.14}.items():
        assert counts[text] / 1500 == pytest.approx(probability, abs=0.035)


def test_prompt_lookup_reduces_forward_passes_for_copied_text():
    sentence, model = (
        "quick brown dogs jump over lazy foxes",
        create_fixed_reply_model("quick brown dogs jump over lazy foxes"),
    )
    prompt = [{"role": "user", "content": sentence}]
    result = constrain.generate(model, None, prompt, temperature=0, draft=constrain.PromptLookup())
    assert result.text == sentence and model.forward_pass_count < 10 and result.acceptance > 0.7


def test_generate_many_consumes_prompts_lazily():
    numbers = itertools.count()
    results = constrain.generate_many(
        ScriptedModel(), PERSON_SCHEMA, map(str, numbers), batch_size=2, temperature=0
    )
    assert len(list(itertools.islice(results, 3))) == 3
    assert next(numbers) < 30


def test_generate_many_isolates_failed_prompts():
    model, prompts = (
        create_fixed_reply_model(ANSWER, context_size=100),
        [CHAT_MESSAGES, "q" * 200, 7.5, CHAT_MESSAGES],
    )
    first, too_long, invalid, last = constrain.generate_many(
        model, PERSON_SCHEMA, prompts, temperature=0
    )
    assert first.text == last.text == ANSWER
    assert "200 tokens and the context holds 100" in too_long.error
    assert invalid.finish_reason is FinishReason.ERROR and invalid.value is None


def test_generate_many_yields_results_before_iterator_error():
    def iterate_prompts():
        yield CHAT_MESSAGES
        raise OSError("gone")

    results = constrain.generate_many(
        create_fixed_reply_model(ANSWER), PERSON_SCHEMA, iterate_prompts(), temperature=0
    )
    assert next(results).text == ANSWER
    with pytest.raises(OSError, match="gone"):
        next(results)


def test_generation_is_frozen_and_serializable():
    result = constrain.generate(
        create_fixed_reply_model(ANSWER),
        PERSON_SCHEMA,
        CHAT_MESSAGES,
        seed=5,
        logprobs=2,
        input_logprobs=1,
    )
    data = json.loads(result.to_json())
    assert data["value"] == json.loads(ANSWER) and data["finish_reason"] == "eos_token"
    assert (data["seed"], data["producer"]["model"]) == (5, "scripted")
    assert len(data["tokens"]) == result.generated_token_count
    assert len(data["input_tokens"]) == result.input_token_count
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.text = ""


def test_logprobs_are_computed_before_masking():
    result = constrain.generate(ScriptedModel(), constrain.choice(["q"]), [10], logprobs=3)
    logprobs = compute_random_logits([10]) - np.logaddexp.reduce(compute_random_logits([10]))
    (token,) = result.tokens
    assert token.logprob == pytest.approx(logprobs[ord("q")], abs=1e-4)
    assert token.rank == 1 + np.count_nonzero(logprobs > logprobs[ord("q")])
    assert [candidate.id for candidate in token.top] == np.argsort(-logprobs)[:3].tolist()


def test_stream_yields_complete_characters_and_numbers():
    chunks = list(
        constrain.stream(
            create_fixed_reply_model(ANSWER), PERSON_SCHEMA, CHAT_MESSAGES, temperature=0
        )
    )
    assert "".join(chunk.text for chunk in chunks) == ANSWER == chunks[-1].generation.text
    assert {chunk.partial.get("age") for chunk in chunks} == {None, 125}
    assert {chunk.partial.get("name") for chunk in chunks} >= {"é", "é🐙"}
    assert {chunk.finish_reason for chunk in chunks[:-1]} == {FinishReason.NOT_FINISHED}
    assert decode_tokens(token.id for chunk in chunks for token in chunk.tokens) == ANSWER


def test_stream_omits_stop_string():
    chunks = list(
        constrain.stream(
            create_fixed_reply_model("one STO two STOP three"),
            None,
            CHAT_MESSAGES,
            stop="STOP",
            temperature=0,
        )
    )
    assert "".join(chunk.text for chunk in chunks) == "one STO two "
    assert chunks[-1].finish_reason is FinishReason.STOP_SEQUENCE


def test_any_end_token_terminates_output():
    result = constrain.generate(
        ScriptedModel(),
        constrain.regex("a*"),
        "?",
        logit_bias={STOP_TOKEN_ID: 100},
        banned_tokens=[END_TOKEN_ID],
    )
    assert (result.text, result.finish_reason) == ("", FinishReason.EOS_TOKEN)


def test_logit_bias_and_banned_tokens_are_applied():
    constraint = constrain.choice(["p", "q"])
    for options in ({"logit_bias": {ord("q"): 99}}, {"banned_tokens": [ord("p")]}):
        assert (
            constrain.generate(
                create_fixed_reply_model("p"), constraint, "<assistant>", **options
            ).text
            == "q"
        )
    with pytest.raises(constrain.GenerationFailed, match="banned every token"):
        constrain.generate(
            create_fixed_reply_model("p"),
            constraint,
            CHAT_MESSAGES,
            banned_tokens=[ord("p"), ord("q")],
        )


def sample_text(**options):
    return constrain.generate(
        ScriptedModel(), constrain.regex("[c-k]{30}"), "?", seed=1, answer_first=False, **options
    ).text


@pytest.mark.parametrize(
    ("options", "is_greedy"),
    [
        ({}, False),
        ({"top_k": 1}, True),
        ({"top_p": 0.001}, True),
        ({"min_p": 1.0}, True),
        ({"min_p": 1.0, "min_keep": 20}, False),
        ({"top_k": 1, "samplers": ["temperature"]}, False),
        ({"temperature": 0.001}, True),
        ({"temperature": 0.001, "dynatemp_range": 9}, False),
        ({"temperature": 0, "presence_penalty": 9}, False),
    ],
)
def test_sampling_options_control_greediness_deterministically(options, is_greedy):
    assert (sample_text(**options) == sample_text(temperature=0)) == is_greedy
    assert sample_text(**options) == sample_text(**options)


def sample_letters(**options):
    """Return 150 letters sampled with probabilities 40% for c, 25% for d and 5% for e to k."""
    logits = np.full(len(PIECES), -30, np.float32)
    logits[ord("c") : ord("k") + 1] = np.log([0.4, 0.25, *[0.05] * 7])
    neutral_options = {"temperature": 1, "top_p": 1, "min_p": 0, "seed": 1}
    model = ScriptedModel(lambda tokens: logits)
    return constrain.generate(
        model, constrain.regex("[c-k]{150}"), "?", **neutral_options | options
    ).text


def test_typical_sampling_selects_token_with_surprisal_nearest_entropy():
    assert set(sample_letters()) == set("cdefghijk")
    assert set(sample_letters(typical_p=0.01)) == {"d"}


@pytest.mark.parametrize("mode", [1, 2])
def test_mirostat_tau_controls_surprisal(mode):
    assert sample_letters(mirostat_mode=mode, mirostat_tau=0.01).count("c") > 140
    assert sample_letters(mirostat_mode=mode, mirostat_tau=2.3).count("c") < 90


def test_cancel_and_time_limit_stop_generation():
    cancel_event = threading.Event()
    chunks = constrain.stream(
        create_fixed_reply_model("q" * 50), None, CHAT_MESSAGES, cancel=cancel_event
    )
    next(chunks)
    cancel_event.set()
    assert list(chunks)[-1].finish_reason is FinishReason.CANCELLED
    assert (
        constrain.generate(ScriptedModel(), None, "?", time_limit=1e-9).finish_reason
        is FinishReason.TIME_LIMIT
    )
    with pytest.raises(constrain.GenerationFailed, match="time limit"):
        constrain.generate(ScriptedModel(), PERSON_SCHEMA, "?", time_limit=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"top_p": 2}, "top_p=2"),
        ({"stop": "x"}, "constraint=None"),
    ],
)
def test_invalid_option_error_names_option(options, message):
    with pytest.raises(constrain.InvalidOption, match=message):
        constrain.generate(ScriptedModel(), PERSON_SCHEMA, "?", **options)


def test_system_prompt_is_prepended_to_prompt():
    model = ScriptedModel(
        create_logits_function(
            lambda prompt: str(prompt == "<system>Be brief.<user>Go.<assistant>")
        )
    )
    assert constrain.generate(model, None, "Go.", system_prompt="Be brief.").text == "True"


def test_async_functions_match_sync_output():
    async def iterate_prompts():
        yield CHAT_MESSAGES
        yield CHAT_MESSAGES

    async def generate_texts():
        model = create_fixed_reply_model(ANSWER)
        generation = await constrain.agenerate(model, PERSON_SCHEMA, CHAT_MESSAGES)
        chunks = [
            chunk.text async for chunk in constrain.astream(model, PERSON_SCHEMA, CHAT_MESSAGES)
        ]
        batch_texts = [
            result.text
            async for result in constrain.agenerate_many(model, PERSON_SCHEMA, iterate_prompts())
        ]
        return [generation.text, "".join(chunks), *batch_texts]

    assert asyncio.run(generate_texts()) == [ANSWER] * 4


def create_label_model(coverage):
    """Return a model whose answers "p", "pq" and "z" have 0.3, 0.6 and 0.1 times `coverage`."""
    transitions = {
        ord("p"): {END_TOKEN_ID: 1 / 3, ord("q"): 2 / 3},
        ord("q"): {END_TOKEN_ID: 1},
        ord("z"): {END_TOKEN_ID: 1},
    }

    def compute_logits(tokens):
        first_token_probabilities = {
            ord("p"): 0.9 * coverage,
            ord("z"): 0.1 * coverage,
            0: 1 - coverage,
        }
        logits = np.full(len(PIECES), -40, np.float32)
        for token, probability in transitions.get(tokens[-1], first_token_probabilities).items():
            logits[token] = math.log(probability)
        return logits

    return ScriptedModel(compute_logits)


def test_classify_scores_complete_labels():
    result = constrain.classify(create_label_model(0.5), ["p", "pq", "z"], "text")
    assert dict(result) == pytest.approx({"p": 0.3, "pq": 0.6, "z": 0.1}, abs=1e-4)
    assert (result.label, result.coverage) == ("pq", pytest.approx(0.5, abs=1e-4))


def test_classify_warns_on_low_coverage():
    with pytest.warns(constrain.LowCoverageWarning, match="0.10%"):
        constrain.classify(create_label_model(0.001), ["p", "pq", "z"], "text")
