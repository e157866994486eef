import hashlib
import http.server
import inspect
import json
import os
import shutil
import subprocess
import sys
import threading
import types
from pathlib import Path

import httpx
import huggingface_hub
import llama_cpp
import pytest
import torch
import transformers

import constrain
from constrain import cli
from support import tiny_models

TEXT = "In 1889, Zoë paid 42 francs:  “très cher” 日本\n"
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def compute_actual_and_expected_logprobs(path, model, tokenizer):
    llama = constrain.load(path, n_ctx=256, logits_all=True)
    tokens = tokenizer.encode(TEXT)
    assert llama.tokenize(TEXT.encode()) == tokens
    llama.eval(tokens)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return torch.tensor(llama.scores[: len(tokens)]).log_softmax(-1), expected


def test_converted_logprobs_match_transformers(gguf_file, pipeline):
    actual, expected = compute_actual_and_expected_logprobs(
        gguf_file, pipeline.model, pipeline.tokenizer
    )
    assert (expected.exp() * (expected - actual)).sum(-1).mean() < 0.02


def test_converted_granite_logprobs_match_transformers(granite_file):
    pipeline = constrain.load(
        "ibm-granite/granite-4.0-350m", backend="transformers", dtype="float32"
    )
    actual, expected = compute_actual_and_expected_logprobs(
        granite_file, pipeline.model, pipeline.tokenizer
    )
    assert (expected.exp() * (expected - actual)).sum(-1).mean() < 0.02


GRANITE_SCALES = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
DENSE_GRANITE_4 = {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 96,
}


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"tie_word_embeddings": True},
        {"rope_parameters": LLAMA_3_ROPE},
        {"model_type": "granite", **GRANITE_SCALES},
        DENSE_GRANITE_4 | GRANITE_SCALES,
        {"model_type": "smollm3", "num_hidden_layers": 5, "pad_token_id": 0},
    ],
)
@pytest.mark.slow
def test_converted_logprobs_match_transformers_for_each_architecture(tmp_path, cache, config):
    model_directory = tiny_models.save_sentencepiece_llama(tmp_path / "model", **config)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    actual, expected = compute_actual_and_expected_logprobs(
        f"{model_directory}:F32", model, tokenizer
    )
    assert (actual - expected).abs().max() < 0.05


@pytest.mark.slow
def test_concurrent_processes_convert_once_without_torch(tiny_model_directory, cache):
    code = "import sys; sys.modules['torch'] = None; import constrain; "
    code += f"print(constrain.model_file(r'{tiny_model_directory}'))"
    processes = [
        subprocess.Popen([sys.executable, "-c", code], stdout=-1, stderr=-1, text=True)
        for _ in range(3)
    ]
    outputs, logs = zip(*(process.communicate() for process in processes), strict=True)
    assert {output.strip() for output in outputs} == {str(path) for path in cache.rglob("*.gguf")}
    assert outputs[0].endswith("Q8_0.gguf\n") and sum("Converting" in log for log in logs) == 1


def test_failed_conversion_leaves_no_gguf_file(tiny_model_directory, tmp_path, cache):
    model_directory = shutil.copytree(tiny_model_directory, tmp_path / "truncated")
    os.truncate(model_directory / "model.safetensors", 20_000)
    with pytest.raises(constrain.UnsupportedModel, match="cannot convert"):
        constrain.load(model_directory)
    assert not list(cache.rglob("*.gguf"))


@pytest.mark.parametrize(
    ("config", "architecture_name"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        (DENSE_GRANITE_4 | {"layer_types": ["mamba"]}, "granitemoehybrid with Mamba"),
        (DENSE_GRANITE_4 | {"num_local_experts": 8}, "granitemoehybrid with experts"),
        ({"model_type": "smollm3", "num_hidden_layers": 1, "no_rope_layers": [0]}, "smollm3 with"),
    ],
)
def test_unsupported_architecture_error_suggests_conversion_script(
    tmp_path, cache, config, architecture_name
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(
        constrain.UnsupportedModel, match=f"{architecture_name}.*convert_hf_to_gguf"
    ):
        constrain.load(tmp_path)


def test_split_gguf_loads_from_any_shard(tiny_file, tmp_path):
    tiny_models.save_split_gguf(tiny_file, tmp_path / "m.gguf")
    first_shard, second_shard = sorted(tmp_path.glob("*.gguf"))
    assert type(constrain.load(second_shard, n_ctx=256)) is llama_cpp.Llama
    first_shard.unlink()
    with pytest.raises(constrain.UnsupportedModel, match="needs all its parts"):
        constrain.load(second_shard)


@pytest.fixture
def run_with_mock_hub(tiny_file, tmp_path):
    """A function that runs a subprocess against a mock hub with one repository of GGUF files."""
    tiny_models.save_split_gguf(tiny_file, tmp_path / "m-Q8_0.gguf")
    files = {f"big/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    names = ["m.Q4_K_M.gguf", "m.Q4_0.gguf"]
    files |= dict.fromkeys(names, Path(tiny_file).read_bytes())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            model_info = {
                "id": "org/ready",
                "siblings": [{"rfilename": name} for name in files],
            }
            is_model_info_request = self.path.startswith("/api/models/org/ready")
            commit = "b" * 40 if "/old" in self.path or "b" * 40 in self.path else "a" * 40
            model_info["sha"] = commit
            body = (
                json.dumps(model_info).encode()
                if is_model_info_request
                else files.get(self.path.split("/", 5)[-1], b"")
            )
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("X-Error-Code", "" if body else "RepoNotFound")
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        environment["HF_HUB_CACHE"] = str(tmp_path / "hf")

        environment["CONSTRAIN_CACHE"] = str(tmp_path / "constrain_cache")

        def run_command(model, revision=None, **extra_environment):
            command = [sys.executable, "-m", "constrain", "info", model]
            if revision:
                call = f"constrain.model_file({model!r}, revision={revision!r})"
                code = f"import constrain; print({call})"
                command = [sys.executable, "-c", code]
            return subprocess.run(
                command,
                env=os.environ | environment | extra_environment,
                capture_output=True,
                text=True,
            )

        yield run_command
        server.shutdown()


@pytest.mark.slow
def test_prebuilt_gguf_is_downloaded(run_with_mock_hub):
    assert "m.Q4_K_M.gguf\n" in run_with_mock_hub("org/ready").stdout
    assert "m.Q4_K_M.gguf\n" in run_with_mock_hub("org/ready", HF_HUB_OFFLINE="1").stdout
    stdout = run_with_mock_hub("org/ready:q8_0").stdout
    assert (
        "-00001-of-00002.gguf\n" in stdout
        and "general.architecture: llama" in stdout
        and "devices: " in stdout
    )
    assert "choose among" in run_with_mock_hub("org/ready:Q2_K").stderr
    assert "check the name" in run_with_mock_hub("org/absent").stderr


@pytest.mark.slow
def test_model_name_resolves_to_same_file_offline(run_with_mock_hub, tmp_path):
    assert (
        f"{'b' * 40}/m.Q4_0.gguf"
        in run_with_mock_hub("org/ready:m.Q4_0.gguf", revision="old").stdout
    )
    assert f"{'a' * 40}/m.Q4_0.gguf" in run_with_mock_hub("org/ready:Q4_0").stdout
    assert (
        "b" * 40 in run_with_mock_hub("org/ready:Q4_0", revision="old", HF_HUB_OFFLINE="1").stdout
    )
    assert (
        "not been downloaded with m.Q4_K_M"
        in run_with_mock_hub("org/ready", HF_HUB_OFFLINE="1").stderr
    )
    # Simulate a download by another program or version, which fills only the hub cache.
    shutil.rmtree(tmp_path / "constrain_cache")
    assert "m.Q4_0.gguf\n" in run_with_mock_hub("org/ready:Q4_0", HF_HUB_OFFLINE="1").stdout


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the timeout limit is epoll's")
def test_oversized_hub_timeout_is_reported_in_one_line(run_with_mock_hub):
    (message,) = run_with_mock_hub("org/ready", HF_HUB_ETAG_TIMEOUT=str(10**9)).stderr.splitlines()
    assert "set HF_HUB_ETAG_TIMEOUT" in message


SIDECAR_NAMES = ["mmproj-Q8_0", "mtp-m-Q8_0", "m-mtp-Q8_0", "dflash-Q8_0", "eagle3-Q8_0", "imatrix"]


@pytest.mark.parametrize(
    ("models", "suffix", "expected_index"),
    [
        (["a-long-model-name-Q8_0"], ":Q8_0", 0),
        (["m-MTP-BF16"], "", 0),
        (["m-Q4_K_M-imatrix"], "", 0),
        (["m-Q4_K_M", "m-UD-Q4_K_XL"], ":UD-Q4_K_XL", 1),
        (["m-BF16", "my-F16"], ":f16", 1),
        (["m-Q4_K_M", "odd"], ":odd.gguf", 1),
    ],
)
def test_model_file_ignores_sidecar_files(tmp_path, models, suffix, expected_index):
    for name in [*models, *SIDECAR_NAMES, "dspark-m-Q8_0"]:
        (tmp_path / f"{name}.gguf").write_bytes(b"GGUF")
    assert Path(constrain.model_file(f"{tmp_path}{suffix}")).stem == models[expected_index]
    assert Path(constrain.model_file(tmp_path, filename="imatrix.gguf")).stem == "imatrix"


def test_invalid_lora_path_raises(tiny_file, tmp_path):
    with pytest.raises(constrain.InvalidOption, match="does not exist"):
        constrain.load(tiny_file, lora_path=str(tmp_path / "absent.gguf"))
    with pytest.raises(constrain.InvalidOption, match="not a GGUF LoRA"):
        constrain.load(tiny_file, lora_path=tiny_file)
    llama = llama_cpp.Llama(tiny_file, lora_path=str(tmp_path / "absent.gguf"), verbose=False)
    with pytest.raises(constrain.UnsupportedModel, match="could not load its LoRA"):
        constrain.generate(llama, None, "a")


def test_extract_command_writes_output_with_transformers_backend(
    tiny_model_directory, tmp_path, cache
):
    (tmp_path / "in.txt").write_text("yes")
    arguments = ["extract", str(tmp_path / "in.txt"), "--schema", '{"type": "boolean"}', "-q"]
    arguments += [
        "--model",
        str(tiny_model_directory),
        "--load",
        "backend=transformers",
        "--doubt-below",
        "0",
    ]
    assert cli.main([*arguments, "-o", str(tmp_path / "out.jsonl")]) == 0
    assert '"status": "ok"' in (tmp_path / "out.jsonl").read_text() and not cache.exists()


def test_load_forwards_valid_options_and_rejects_invalid_options(tiny_file):
    llama = constrain.load(tiny_file, n_ctx=512, n_batch=64, n_threads=1, rope_freq_base=5e4)
    assert (llama.n_ctx(), llama.n_batch, llama.context_params.rope_freq_base) == (512, 64, 5e4)
    with pytest.raises(constrain.InvalidOption, match="did you mean 'n_gpu_layers'"):
        constrain.load(tiny_file, gpu_layers=3)
    with pytest.raises(constrain.InvalidOption, match="n_ctx must be"):
        constrain.load(tiny_file, n_ctx="big")


@pytest.mark.parametrize(("trained_length", "expected"), [(1024, 1024), (8192, 4096)])
def test_default_context_size_does_not_exceed_trained_length(
    trained_length, expected, tmp_path, cache, capfd
):
    model_directory = tiny_models.save_sentencepiece_llama(
        tmp_path / "m", max_position_embeddings=trained_length
    )
    gguf_path = constrain.model_file(model_directory)
    capfd.readouterr()
    assert constrain.model_metadata(gguf_path)["llama.context_length"] == str(trained_length)
    assert constrain.load(gguf_path).n_ctx() == expected
    assert not capfd.readouterr().err
    assert constrain.load(gguf_path, n_ctx=5120).n_ctx() == 5120


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"<html>", "not a GGUF"), (b"GGUF\3\0", "failed to read"), (None, "not a file")],
)
def test_load_reports_invalid_gguf_file(tmp_path, content, message):
    if content:
        (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(constrain.UnsupportedModel, match=message):
        constrain.load(tmp_path / "m.gguf")


@pytest.mark.skipif(llama_cpp.llama_supports_gpu_offload(), reason="this build can offload")
def test_gpu_layers_on_cpu_build_emit_warning(tiny_file):
    with pytest.warns(RuntimeWarning, match="GGML_CUDA"):
        constrain.load(tiny_file, n_ctx=256, n_gpu_layers=-1)


def test_load_options_match_llama_parameters():
    parameters = inspect.signature(llama_cpp.Llama.__init__).parameters.values()
    llama_parameter_names = {
        parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY
    }
    assert set(constrain.LoadOptions.__annotations__) == llama_parameter_names | {
        "revision",
        "filename",
        "mmproj",
    }


@pytest.fixture
def safetensors_repository(tiny_model_directory, cache, monkeypatch):
    """The mutable `model_info` response for one safetensors repository."""
    files = [
        types.SimpleNamespace(rfilename=path.name, blob_id=path.name)
        for path in tiny_model_directory.iterdir()
    ]
    info = types.SimpleNamespace(sha="a" * 40, siblings=files)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name, **__: tiny_model_directory / name
    )
    return info


def test_conversion_is_repeated_only_if_weights_change(safetensors_repository):
    first_path = constrain.model_file("org/tiny")
    safetensors_repository.sha = "b" * 40
    safetensors_repository.siblings.append(
        types.SimpleNamespace(rfilename="README.md", blob_id="r")
    )
    assert constrain.model_file("org/tiny") == first_path
    for file in safetensors_repository.siblings:
        file.blob_id += "new" * file.rfilename.endswith(".safetensors")
    assert constrain.model_file("org/tiny") != first_path


def test_legacy_conversion_named_by_commit_is_reused(safetensors_repository, cache, tiny_file):
    """Versions 0.1.0 and 0.2.0 named a converted file after the repository's commit."""
    digest = hashlib.sha256(safetensors_repository.sha.encode()).hexdigest()[:12]
    (cache / "v1").mkdir(parents=True)
    legacy_path = shutil.copy(tiny_file, cache / "v1" / f"org--tiny-{digest}-Q8_0.gguf")
    assert constrain.model_file("org/tiny") == str(legacy_path)
    safetensors_repository.sha = "b" * 40
    assert os.path.samefile(constrain.model_file("org/tiny"), legacy_path)


def test_cached_private_model_loads_without_token(safetensors_repository, monkeypatch):
    def raise_not_found(*_, **__):
        response = httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1/"))
        raise huggingface_hub.errors.RepositoryNotFoundError("401", response=response)

    first_path = constrain.model_file("org/tiny")
    monkeypatch.setattr(huggingface_hub, "model_info", raise_not_found)
    assert constrain.model_file("org/tiny") == first_path


def test_model_file_searches_quantization_subdirectories(tiny_file, tmp_path):
    for quantization in ("Q8_0", "Q4_0"):
        (tmp_path / quantization).mkdir()
        shutil.copy(tiny_file, tmp_path / quantization / "m.gguf")
    assert constrain.model_file(f"{tmp_path}:Q4_0") == str(tmp_path / "Q4_0" / "m.gguf")


def test_load_error_includes_llama_cpp_message(tiny_file, tmp_path):
    corrupted_content = Path(tiny_file).read_bytes().replace(b"llama", b"guama")
    (tmp_path / "m.gguf").write_bytes(corrupted_content)
    with pytest.raises(constrain.UnsupportedModel, match="unknown model architecture: 'guama'"):
        constrain.load(tmp_path / "m.gguf")


def test_prefill_batch_size_equals_n_batch(tiny_file, monkeypatch):
    llm = constrain.load(tiny_file, n_ctx=2048, n_batch=1024, n_threads=1)
    batch_sizes = []
    decode = llama_cpp.llama_decode

    def record_batch_size(context, batch):
        batch_sizes.append(batch.n_tokens)
        return decode(context, batch)

    monkeypatch.setattr(llama_cpp, "llama_decode", record_batch_size)
    constrain.generate(llm, None, "x" * 1500, max_tokens=1)
    assert max(batch_sizes) == 1024
