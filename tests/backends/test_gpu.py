"""Tests that GPU output matches CPU output. Only the real-model tests download files."""

import functools
import json
import os
import subprocess
import sys

import llama_cpp
import pytest
import torch

import constrain
from constrain.backends.llama_cpp import devices
from support import tiny_models
from support.scripted_model import LENIENT_OPTIONS

pytestmark = pytest.mark.gpu

requires_offload = pytest.mark.skipif(
    not llama_cpp.llama_supports_gpu_offload(), reason="llama.cpp has no GPU to offload to"
)
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")

WORD_CONSTRAINT = constrain.regex("[a-z]{4}-fixed-[a-z]{4}")
PROMPT_SUFFIXES = ("yes", "no no", "1234567", "yes", "A MUCH LONGER ONE")
PROMPTS = [f"a shared start, {suffix}" for suffix in PROMPT_SUFFIXES]
GREEDY_OPTIONS = {"temperature": 0, "max_tokens": 40}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    # CUDA's flash attention has no kernel for the head size of a smaller model.
    return tiny_models.save_sentencepiece_llama(
        tmp_path_factory.mktemp("wide"), hidden_size=256, initializer_range=0.08
    )


def generate_sequentially(model, **options):
    return [
        constrain.generate(
            model, WORD_CONSTRAINT, prompt, **GREEDY_OPTIONS, **LENIENT_OPTIONS, **options
        ).text
        for prompt in PROMPTS
    ]


def generate_batch(model, **options):
    return list(
        constrain.generate_many(
            model,
            WORD_CONSTRAINT,
            PROMPTS,
            batch_size=3,
            **GREEDY_OPTIONS,
            **LENIENT_OPTIONS,
            **options,
        )
    )


def run_cli(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "constrain", *arguments], capture_output=True, text=True, check=True
    )


@requires_offload
@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize(
    ("options", "layer_count"),
    [
        ({}, 3),
        ({"n_gpu_layers": 2}, 2),
        ({"offload_kqv": False}, 3),
        ({"flash_attn": False}, 3),
        ({"split_mode": 0, "main_gpu": 0}, 3),
        ({"tensor_split": [1.0]}, 3),
    ],
)
def test_offloaded_model_output_matches_cpu(model_directory, options, layer_count, capfd):
    cpu_model = constrain.load(
        f"{model_directory}:F32", n_ctx=512, n_gpu_layers=0, op_offload=False
    )
    expected = generate_sequentially(cpu_model, jump_forward=False)
    assert len(set(expected)) > 2
    llama = constrain.load(f"{model_directory}:F32", n_ctx=512, verbose=True, **options)
    assert f"offloaded {layer_count}/3 layers" in capfd.readouterr().err
    assert generate_sequentially(llama) == expected
    assert (
        generate_sequentially(llama, draft=constrain.DraftModel(cpu_model, min_confidence=0))
        == expected
    )
    assert [result.text for result in generate_batch(llama)] == expected
    with constrain.activate(llama, WORD_CONSTRAINT, **LENIENT_OPTIONS):
        assert [
            llama(prompt, **GREEDY_OPTIONS)["choices"][0]["text"] for prompt in PROMPTS
        ] == expected


@requires_offload
@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("quantization", ["Q8_0", "Q4_0"])
def test_quantized_batch_logprobs_match_cpu(model_directory, quantization):
    model = f"{model_directory}:{quantization}"
    cpu_model = constrain.load(model, n_ctx=512, n_gpu_layers=0, op_offload=False)
    # Rounding differs between devices and can flip a near-tie, so compare logprobs, not tokens.
    for result in generate_batch(constrain.load(model, n_ctx=512), logprobs=0, input_logprobs=0):
        tokens = [token.id for token in (*result.input_tokens, *result.tokens)]
        cpu_tokens = constrain.generate(
            cpu_model, WORD_CONSTRAINT, tokens, input_logprobs=0, **LENIENT_OPTIONS
        ).input_tokens
        assert [token.logprob for token in result.tokens] == pytest.approx(
            [token.logprob for token in cpu_tokens[result.input_token_count :]], abs=0.15
        )


@requires_offload
@pytest.mark.usefixtures("cache")
def test_cli_uses_gpu_without_printing_native_log(model_directory, tmp_path):
    info_process = run_cli("info")
    assert "as many layers as fit" in info_process.stdout and not info_process.stderr
    (input_path := tmp_path / "texts.csv").write_text("text\nyes\nno\n")
    model_path = constrain.model_file(model_directory)
    # Random weights have low confidence, and a record with status "doubtful" causes exit status 1.
    options = ("--schema", '{"type": "boolean"}', "--model", model_path, "--doubt-below", "0")
    extract_process = run_cli("extract", input_path, "-q", *options)
    assert [json.loads(line)["status"] for line in extract_process.stdout.splitlines()] == [
        "ok",
        "ok",
    ]
    (summary,) = extract_process.stderr.splitlines()
    assert summary.startswith("2 rows: 2 ok")


@requires_cuda
@pytest.mark.filterwarnings("ignore::constrain.LowCoverageWarning")
def test_transformers_cuda_output_matches_cpu(model_directory):
    cpu_model, pipeline = (
        constrain.load(model_directory, backend="transformers", device=device, dtype="float32")
        for device in ("cpu", "cuda")
    )
    expected = generate_sequentially(cpu_model)
    assert len(set(expected)) > 2
    assert (
        generate_sequentially(pipeline)
        == [result.text for result in generate_batch(pipeline)]
        == expected
    )
    with constrain.activate(pipeline, WORD_CONSTRAINT, **LENIENT_OPTIONS) as activation:
        pipeline(PROMPTS, do_sample=False, max_new_tokens=40)
    assert [result.text for result in activation.results] == expected
    distributions = [
        dict(constrain.classify(model, ["yes", "no"], "a")) for model in (cpu_model, pipeline)
    ]
    assert distributions[0] == pytest.approx(distributions[1], abs=1e-3)


@requires_cuda
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_logits_are_masked_on_device(model_directory, dtype):
    pipeline = constrain.load(model_directory, backend="transformers", device="cuda", dtype=dtype)
    logits = torch.zeros(1, len(pipeline.tokenizer), device="cuda", dtype=pipeline.model.dtype)
    processor = constrain.logits_processor(pipeline, constrain.choice(["A"]))
    masked_logits = processor(torch.ones(1, 1, dtype=torch.long, device="cuda"), logits)
    assert (masked_logits.device, masked_logits.dtype) == (logits.device, logits.dtype)
    allowed_tokens = pipeline.tokenizer.convert_ids_to_tokens(
        masked_logits[0].isfinite().nonzero()[:, 0]
    )
    cpu_masked_logits = processor(torch.ones(1, 1, dtype=torch.long), logits.cpu())
    assert (
        "A" in allowed_tokens
        and "B" not in allowed_tokens
        and torch.equal(masked_logits.cpu(), cpu_masked_logits)
    )
    for decoding_options in ({"do_sample": True}, {"do_sample": False, "num_beams": 3}):
        with constrain.activate(pipeline, WORD_CONSTRAINT, **LENIENT_OPTIONS):
            responses = pipeline(
                "a",
                max_new_tokens=40,
                num_return_sequences=2,
                return_full_text=False,
                **decoding_options,
            )
        assert (
            len(
                [
                    WORD_CONSTRAINT.parse(response["generated_text"].strip())
                    for response in responses
                ]
            )
            == 2
        )


@requires_offload
@pytest.mark.parametrize(
    "options", [{}, {"n_gpu_layers": 4, "offload_kqv": False}, {"flash_attn": True}]
)
def test_offloaded_real_model_output_is_constrained(gguf_file, options):
    llama, city_constraint = (
        constrain.load(gguf_file, **options),
        constrain.choice([" Paris", " Rome"]),
    )
    assert llama.model_params.n_gpu_layers != 0
    prompts = ["The capital of France is", "The capital of Italy is"]
    assert [
        result.text
        for result in constrain.generate_many(llama, city_constraint, prompts, temperature=0)
    ] == [" Paris", " Rome"]
    with constrain.activate(llama, city_constraint):
        assert llama(prompts[1], temperature=0)["choices"][0]["text"] == " Rome"


@requires_cuda
def test_real_model_on_cuda_is_constrained(repository):
    pipeline = constrain.load(repository, backend="transformers", device="cuda", dtype="float16")
    processor = constrain.logits_processor(pipeline, constrain.choice(["A", "B"]))
    logits = torch.randn(1, 49152).half().cuda()
    masked_logits = processor(torch.ones(1, 1, dtype=torch.long).cuda(), logits)
    allowed_tokens = masked_logits[0].isfinite().nonzero()[:, 0]
    assert pipeline.tokenizer.convert_ids_to_tokens(allowed_tokens) == ["A", "B"]
    assert masked_logits.is_cuda and torch.equal(
        masked_logits[0, allowed_tokens], logits[0, allowed_tokens]
    )
    # Unconstrained, the model would generate "Paris".
    with constrain.activate(pipeline, constrain.choice([" Rome", " Oslo"])):
        (response,) = pipeline("The capital of France is", return_full_text=False)
    assert response["generated_text"] in (" Rome", " Oslo")


@requires_offload
@pytest.mark.parametrize("n_gpu_layers", [-1, 1])
@pytest.mark.parametrize(
    ("save_model", "options"),
    [
        (functools.partial(tiny_models.save_gemma, window_size=16), {}),
        (functools.partial(tiny_models.save_gemma, window_size=16), {"swa_full": False}),
        (tiny_models.save_lfm, {}),
    ],
    ids=["window", "window in a small pool", "hybrid"],
)
def test_sliding_window_and_hybrid_logprobs_match_cpu(
    tiny_file, tmp_path, save_model, options, n_gpu_layers
):
    path = save_model(tiny_file, tmp_path / "model.gguf")
    prompts = [f"{'a long and shared start, ' * 4}{suffix}" for suffix in PROMPT_SUFFIXES]
    logprob_options = {"logprobs": 0, **GREEDY_OPTIONS, **LENIENT_OPTIONS}
    cpu_model = constrain.load(path, n_ctx=512, n_gpu_layers=0, op_offload=False, flash_attn=False)
    llama = constrain.load(path, n_ctx=512, n_gpu_layers=n_gpu_layers, **options)
    results = constrain.generate_many(
        llama, WORD_CONSTRAINT, prompts, batch_size=3, **logprob_options
    )
    for prompt, result in zip(prompts, results, strict=True):
        prompt_tokens = cpu_model.tokenize(prompt.encode())
        tokens = prompt_tokens + [token.id for token in result.tokens]
        expected = constrain.generate(cpu_model, None, tokens, input_logprobs=0, max_tokens=1)
        assert [token.logprob for token in result.tokens] == pytest.approx(
            [token.logprob for token in expected.input_tokens[len(prompt_tokens) :]], abs=0.1
        )


@requires_offload
@pytest.mark.usefixtures("cache")
def test_load_offloads_only_layers_that_fit_in_free_memory(
    model_directory, monkeypatch, capfd, caplog
):
    path = constrain.model_file(f"{model_directory}:F32")
    expected = generate_sequentially(constrain.load(path, n_ctx=512))
    (gpu, *_) = (device for device in devices.list_devices() if device.is_gpu)
    low_memory_gpu = gpu._replace(free_byte_count=(1 << 30) + os.path.getsize(path) * 3 // 4)
    monkeypatch.setattr(devices, "list_devices", lambda: [low_memory_gpu])
    llama = constrain.load(path, n_ctx=512, verbose=True)
    assert "offloaded 1/3 layers" in capfd.readouterr().err
    assert "1 of 3 layers" in caplog.text
    assert generate_sequentially(llama) == expected
