"""Tests that the scheduler matches a direct forward pass, for tiny models of each architecture."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import constrain
from constrain.backends.transformers import device_lock, device_logits, host, scheduled_call

WORD_CONSTRAINT = constrain.regex("[a-z]{3}_fixed_[a-z]{6}")
PROMPTS = [
    f"{'a shared beginning, ' * 2}{suffix}" for suffix in ("yes", "no no", "1234567", "yes", "A")
]
SIZE_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
ATTENTION_CONFIG = {"num_attention_heads": 4, "num_key_value_heads": 2}
DELTA_NET_CONFIG = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
MAMBA_CONFIG = {
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
    "num_local_experts": 0,
    "shared_intermediate_size": 32,
}
SHARED_KV_CONFIG = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": 9,
    "head_dim": 8,
    "global_head_dim": 8,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 360,
}
# For each model type, its config and whether its sequences can be packed into one forward pass.
ARCHITECTURES = {
    "llama": (SIZE_CONFIG | ATTENTION_CONFIG, True),
    "qwen3": (SIZE_CONFIG | ATTENTION_CONFIG | {"head_dim": 8}, True),
    "mistral": (SIZE_CONFIG | ATTENTION_CONFIG | {"sliding_window": 9}, True),
    "gemma2": (SIZE_CONFIG | ATTENTION_CONFIG | {"head_dim": 8, "sliding_window": 9}, True),
    "gpt2": ({"n_embd": 32, "n_layer": 2, "n_head": 4}, True),
    "bloom": ({"hidden_size": 32, "n_layer": 2, "n_head": 4}, False),
    "lfm2": (SIZE_CONFIG | ATTENTION_CONFIG | {"layer_types": ["conv", "full_attention"]}, True),
    "qwen3_5_text": (SIZE_CONFIG | ATTENTION_CONFIG | DELTA_NET_CONFIG, True),
    "qwen3_next": (SIZE_CONFIG | ATTENTION_CONFIG | DELTA_NET_CONFIG | {"num_experts": 0}, True),
    "granitemoehybrid": (SIZE_CONFIG | ATTENTION_CONFIG | MAMBA_CONFIG, True),
    "gemma4_text": (SIZE_CONFIG | ATTENTION_CONFIG | SHARED_KV_CONFIG, True),
    "mamba": ({"hidden_size": 32, "num_hidden_layers": 2}, False),
}

pytestmark = pytest.mark.slow


def create_model_and_tokenizer(model_type, tiny_model_directory):
    config_options, _ = ARCHITECTURES[model_type]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model_directory)
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        eos_token_id=2,
        initializer_range=0.3,
        **config_options,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval(), tokenizer


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_batch_logprobs_match_uncached_forward_pass(model_type, tiny_model_directory):
    _, can_pack = ARCHITECTURES[model_type]
    model, tokenizer = create_model_and_tokenizer(model_type, tiny_model_directory)
    forward_passes = []
    model.register_forward_hook(lambda *_: forward_passes.append(None))

    options = {"tokenizer": tokenizer, "temperature": 0, "batch_size": 3, "answer_first": False}
    jump_forward_results = list(constrain.generate_many(model, WORD_CONSTRAINT, PROMPTS, **options))
    assert (len(forward_passes) < 25) == can_pack
    logprob_results = constrain.generate_many(
        model, WORD_CONSTRAINT, PROMPTS, logprobs=0, **options
    )
    for prompt, result, jump_forward_result in zip(
        PROMPTS, logprob_results, jump_forward_results, strict=True
    ):
        output_tokens = [token.id for token in result.tokens]
        with torch.no_grad():
            logits = model(torch.tensor([tokenizer.encode(prompt) + output_tokens])).logits
        expected = logits[0, -len(output_tokens) - 1 : -1].log_softmax(-1)[
            range(len(output_tokens)), output_tokens
        ]
        assert [token.logprob for token in result.tokens] == pytest.approx(
            expected.tolist(), abs=2e-3
        )
        assert jump_forward_result.text == result.text


def test_finished_row_does_not_exceed_context_size(tiny_model_directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model_directory)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_positions=40, **ARCHITECTURES["gpt2"][0]
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    constraints = [constrain.regex("[a-z]{2}"), constrain.regex("[a-z]{30}")]
    results = constrain.generate_many(model, constraints, ["b" * 34, "b"], tokenizer=tokenizer)
    assert [len(result.text) for result in results] == [2, 30]


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2", "granitemoehybrid", "gemma4_text"])
def test_sequential_calls_reuse_shared_prefix_and_preserve_output(model_type, tiny_model_directory):
    prompts = ["x" * 200 + suffix for suffix in ("ab", "cd", "ef", "gh")]

    def generate_text(model, tokenizer, prompt):
        return constrain.generate(
            model, WORD_CONSTRAINT, prompt, tokenizer=tokenizer, temperature=0, answer_first=False
        ).text

    expected = [
        generate_text(*create_model_and_tokenizer(model_type, tiny_model_directory), prompt)
        for prompt in prompts
    ]
    model, tokenizer = create_model_and_tokenizer(model_type, tiny_model_directory)
    token_counts = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_hook(
        lambda _, inputs, output: token_counts.append(inputs[0].numel())
    )
    assert [generate_text(model, tokenizer, prompt) for prompt in prompts] == expected
    assert sum(token_counts) < 3 * 200
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_out_of_memory_fails_only_oversized_row(model_type, tiny_model_directory):
    model, tokenizer = create_model_and_tokenizer(model_type, tiny_model_directory)
    options = {"tokenizer": tokenizer, "temperature": 0}
    prompts = [letter * 40 for letter in "bcd"]
    expected = [
        constrain.generate(model, WORD_CONSTRAINT, prompt, **options).text for prompt in prompts
    ]

    def simulate_memory_limit(module, inputs, output):
        if output.shape[1] > 60:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.get_decoder().layers[-1].register_forward_hook(simulate_memory_limit)
    first_result, oversized_result, *other_results = constrain.generate_many(
        model, WORD_CONSTRAINT, [prompts[0], "z" * 100, *prompts[1:]], **options
    )
    assert [result.text for result in (first_result, *other_results)] == expected
    assert "no memory" in oversized_result.error


def test_device_lock_prevents_concurrent_forward_passes(tiny_model_directory, monkeypatch):
    for module in (device_logits, device_lock, host, scheduled_call):
        monkeypatch.setattr(module, "requires_device_lock", lambda device: True)
    model, tokenizer = create_model_and_tokenizer("llama", tiny_model_directory)
    usage_lock = threading.Lock()

    def assert_exclusive_access(*_):
        assert usage_lock.acquire(blocking=False)
        time.sleep(0.002)
        usage_lock.release()

    def generate_text(call_index):
        # With a logits processor, a call runs in the native decoding loop, in its own thread.
        processors = [lambda _, logits: logits] * (call_index % 2)
        with constrain.activate(model, WORD_CONSTRAINT, tokenizer=tokenizer) as activation:
            model.generate(torch.tensor([[1, 300]]), max_new_tokens=30, logits_processor=processors)
        return activation.results[0].text

    model.register_forward_hook(assert_exclusive_access)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(generate_text, range(8)))) == 1


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5_text", "granitemoehybrid", "gemma4_text"])
def test_hybrid_uses_at_most_twice_the_forward_passes_of_dense_model(
    model_type, tiny_model_directory
):
    def count_forward_passes(model_type):
        model, tokenizer = create_model_and_tokenizer(model_type, tiny_model_directory)
        forward_passes = []
        model.register_forward_hook(lambda *_: forward_passes.append(None))
        list(
            constrain.generate_many(
                model, WORD_CONSTRAINT, PROMPTS, tokenizer=tokenizer, temperature=0
            )
        )
        return len(forward_passes)

    assert count_forward_passes(model_type) <= 2 * count_forward_passes("llama")
