"""A model with the architecture of Llama 3.2 1B, trained from scratch on synthetic records."""

import itertools
import json
import random
import string
import time

import tokenizers
import torch
import transformers

EOS_TOKEN = "<|end|>"
HEAD_SIZE = 64
TRAINING_BATCH_SIZE = 16
WARM_UP_STEPS = 20
NAMES = ["red lion", "old mill", "blue door", "the anchor", "fox and hound", "little oak"]
VALUES_BY_FIELD = {
    "name": NAMES,
    "kind": ["coffee shop", "pub", "restaurant", None],
    "price": ["cheap", "moderate", "high", None],
    "children": [True, False, None],
    "rating": [1, 2, 3, 4, 5],
    "near": ["the station", "the river", "the market", "town hall"],
}
PROPERTIES = {name: {"enum": values} for name, values in VALUES_BY_FIELD.items()} | {
    "name": {"type": "string", "maxLength": 24},
    "rating": {"type": "integer", "minimum": 1, "maximum": 5},
    "near": {"type": "string", "maxLength": 24},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": list(PROPERTIES),
    "additionalProperties": False,
}
INSTRUCTION = "read the note about a place to eat and write down what it says as one record\n" * 3


def create_example(rng):
    """Return a random synthetic prompt and its JSON answer."""
    record = {name: rng.choice(values) for name, values in VALUES_BY_FIELD.items()}
    facts = [f"{name} is {value}".lower() for name, value in record.items() if value is not None]
    rng.shuffle(facts)
    return f"{INSTRUCTION}the {' and the '.join(facts)}\n", json.dumps(record)


def create_tokenizer(size):
    """Return a byte-level BPE tokenizer with `size` tokens.

    At the default size, every sequence of up to three letters is a token, with or without a leading
    space, and so are some sequences of four.
    """
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    pieces = sorted(byte_level.alphabet())
    merges = [('"', ":"), ('"', ","), ("Ġ", '"'), ("{", '"'), ('"', "}")]
    stems = ["Ġ", *string.ascii_lowercase]
    while len(merges) < size:
        new_merges = list(itertools.product(stems, string.ascii_lowercase))
        merges += new_merges
        stems = ["".join(pair) for pair in new_merges]
    merges = merges[: size - len(pieces) - 1]
    pieces += map("".join, merges)
    token_ids = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(token_ids, merges))
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS_TOKEN)


def create_model(tokenizer, layer_count, hidden_size):
    eos_token_id = tokenizer.eos_token_id
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=hidden_size,
        intermediate_size=4 * hidden_size,
        num_hidden_layers=layer_count,
        num_attention_heads=hidden_size // HEAD_SIZE,
        num_key_value_heads=max(hidden_size // HEAD_SIZE // 4, 1),
        max_position_embeddings=4096,
        tie_word_embeddings=True,
        bos_token_id=eos_token_id,
        eos_token_id=eos_token_id,
        pad_token_id=eos_token_id,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def compute_loss(model, tokenizer, examples):
    """Return the cross-entropy loss of `model` on the answer tokens of `examples`."""
    prompts = tokenizer([prompt for prompt, _ in examples]).input_ids
    answers = tokenizer([answer + EOS_TOKEN for _, answer in examples]).input_ids
    max_length = max(map(len, prompts)) + max(map(len, answers))
    tokens = torch.full((len(examples), max_length), tokenizer.eos_token_id)
    is_answer = torch.zeros_like(tokens, dtype=torch.bool)
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        end = len(prompt) + len(answer)
        tokens[row, :end] = torch.tensor(prompt + answer)
        is_answer[row, len(prompt) : end] = True
    tokens = tokens.to(model.device)
    target_mask = is_answer[:, 1:].to(model.device)
    hidden_states = model.model(tokens[:, :-1]).last_hidden_state
    logits = model.lm_head(hidden_states[target_mask]).float()
    return torch.nn.functional.cross_entropy(logits, tokens[:, 1:][target_mask])


def train_model(model, tokenizer, seconds):
    """Train `model` for `seconds`, with a linear warm-up and decay of the learning rate."""
    has_gpu = torch.cuda.is_available()
    model.to("cuda" if has_gpu else "cpu")
    peak_learning_rate = 0.5 / model.config.hidden_size
    optimizer = torch.optim.AdamW(model.parameters())
    rng = random.Random(1)
    start_time = time.perf_counter()
    for step in itertools.count(1):
        remaining_fraction = 1 - (time.perf_counter() - start_time) / seconds
        optimizer.param_groups[0]["lr"] = peak_learning_rate * min(
            step / WARM_UP_STEPS, max(remaining_fraction, 0)
        )
        with torch.autocast("cuda", torch.bfloat16, enabled=has_gpu):
            loss = compute_loss(
                model, tokenizer, [create_example(rng) for _ in range(TRAINING_BATCH_SIZE)]
            )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        if remaining_fraction <= 0:
            print(f"trained for {step} steps, final loss {loss.item():.3f}", flush=True)
            return


def save_trained_model(output_directory, layer_count, hidden_size, vocabulary_size, seconds):
    tokenizer = create_tokenizer(vocabulary_size)
    model = create_model(tokenizer, layer_count, hidden_size)
    train_model(model, tokenizer, seconds)
    tokenizer.save_pretrained(output_directory)
    model.to("cpu", torch.bfloat16).save_pretrained(output_directory)
