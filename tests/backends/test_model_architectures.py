"""Tests of SentencePiece, recurrent models and LoRA, with tiny models and random weights."""

import pytest

import constrain
from support import tiny_models

YES_NO_CONSTRAINT, WORD_CONSTRAINT = (
    constrain.choice(["yes", "no"]),
    constrain.regex("[a-z]{4}-fixed-[a-z]{8}"),
)


@pytest.fixture(scope="module")
def tiny_llama(tiny_file):
    return constrain.load(tiny_file, n_ctx=512, n_threads=1)


@pytest.mark.parametrize("stream", [False, True])
def test_sentencepiece_allows_token_with_leading_space(tiny_llama, stream):
    (space_prefixed_token,) = tiny_llama.tokenize(b"yes", add_bos=False)
    with constrain.activate(tiny_llama, YES_NO_CONSTRAINT) as activation:
        response = tiny_llama("a", logit_bias={space_prefixed_token: 50}, stream=stream)
        assert (
            "".join(chunk["choices"][0]["text"] for chunk in (response if stream else [response]))
            == "yes"
        )
    assert activation.results[0].generated_token_count == 1


def test_transformers_sentencepiece_handles_leading_space(tiny_model_directory):
    pipeline = constrain.load(tiny_model_directory, backend="transformers")
    space_prefixed_token = pipeline.tokenizer.convert_tokens_to_ids("▁yes")
    result = constrain.generate(
        pipeline, YES_NO_CONSTRAINT, "a", logit_bias={space_prefixed_token: 50}
    )
    assert (result.text, result.generated_token_count) == ("yes", 1)
    with constrain.activate(
        pipeline, constrain.choice([" a 日本"]), answer_first=False
    ) as activation:
        pipeline("a", max_new_tokens=20)
    assert activation.results[0].text == " a 日本"


@pytest.mark.parametrize("text", [" a  no", "日本 🐙", "a\nb"])
def test_sentencepiece_preserves_forced_text(tiny_llama, text):
    assert (
        constrain.generate(tiny_llama, constrain.choice([text]), "a", answer_first=False).text
        == text
    )


def test_chat_prompt_omits_bos_token(tiny_llama):
    assert constrain.chat_prompt(tiny_llama, [{"role": "user", "content": "no"}]) == "no\n"


def test_extract_supports_template_without_system_role(tiny_llama):
    (record,) = constrain.extract(tiny_llama, {"type": "boolean"}, ["yes"], doubt_below=0)
    assert record.status == "ok"


def test_batch_exceeding_kv_cache_matches_sequential_calls(tiny_llama):
    prompts = [f"{index}{'b' * 480}" for index in range(5)]
    sequential_texts = [
        constrain.generate(tiny_llama, WORD_CONSTRAINT, prompt, temperature=0).text
        for prompt in prompts
    ]
    assert [
        result.text
        for result in constrain.generate_many(tiny_llama, WORD_CONSTRAINT, prompts, temperature=0)
    ] == sequential_texts


def test_recurrent_model_matches_baseline_and_rejects_draft(tiny_file, tmp_path):
    path = tiny_models.save_mamba(tiny_file, tmp_path / "mamba.gguf")
    prompts = [f"{'shared ' * 8}{suffix}" for suffix in ("a", "b", "ab", "a", "c")]

    def generate_baseline(prompt):
        fresh_model = constrain.load(path, n_ctx=256, n_threads=1)
        return constrain.generate(
            fresh_model, WORD_CONSTRAINT, prompt, temperature=0, jump_forward=False
        ).text

    expected, mamba = (
        list(map(generate_baseline, prompts)),
        constrain.load(path, n_ctx=256, n_threads=1),
    )
    assert len(set(expected)) > 2
    assert [
        constrain.generate(mamba, WORD_CONSTRAINT, prompt, temperature=0).text for prompt in prompts
    ] == expected
    assert [
        result.text
        for result in constrain.generate_many(
            mamba, WORD_CONSTRAINT, prompts, temperature=0, batch_size=2
        )
    ] == expected
    with constrain.activate(mamba, WORD_CONSTRAINT):
        assert [
            mamba(prompt, temperature=0, max_tokens=40)["choices"][0]["text"] for prompt in prompts
        ] == expected
    with pytest.raises(constrain.InvalidOption, match="supports rollback"):
        constrain.generate(mamba, WORD_CONSTRAINT, "a", draft=constrain.PromptLookup())


def test_lora_adapters_apply_per_call(tiny_llama, tiny_file, tmp_path):
    first_adapter, second_adapter = (
        tiny_models.save_lora(tmp_path / f"{seed}.gguf", seed) for seed in (1, 2)
    )

    def generate_text(model=tiny_llama, **options):
        return constrain.generate(model, WORD_CONSTRAINT, "a", temperature=0, **options).text

    base_text, one_adapter_text, two_adapter_text = (
        generate_text(),
        generate_text(lora={first_adapter: 1}),
        generate_text(lora={first_adapter: 1, second_adapter: 0.5}),
    )
    assert len({base_text, one_adapter_text, two_adapter_text}) == 3
    assert generate_text() == generate_text(lora={first_adapter: 0}) == base_text
    lora_llama = constrain.load(tiny_file, n_ctx=256, n_threads=1, lora_path=str(first_adapter))
    assert (
        generate_text(lora_llama)
        == next(constrain.generate_many(lora_llama, WORD_CONSTRAINT, ["a"], temperature=0)).text
        == one_adapter_text
    )
    with pytest.raises(constrain.InvalidOption, match="not a GGUF LoRA"):
        generate_text(lora={tiny_file: 1})


def test_draft_model_with_different_vocabulary_is_rejected(llama, tiny_llama):
    with pytest.raises(constrain.UnsupportedModel, match="vocabulary is not the target's"):
        constrain.generate(llama, YES_NO_CONSTRAINT, "a", draft=constrain.DraftModel(tiny_llama))
