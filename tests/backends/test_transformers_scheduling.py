"""Tests that `generate` on the scheduler skips forced tokens and matches the native loop."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import constrain
from constrain.backends.transformers import device_logits
from support.scripted_model import LENIENT_OPTIONS, NO_ANSWER_RESOLUTION

WORD_CONSTRAINT = constrain.regex("[a-z]{3}-A-LONG-FIXED-PART-[a-z]{2,6}")
PROMPTS = ["yes", "a longer one", "1234567"]
SHARED_PREFIX = "A beginning that is long enough to be worth keeping from call to call. "

pytestmark = pytest.mark.slow


class InstrumentedModel:
    """A model and its tokenizer, with a record of the token count of each forward pass."""

    def __init__(self, directory):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory, pad_token="<unk>")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(directory)
        self.forward_pass_sizes = []
        self.model.get_input_embeddings().register_forward_hook(
            lambda module, inputs, output: self.forward_pass_sizes.append(inputs[0].numel())
        )

    def generate_in_activation(self, prompts, constraint=WORD_CONSTRAINT, **options):
        self.forward_pass_sizes.clear()
        inputs = self.tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
        options = {"max_new_tokens": 40, "pad_token_id": 0} | options
        context_manager = constrain.activate(
            self.model, constraint, tokenizer=self.tokenizer, **LENIENT_OPTIONS
        )
        with context_manager as activation:
            output = self.model.generate(**inputs, **options)
        return output.tolist(), [
            (result.text, result.finish_reason, result.closed) for result in activation.results
        ]

    def generate_in_native_loop(self, prompts, constraint=WORD_CONSTRAINT, **options):
        return self.generate_in_activation(
            prompts, constraint, logits_processor=[lambda _, logits: logits], **options
        )

    def run_generate(self, prompt, **options):
        self.forward_pass_sizes.clear()
        return constrain.generate(
            self.model, WORD_CONSTRAINT, prompt, tokenizer=self.tokenizer, **options
        )


@pytest.fixture
def tiny_model(tiny_model_directory):
    return InstrumentedModel(tiny_model_directory)


def create_length_criteria(max_length):
    return [
        lambda input_ids, logits: torch.full((len(input_ids),), input_ids.shape[1] >= max_length)
    ]


@pytest.mark.usefixtures("ignore_early_close")
@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 25},
        {"repetition_penalty": 1.5},
        {"do_sample": True, "top_k": 1, "temperature": 0.5, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 0, "top_p": 1e-6},
    ],
)
def test_scheduler_matches_native_loop_with_fewer_forward_passes(tiny_model, prompts, options):
    expected = tiny_model.generate_in_native_loop(prompts, **options)
    native_pass_count = len(tiny_model.forward_pass_sizes)
    assert tiny_model.generate_in_activation(prompts, **options) == expected
    assert len(tiny_model.forward_pass_sizes) < native_pass_count * 0.6


def test_stopping_criteria_match_native_loop(tiny_model):
    optional_suffix_constraint = constrain.regex("[a-z]{3}(-FIXED)?")
    for constraint, max_length in [
        (constrain.regex("[A-Z]{3,30}"), 6),
        (optional_suffix_constraint, 99),
    ]:
        options = {"stopping_criteria": create_length_criteria(max_length)}
        expected = tiny_model.generate_in_native_loop(["yes"], constraint, **options)
        assert tiny_model.generate_in_activation(["yes"], constraint, **options) == expected
    with pytest.raises(constrain.GenerationFailed, match="stopping criterion"):
        tiny_model.generate_in_activation(["yes"], stopping_criteria=create_length_criteria(10))


def test_streamer_receives_every_token(tiny_model):
    streamer = transformers.TextIteratorStreamer(
        tiny_model.tokenizer, skip_prompt=True, skip_special_tokens=True
    )
    _, [(text, _, _)] = tiny_model.generate_in_activation(["yes"], streamer=streamer)
    assert "".join(streamer).strip() == text


def test_set_seed_makes_sampling_reproducible(tiny_model):
    def sample_outputs(seed):
        transformers.set_seed(seed)
        return tiny_model.generate_in_activation(["yes"], do_sample=True, num_return_sequences=3)[1]

    assert sample_outputs(1) == sample_outputs(1) != sample_outputs(2)
    assert len(set(sample_outputs(1))) == 3


def test_concurrent_generate_calls_share_forward_passes(tiny_model):
    long_constraint = constrain.regex("[A-Z]{200}")
    inputs = [tiny_model.tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    barrier = threading.Barrier(len(PROMPTS))

    def generate_after_barrier(model_inputs):
        barrier.wait()
        return tiny_model.model.generate(**model_inputs, max_new_tokens=210).tolist()

    expected = [
        tiny_model.generate_in_activation([prompt], long_constraint, max_new_tokens=210)[0]
        for prompt in PROMPTS
    ]
    tiny_model.forward_pass_sizes.clear()
    with (
        constrain.activate(tiny_model.model, long_constraint, tokenizer=tiny_model.tokenizer),
        ThreadPoolExecutor(len(PROMPTS)) as pool,
    ):
        futures = [
            pool.submit(contextvars.copy_context().run, generate_after_barrier, model_inputs)
            for model_inputs in inputs
        ]
        assert [future.result() for future in futures] == expected
    assert len(tiny_model.forward_pass_sizes) < 500


def update_weights(model):
    with torch.no_grad():
        model.get_input_embeddings().weight[100:].mul_(-1)


def merge_adapter(model):
    model.model.layers[0].mlp.up_proj.weight.data *= -1


def add_forward_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -output)


@pytest.mark.parametrize("modify_model", [update_weights, merge_adapter, add_forward_hook])
def test_prefix_cache_is_reused_until_model_changes(
    tiny_model, tiny_model_directory, modify_model, disable_drafting
):
    disable_drafting(tiny_model.model)
    tiny_model.run_generate(SHARED_PREFIX + "one")
    tiny_model.run_generate(SHARED_PREFIX + "two")
    assert sum(tiny_model.forward_pass_sizes) < len(SHARED_PREFIX)

    fresh_model = InstrumentedModel(tiny_model_directory)
    disable_drafting(fresh_model.model)
    for instance in (tiny_model, fresh_model):
        modify_model(instance.model)
    actual, expected = (
        instance.run_generate(SHARED_PREFIX, temperature=0, logprobs=0)
        for instance in (tiny_model, fresh_model)
    )
    assert actual.text == expected.text
    expected_logprobs = [token.logprob for token in expected.tokens]
    assert [token.logprob for token in actual.tokens] == pytest.approx(expected_logprobs, abs=1e-4)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"top_k": 5}, {"top_k": 900}, {"top_k": 0}]
)
def test_device_masking_matches_baseline_decoding(tiny_model, monkeypatch, options):
    options = {
        "tokenizer": tiny_model.tokenizer,
        "seed": 1,
        "on_spoiled": "keep",
        **NO_ANSWER_RESOLUTION,
        **options,
    }
    prompts = [f"{prompt}\n" for prompt in PROMPTS]
    expected = [
        constrain.generate(
            tiny_model.model, WORD_CONSTRAINT, prompt, jump_forward=False, logprobs=0, **options
        ).text
        for prompt in prompts
    ]
    # Run the GPU code path on CPU tensors.
    monkeypatch.setattr(device_logits, "is_on_cpu", lambda logits: False)
    assert [
        result.text
        for result in constrain.generate_many(tiny_model.model, WORD_CONSTRAINT, prompts, **options)
    ] == expected
