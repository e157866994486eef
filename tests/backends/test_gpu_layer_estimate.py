"""The default `n_gpu_layers`, with simulated GPUs."""

import logging
import re

import gguf
import llama_cpp
import pytest

import constrain
from constrain.backends.llama_cpp import devices
from constrain.backends.llama_cpp.hyperparameters import read_hyperparameters
from constrain.backends.llama_cpp.layer_memory import estimate_layer_bytes

MEBIBYTE = 1 << 20
RESERVED_MEBIBYTES = 1024
# With n_ctx=4096, the two contexts have 10,496 cells, so each layer needs 41 MiB.
BASE_FIELDS = {"block_count": 4, "attention.head_count": 8, "attention.key_length": 128}
ALTERNATING_WINDOW_FIELDS = {
    "attention.sliding_window": 64,
    "attention.sliding_window_pattern": [True, False] * 2,
}


def create_gpu(usable_mebibytes, name="GPU0", **fields):
    free_byte_count = (RESERVED_MEBIBYTES + usable_mebibytes) * MEBIBYTE
    return devices.Device(name, "", True, free_byte_count, **fields)


@pytest.fixture
def count_gpu_layers(tmp_path, monkeypatch, caplog):
    """A function that loads a GGUF file without tensors, and returns the logged layer count."""

    def load_metadata(gpus, fields, architecture="llama", **options):
        path = tmp_path / "metadata_only.gguf"
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_tokenizer_model("none")
        for name, value in (BASE_FIELDS | fields).items():
            add_field = writer.add_array if isinstance(value, list) else writer.add_uint32
            add_field(f"{architecture}.{name}", value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        monkeypatch.setattr(devices, "list_devices", lambda: gpus)
        monkeypatch.setattr(llama_cpp, "llama_supports_gpu_offload", lambda: True)
        caplog.clear()
        with caplog.at_level(logging.INFO, "constrain"), pytest.raises(constrain.UnsupportedModel):
            constrain.load(path, n_ctx=4096, **options)
        match = re.search(r"(\d+) of \d+ layers", caplog.text)
        return match and int(match[1])

    return load_metadata


@pytest.mark.parametrize(
    ("fields", "options", "required_mebibytes"),
    [
        ({}, {}, 164),
        ({"attention.head_count_kv": [8, 2, 0, 2]}, {}, 61),
        ({"attention.head_count": [8, 8, 4, 4]}, {}, 123),
        ({"attention.value_length": 64}, {}, 123),
        ({"attention.key_length_mla": 64}, {}, 82),
        ({"attention.shared_kv_layers": 3}, {}, 41),
        ({"full_attention_interval": 4}, {}, 41),
        ({"full_attention_interval": 4, "ssm.inner_size": 2048, "ssm.state_size": 128}, {}, 98),
        (ALTERNATING_WINDOW_FIELDS, {}, 164),
        (ALTERNATING_WINDOW_FIELDS | {"attention.key_length_swa": 64}, {}, 123),
        (ALTERNATING_WINDOW_FIELDS, {"swa_full": False}, 102),
        ({"attention.sliding_window": 64}, {"swa_full": False, "architecture": "gpt-oss"}, 102),
        ({}, {"type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_F32}, 207),
        ({}, {"kv_overrides": {"llama.attention.head_count_kv": 4}}, 82),
    ],
)
def test_all_layers_are_offloaded_only_if_their_caches_fit(
    count_gpu_layers, fields, options, required_mebibytes
):
    assert count_gpu_layers([create_gpu(required_mebibytes + 1)], fields, **options) == 5
    assert count_gpu_layers([create_gpu(required_mebibytes - 1)], fields, **options) < 5


def test_last_layers_are_offloaded_first(count_gpu_layers):
    assert count_gpu_layers([create_gpu(20)], {"attention.head_count_kv": [8, 1, 1, 1]}) == 4
    assert count_gpu_layers([create_gpu(20)], {"attention.head_count_kv": [1, 1, 1, 8]}) == 1


def test_cache_on_cpu_needs_no_gpu_memory(count_gpu_layers):
    assert count_gpu_layers([create_gpu(1)], {}, offload_kqv=False) == 5


def test_main_gpu_skips_integrated_gpus_if_there_is_discrete_gpu(count_gpu_layers):
    gpus = [create_gpu(999, "iGPU", is_integrated=True), create_gpu(50), create_gpu(100, "GPU1")]
    options = {"split_mode": llama_cpp.LLAMA_SPLIT_MODE_NONE}
    layer_counts = [count_gpu_layers(gpus, {}, main_gpu=index, **options) for index in (0, 1, -1)]
    assert layer_counts == [2, 3, None]
    assert count_gpu_layers(gpus[:1], {}, **options) == 5
    with pytest.raises(constrain.InvalidOption, match=r"main_gpu=2 .* 1 \(GPU1\)"):
        count_gpu_layers(gpus, {}, main_gpu=2, **options)


def test_tensor_split_is_limited_by_first_full_gpu(count_gpu_layers):
    gpus = [create_gpu(50), create_gpu(150)]
    splits = (None, [1, 1], [1, 0])
    assert [count_gpu_layers(gpus, {}, tensor_split=split) for split in splits] == [5, 3, 2]


def test_gpu_that_two_backends_expose_is_listed_once():
    gpus = [
        create_gpu(1, "CUDA0", backend_name="CUDA", bus_id=b"01"),
        create_gpu(1, "Vulkan0", backend_name="Vulkan", is_integrated=True),
        create_gpu(1, "Vulkan1", backend_name="Vulkan", bus_id=b"01"),
        create_gpu(1, "Vulkan2", backend_name="Vulkan"),
        create_gpu(1, "SYCL0", backend_name="SYCL", is_integrated=True),
    ]
    names = [gpu.name for gpu in devices.remove_duplicate_gpus(gpus)]
    assert names == ["CUDA0", "Vulkan0", "Vulkan2"]


@pytest.mark.usefixtures("ignore_early_close")
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("gemma", {}), ("gemma", {"swa_full": False}), ("mamba", {})],
)
def test_estimate_matches_caches_that_llama_cpp_allocates(
    tiny_file, tmp_path, capfd, family, options
):
    from support import tiny_models

    path = tiny_file
    if family == "gemma":
        path = tiny_models.save_gemma(tiny_file, tmp_path / "gemma.gguf", window_size=16)
    elif family == "mamba":
        path = tiny_models.save_mamba(tiny_file, tmp_path / "mamba.gguf")
    options = {"n_ctx": 2048, **options}
    llm = constrain.load(path, verbose=True, **options)
    digit = constrain.regex("[0-9]")
    list(constrain.generate_many(llm, digit, ["a"] * 16, on_spoiled="keep", answer_first=False))
    buffer_sizes = re.findall(r"(?:KV|RS) buffer size = +([\d.]+) MiB", capfd.readouterr().err)
    architecture = llm.metadata["general.architecture"]
    layer_bytes = estimate_layer_bytes(
        architecture, read_hyperparameters(path, architecture), 0, options
    )
    allocated_mebibytes = sum(map(float, buffer_sizes))
    # The log rounds each size to 0.01 MiB.
    assert sum(layer_bytes) / MEBIBYTE == pytest.approx(allocated_mebibytes, rel=0.1, abs=0.01)
