"""Tests that batched and cached calls match a single call on an empty cache, per cache type."""

import functools
import random
import string

import pytest
import torch

import constrain
from support import tiny_models

WORD_CONSTRAINT = constrain.regex("[a-z]{4}-fixed-[a-z]{6}")
LOGPROB_OPTIONS = {"temperature": 0, "logprobs": 0, "on_spoiled": "keep"}
WINDOW_ONLY_OPTIONS = {"swa_full": False}
# For each cache type, the function that saves a model and the options to load it with.
MODELS_BY_CACHE_TYPE = {
    "dense": (functools.partial(tiny_models.save_gemma, window_size=0), {}),
    "window": (functools.partial(tiny_models.save_gemma, window_size=128), {}),
    "narrow window": (functools.partial(tiny_models.save_gemma, window_size=4), {}),
    "window in a small pool": (
        functools.partial(tiny_models.save_gemma, window_size=16),
        WINDOW_ONLY_OPTIONS,
    ),
    "hybrid": (tiny_models.save_lfm, {}),
    "hybrid with a window": (
        functools.partial(tiny_models.save_lfm, window_size=16),
        WINDOW_ONLY_OPTIONS,
    ),
    "recurrent": (tiny_models.save_mamba, {}),
    "LongRoPE": (functools.partial(tiny_models.save_phi, original_context_length=1024), {}),
}


def generate_letters(rng, length):
    return "".join(rng.choices(string.ascii_lowercase, k=length))


def generate_prompts(seed, prompt_count, prefix_length, suffix_lengths):
    rng = random.Random(seed)
    prefixes = [generate_letters(rng, prefix_length), generate_letters(rng, prefix_length)]
    return [
        rng.choice(prefixes) + generate_letters(rng, rng.choice(suffix_lengths))
        for _ in range(prompt_count)
    ]


def assert_logprobs_match(actual, expected):
    """Compare logprobs up to the first differing token, because rounding can flip a near-tie."""
    for token, expected_token in zip(actual.tokens, expected.tokens, strict=False):
        assert token.logprob == pytest.approx(expected_token.logprob, abs=0.03)
        if token.id != expected_token.id:
            return


def generate_with_empty_cache(path, prompts):
    load_options = {"n_ctx": 1024, "n_threads": 1, "n_threads_batch": 1, "flash_attn": True}
    for prompt in prompts:
        llm = constrain.load(path, **load_options)
        yield constrain.generate(
            llm, WORD_CONSTRAINT, prompt, jump_forward=False, **LOGPROB_OPTIONS
        )
        llm.close()


def load_llama(path, **options):
    return constrain.load(path, n_ctx=1024, n_threads=1, n_threads_batch=1, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("cache_type", MODELS_BY_CACHE_TYPE)
def test_batched_and_sequential_calls_match_empty_cache(cache_type, seed, tiny_file, tmp_path):
    save_model, options = MODELS_BY_CACHE_TYPE[cache_type]
    path = save_model(tiny_file, tmp_path / "model.gguf")
    prompts = generate_prompts(seed, 30, prefix_length=200, suffix_lengths=[2, 3, 5, 300])
    expected_results = list(generate_with_empty_cache(path, prompts))
    llm = load_llama(path, **options)

    batch_results = constrain.generate_many(
        llm, WORD_CONSTRAINT, prompts, batch_size=4, **LOGPROB_OPTIONS
    )
    for actual, expected in zip(batch_results, expected_results, strict=True):
        assert actual.error is None
        assert_logprobs_match(actual, expected)
    for prompt, expected in zip(prompts, expected_results, strict=True):
        assert_logprobs_match(
            constrain.generate(llm, WORD_CONSTRAINT, prompt, **LOGPROB_OPTIONS), expected
        )


@pytest.mark.slow
def test_drafts_longer_than_sliding_window_preserve_logprobs(tiny_file, tmp_path):
    path = tiny_models.save_gemma(tiny_file, tmp_path / "model.gguf", window_size=4)
    prompts = generate_prompts(0, 12, prefix_length=400, suffix_lengths=[2, 500])
    llm = load_llama(path, n_batch=4, n_ubatch=4)
    draft = constrain.DraftModel(load_llama(tiny_file), min_tokens=8, max_tokens=8)
    batch_results = constrain.generate_many(
        llm, WORD_CONSTRAINT, prompts, batch_size=3, draft=draft, **LOGPROB_OPTIONS
    )
    for actual, expected in zip(
        batch_results, generate_with_empty_cache(path, prompts), strict=True
    ):
        assert actual.drafted_token_count
        assert_logprobs_match(actual, expected)


@pytest.fixture
def batch_sizes(monkeypatch):
    """The token count of each `llama_decode` call."""
    import llama_cpp

    token_counts = []
    original_decode = llama_cpp.llama_decode

    def record_and_decode(context, batch):
        token_counts.append(batch.n_tokens)
        return original_decode(context, batch)

    monkeypatch.setattr(llama_cpp, "llama_decode", record_and_decode)
    return token_counts


def test_batch_padding_to_multiple_of_four_preserves_logprobs(tiny_file, batch_sizes):
    llm = load_llama(tiny_file)
    prompt = [40, 41, 42, 43, 44, 45, 46]
    result = constrain.generate(
        llm, None, prompt, max_tokens=3, jump_forward=False, **LOGPROB_OPTIONS
    )
    assert batch_sizes == [8, 1, 1]
    reference_llm = load_llama(tiny_file, logits_all=True)
    reference_llm.eval(prompt + [token.id for token in result.tokens])
    for position, token in enumerate(result.tokens, start=len(prompt) - 1):
        logprobs = reference_llm.logits_to_logprobs(reference_llm.scores[position])
        assert token.logprob == pytest.approx(logprobs[token.id], abs=2e-3)


@pytest.mark.parametrize("options", [{}, WINDOW_ONLY_OPTIONS], ids=["full pool", "small pool"])
def test_sliding_window_model_evaluates_shared_prefix_once(
    options, tiny_file, tmp_path, batch_sizes
):
    llm = load_llama(
        tiny_models.save_gemma(tiny_file, tmp_path / "model.gguf", window_size=64), **options
    )
    list(
        constrain.generate_many(
            llm, WORD_CONSTRAINT, ["x" * 300 + suffix for suffix in "abcd"], temperature=0
        )
    )
    assert 300 < sum(batch_sizes) < 2 * 300


@pytest.mark.slow
def test_transformers_long_rope_matches_uncached_forward_pass(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 96}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0, 12.0, 20.0]}
    position_limits = {"max_position_embeddings": 1024, "original_max_position_embeddings": 96}
    model_directory = tiny_models.save_sentencepiece_llama(
        tmp_path, "phi3", pad_token_id=0, rope_parameters=rope, **position_limits
    )
    pipeline = constrain.load(model_directory, backend="transformers", device="cpu")
    # The prompts are short, long, or cross the LongRoPE threshold during generation.
    prompts = generate_prompts(0, 12, prefix_length=70, suffix_lengths=[2, 12, 18, 22, 90])

    batch_results = list(
        constrain.generate_many(pipeline, WORD_CONSTRAINT, prompts, batch_size=4, **LOGPROB_OPTIONS)
    )
    sequential_results = [
        constrain.generate(pipeline, WORD_CONSTRAINT, prompt, **LOGPROB_OPTIONS)
        for prompt in prompts
    ]
    for prompt, result in zip(prompts * 2, batch_results + sequential_results, strict=True):
        tokens = pipeline.tokenizer.encode(prompt)
        for token in result.tokens:
            with torch.no_grad():
                logits = pipeline.model(torch.tensor([tokens])).logits[0, -1]
            assert token.logprob == pytest.approx(logits.log_softmax(-1)[token.id].item(), abs=2e-3)
            tokens.append(token.id)
