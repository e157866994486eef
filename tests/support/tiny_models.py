"""Models with random weights, small enough to build in a test."""

import gguf
import numpy as np
import tokenizers
import torch
import transformers

import constrain


def save_sentencepiece_llama(output_directory, model_type="llama", **config):
    """Save a transformers model with a Llama 2 style tokenizer: Metaspace and byte fallback."""
    merges = [("▁", "y"), ("e", "s"), ("▁y", "es"), ("n", "o"), ("▁", "no"), ("▁", "a")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *map(chr, range(33, 127)), *map("".join, merges)]
    model = tokenizers.models.BPE(
        dict(zip(pieces, range(999), strict=False)), merges, byte_fallback=True
    )
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
        "{{ raise_exception('no system role') }}{% endif %}{{ m.content }}\n{% endfor %}"
    )
    tokenizer.save_pretrained(output_directory)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = {"initializer_range": 0.15, **sizes, **heads, **config}
    config = {"bos_token_id": 1, "eos_token_id": 2, **config}
    model_config = transformers.AutoConfig.for_model(model_type, vocab_size=len(pieces), **config)
    transformers.AutoModelForCausalLM.from_config(model_config).save_pretrained(output_directory)
    return output_directory


def _write_and_close(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _copy_fields(reader, writer, prefixes):
    for name, field in reader.fields.items():
        if name.startswith(prefixes):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])


def save_split_gguf(source_path, target_path):
    reader, writer = (
        gguf.GGUFReader(source_path),
        gguf.GGUFWriter(target_path, "llama", split_max_tensors=12),
    )
    _copy_fields(reader, writer, ("llama.", "tokenizer."))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    _write_and_close(writer)


def save_lora(path, seed):
    rng, writer = np.random.default_rng(seed), gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for name, shape in (("a", (4, 64)), ("b", (64, 4))):
        writer.add_tensor(
            f"blk.0.ffn_up.weight.lora_{name}", rng.standard_normal(shape, np.float32)
        )
    _write_and_close(writer)
    return path


def _save_gguf(tokenizer_source, path, architecture, fields, blocks, global_shapes):
    """Save a GGUF model with random weights and the tokenizer of the file `tokenizer_source`.

    `blocks` has the tensor shapes of each layer, and `global_shapes` those of the other tensors.
    """
    reader, writer = gguf.GGUFReader(tokenizer_source), gguf.GGUFWriter(path, architecture)
    _copy_fields(reader, writer, ("tokenizer.",))
    fields = {"context_length": 2048, "embedding_length": 32, "block_count": len(blocks), **fields}
    for name, value in fields.items():
        add_field = writer.add_array if isinstance(value, list) else writer.add_uint32
        add_field(f"{architecture}.{name}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    vocabulary_size = len(reader.fields["tokenizer.ggml.tokens"].data)
    shapes = {
        "token_embd.weight": (vocabulary_size, 32),
        "output.weight": (vocabulary_size, 32),
        **global_shapes,
    }
    for index, block in enumerate(blocks):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in block.items()}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        data = rng.standard_normal(shape, np.float32) / 4
        if name.endswith("ssm_a"):
            data = -abs(data) / 5
        elif len(shape) == 1:
            data += 1
        writer.add_tensor(name, data)
    _write_and_close(writer)
    return path


def _create_weight_shapes(shape, *names):
    return {f"{name}.weight": shape for name in names}


_OUTPUT_NORM = _create_weight_shapes((32,), "output_norm")
_NORMS = _create_weight_shapes((32,), "attn_norm", "ffn_norm")
_FEED_FORWARD = _create_weight_shapes((32, 32), "ffn_gate", "ffn_up", "ffn_down")
_ATTENTION = _create_weight_shapes((32, 32), "attn_q", "attn_k", "attn_v", "attn_output")
_HEAD_NORMS = _create_weight_shapes((32,), "attn_q_norm", "attn_k_norm")
_SINGLE_HEAD_FIELDS = {"attention.head_count": 1, "feed_forward_length": 32}


def save_mamba(tokenizer_source, path):
    """Save a recurrent model, whose cache cannot be rolled back to a previous token."""
    fields = {"feed_forward_length": 0, "attention.head_count": 0, "ssm.conv_kernel": 4}
    fields |= {"ssm.inner_size": 64, "ssm.state_size": 16, "ssm.time_step_rank": 8}
    block = {"attn_norm.weight": (32,), "ssm_in.weight": (128, 32), "ssm_out.weight": (32, 64)}
    block |= {"ssm_conv1d.weight": (64, 4), "ssm_conv1d.bias": (64,), "ssm_x.weight": (40, 64)}
    block |= {"ssm_dt.weight": (64, 8), "ssm_dt.bias": (64,), "ssm_a": (64, 16), "ssm_d": (64,)}
    return _save_gguf(tokenizer_source, path, "mamba", fields, [block], _OUTPUT_NORM)


def save_gemma(tokenizer_source, path, window_size):
    """Save a Gemma 3 model with sliding-window attention, or full attention for `window_size=0`."""
    block = _NORMS | _FEED_FORWARD | _ATTENTION | _HEAD_NORMS
    block |= _create_weight_shapes((32,), "post_attention_norm", "post_ffw_norm")
    fields = _SINGLE_HEAD_FIELDS | {"attention.sliding_window": window_size}
    return _save_gguf(tokenizer_source, path, "gemma3", fields, [block] * 2, _OUTPUT_NORM)


def save_lfm(tokenizer_source, path, window_size=0):
    """Save a hybrid LFM2 model with one recurrent layer and one attention layer."""
    convolution = {"shortconv.conv.weight": (32, 3), "shortconv.in_proj.weight": (96, 32)}
    convolution |= _create_weight_shapes((32, 32), "shortconv.out_proj")
    blocks = [
        _NORMS | _FEED_FORWARD | mixer_shapes
        for mixer_shapes in (convolution, _ATTENTION | _HEAD_NORMS)
    ]
    fields = _SINGLE_HEAD_FIELDS | {"attention.head_count_kv": [0, 1], "shortconv.l_cache": 3}
    fields["attention.sliding_window"] = window_size
    global_shapes = _create_weight_shapes((32,), "token_embd_norm")
    return _save_gguf(tokenizer_source, path, "lfm2", fields, blocks, global_shapes)


def save_phi(tokenizer_source, path, original_context_length):
    """Save a Phi-3 model whose LongRoPE frequencies change above `original_context_length`."""
    factors = _create_weight_shapes((16,), "rope_factors_long", "rope_factors_short")
    fields = _SINGLE_HEAD_FIELDS | {"rope.scaling.original_context_length": original_context_length}
    fields["rope.dimension_count"] = 32
    block = _NORMS | _create_weight_shapes((32, 32), "attn_output", "ffn_down")
    blocks = [block | {"attn_qkv.weight": (96, 32), "ffn_up.weight": (64, 32)}] * 2
    return _save_gguf(tokenizer_source, path, "phi3", fields, blocks, _OUTPUT_NORM | factors)


def save_projector(path):
    """Save an mmproj file for this module's GGUF models, which yields 16 embeddings per image."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", "gemma3")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    sizes = {"embedding_length": 16, "feed_forward_length": 48, "block_count": 1}
    sizes |= {"projection_dim": 32, "attention.head_count": 1}
    sizes |= {"image_size": 32, "patch_size": 4, "projector.scale_factor": 2}
    for name, size in sizes.items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)

    block = _create_weight_shapes((16, 16), "attn_q", "attn_k", "attn_v", "attn_out")
    block |= _create_weight_shapes((16,), "ln1", "ln2")
    block |= _create_weight_shapes((48, 16), "ffn_up") | _create_weight_shapes((16, 48), "ffn_down")
    shapes = {f"v.blk.0.{name}": shape for name, shape in block.items()}
    shapes |= _create_weight_shapes((16, 3, 4, 4), "v.patch_embd") | _create_weight_shapes(
        (64, 16), "v.position_embd"
    )
    shapes |= _create_weight_shapes((16, 32), "mm.input_projection") | _create_weight_shapes(
        (16,), "mm.soft_emb_norm"
    )
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, rng.standard_normal(shape, np.float32))
    _write_and_close(writer)
    return str(path)


def load_and_complete(model_path):
    """Load a model and generate a completion, in a subprocess that cannot import test modules."""
    return constrain.load(model_path, n_ctx=256, n_threads=1)("a", max_tokens=6)
