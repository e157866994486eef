"""Threads and context sizes of MLX models with random weights."""

import asyncio
import importlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import constrain
from support.scripted_model import LENIENT_OPTIONS

pytest.importorskip("mlx_lm")
mx = pytest.importorskip("mlx.core")

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ignore_early_close")]

BASE_CONFIG = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
}
GPT_OSS_CONFIG = BASE_CONFIG | {
    "model_type": "gpt_oss",
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0},
}
GEMMA_4_TEXT_CONFIG = BASE_CONFIG | {
    "model_type": "gemma4_text",
    "global_head_dim": 16,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "sliding_window_pattern": 2,
}
SCALED_ROPE_CONFIGS = {
    "llama3": BASE_CONFIG | {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}},
    "gpt_oss": GPT_OSS_CONFIG,
    "gemma4": {"model_type": "gemma4", "vocab_size": 257, "text_config": GEMMA_4_TEXT_CONFIG},
}
DIGITS = constrain.regex("[0-9]{3}")
OPTIONS = {"temperature": 0, "max_tokens": 8, "logprobs": 0, **LENIENT_OPTIONS}


def create_model(config, is_lazy=False):
    """Return a model as `mlx_lm.load` does, and a tokenizer with one token per byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(json.loads(json.dumps(config))))
    if not is_lazy:
        mx.eval(model.parameters())
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return model, PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def generate_tokens(llm):
    return constrain.generate(llm, DIGITS, "abc", **OPTIONS).tokens


@pytest.mark.parametrize("config", SCALED_ROPE_CONFIGS.values(), ids=SCALED_ROPE_CONFIGS)
def test_first_call_can_run_in_any_thread(config):
    expected_tokens = generate_tokens(create_model(config))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate_tokens, [create_model(config)])) == [expected_tokens]
        llm = pool.submit(create_model, config).result()
    assert generate_tokens(llm) == expected_tokens
    result = asyncio.run(constrain.agenerate(create_model(config), DIGITS, "abc", **OPTIONS))
    assert result.tokens == expected_tokens


def test_lazy_weights_of_another_thread_raise_and_are_not_replaced():
    expected_tokens = generate_tokens(create_model(BASE_CONFIG))
    llm = create_model(BASE_CONFIG, is_lazy=True)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(constrain.UnsupportedModel, match=r"weight .* mlx\.core\.eval"):
            pool.submit(generate_tokens, llm).result()
        mx.eval(llm[0].state)
        assert pool.submit(generate_tokens, llm).result() == expected_tokens


def assert_context_size(llm, expected_size):
    with pytest.raises(constrain.PromptTooLong, match=f"{expected_size}|{expected_size:,}"):
        constrain.generate(llm, DIGITS, [0] * (expected_size + 7))


@pytest.mark.parametrize("model_type", ["mistral3", "pixtral", "qwen2_vl"])
def test_context_size_is_read_from_text_config(model_type):
    text_config = BASE_CONFIG | {"max_position_embeddings": 5000}
    assert_context_size(create_model({"model_type": model_type, "text_config": text_config}), 5000)


def test_context_size_defaults_to_that_of_language_model():
    assert_context_size(create_model(SCALED_ROPE_CONFIGS["gemma4"]), 131072)


def test_context_size_is_read_from_config_file_if_model_arguments_omit_it(tmp_path):
    config = GPT_OSS_CONFIG | {"max_position_embeddings": 5000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, tokenizer = create_model(config)
    tokenizer.name_or_path = str(tmp_path)
    assert_context_size((model, tokenizer), 5000)
