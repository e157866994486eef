"""Tests of the MLX backend, on the CPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import constrain
from support.scripted_model import LENIENT_OPTIONS

mlx_lm = pytest.importorskip("mlx_lm")
stream_generate = mlx_lm.stream_generate

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ignore_early_close")]

RECORD_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "is_open": {"type": "boolean"}},
    "required": ["name", "is_open"],
}
CODE_CONSTRAINT = constrain.regex("[A-Z]{3}-[0-9]{2}")
GREEDY_OPTIONS = {"temperature": 0, "max_tokens": 60, **LENIENT_OPTIONS}
PROMPTS = [
    f"{'the same beginning ' * 8}and then {'more ' * repeat_count}" for repeat_count in range(1, 6)
]


@pytest.fixture(scope="module")
def llm(tiny_model_directory):
    return constrain.load(tiny_model_directory, backend="mlx")


def test_batch_output_matches_sequential_calls_and_transformers(llm, tiny_model_directory):
    sequential_results = [
        constrain.generate(llm, RECORD_SCHEMA, prompt, **GREEDY_OPTIONS) for prompt in PROMPTS
    ]
    batch_results = list(constrain.generate_many(llm, RECORD_SCHEMA, PROMPTS, **GREEDY_OPTIONS))
    pipeline = constrain.load(tiny_model_directory, backend="transformers", dtype="float32")
    reference_results = constrain.generate_many(pipeline, RECORD_SCHEMA, PROMPTS, **GREEDY_OPTIONS)
    assert (
        [result.text for result in batch_results]
        == [result.text for result in sequential_results]
        == [result.text for result in reference_results]
    )
    assert batch_results[-1].cached_token_count and sequential_results[0].forced_token_count


def test_threads_drafts_and_streaming_preserve_output(llm):
    def generate_text(prompt, **options):
        return constrain.generate(llm, RECORD_SCHEMA, prompt, **GREEDY_OPTIONS, **options).text

    texts = list(map(generate_text, PROMPTS))
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(generate_text, PROMPTS)) == texts
    assert generate_text(PROMPTS[0], draft=constrain.LikelyValues()) == texts[0]
    assert (
        "".join(
            chunk.text
            for chunk in constrain.stream(llm, RECORD_SCHEMA, PROMPTS[0], **GREEDY_OPTIONS)
        )
        == texts[0]
    )


def test_activation_applies_to_previously_imported_functions(llm):
    model, tokenizer = llm
    unconstrained_text = mlx_lm.generate(model, tokenizer, "a", max_tokens=5)
    original_code = stream_generate.__code__
    with constrain.activate(
        model, CODE_CONSTRAINT, tokenizer=tokenizer, on_spoiled="keep"
    ) as activation:
        text = mlx_lm.generate(model, tokenizer, "a")
        responses = stream_generate(model, tokenizer, "a")
        with constrain.activate(model, None):
            assert mlx_lm.generate(model, tokenizer, "a", max_tokens=5) == unconstrained_text
    assert (
        CODE_CONSTRAINT.parse(text)
        == "".join(response.text for response in responses)
        == activation.results[0].text
    )
    assert stream_generate.__code__ is original_code


def test_activation_applies_user_sampler_and_logits_processors(llm):
    from mlx_lm.sample_utils import make_sampler

    def forbid_letter_a(tokens, logits):
        for piece, token in llm.tokenizer.get_vocab().items():
            if "A" in piece or piece == "<0x41>":
                logits[:, token] = -float("inf")
        return logits

    options = {"sampler": make_sampler(temp=5.0), "logits_processors": [forbid_letter_a]}
    with constrain.activate(llm, constrain.regex("[A-C]{9}"), on_spoiled="keep"):
        texts = {mlx_lm.generate(*llm, "a", **options) for _ in range(3)}
    assert len(texts) > 1 and all(re.fullmatch("[BC]{9}", text) for text in texts)


def test_truncation_and_unsupported_calls_raise_in_activation(llm):
    with constrain.activate(llm, CODE_CONSTRAINT):
        with pytest.raises(constrain.GenerationFailed):
            mlx_lm.generate(*llm, "a", max_tokens=1)
        with pytest.raises(constrain.InvalidOption, match="prompt_cache"):
            mlx_lm.generate(*llm, "a", prompt_cache=[])
        with pytest.raises(constrain.InvalidOption, match="BatchGenerator"):
            mlx_lm.batch_generate(*llm, [[1, 2]])


def test_real_model_selects_correct_choice(repository):
    llm = constrain.load(repository, backend="mlx")
    llm.model.set_dtype(pytest.importorskip("mlx.core").float32)
    capital_constraint = constrain.choice(["Rome", "Paris"])
    result = constrain.generate(llm, capital_constraint, "The capital of France is", temperature=0)
    assert result.value == "Paris"
