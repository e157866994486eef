"""Tests of the transformers backend, with a real model."""

import json
import re

import pytest
import torch
import transformers

import constrain

CODE_CONSTRAINT = constrain.regex("[A-Z]{2}-[0-9]{2}")
NO_DISTORTION_CHECK = {"on_spoiled": "keep"}
"""No prompt contains a code, so the model invents one and the mask truncates it."""
FLAG_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@pytest.fixture
def text_generator(pipeline):
    def generate_texts(prompts="Code:", **options):
        inputs = pipeline.tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
        output = pipeline.model.generate(**inputs, **{"max_new_tokens": 12, **options})
        return pipeline.tokenizer.batch_decode(
            output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
        )

    return generate_texts


DECODING_MODES = [
    ({}, 1),
    ({"do_sample": True, "num_return_sequences": 3}, 3),
    ({"prompts": ["Code:", "A much longer prompt, and then a code:"]}, 2),
    ({"num_beams": 3, "num_return_sequences": 2}, 2),
    ({"num_beams": 2, "do_sample": True}, 1),
    ({"prompts": "AB-12 AB-12 AB-12 ", "prompt_lookup_num_tokens": 3}, 1),
]


@pytest.mark.parametrize(
    ("options", "output_count"), [*DECODING_MODES, ({"min_new_tokens": 10}, 1)]
)
def test_all_decoding_modes_are_constrained(pipeline, text_generator, options, output_count):
    original_attributes = set(vars(pipeline.model))
    with constrain.activate(
        pipeline.model, CODE_CONSTRAINT, tokenizer=pipeline.tokenizer, **NO_DISTORTION_CHECK
    ) as activation:
        texts = text_generator(**options)
    assert [result.text for result in activation.results] == list(map(CODE_CONSTRAINT.parse, texts))
    assert len(texts) == output_count and set(vars(pipeline.model)) == original_attributes


@pytest.mark.parametrize("hook_name", ["logits_processor", "prefix_allowed_tokens_fn"])
def test_standalone_hook_is_reusable_across_decoding_modes(pipeline, text_generator, hook_name):
    hook = getattr(constrain, hook_name)(pipeline.tokenizer, CODE_CONSTRAINT)
    for options, output_count in DECODING_MODES:
        texts = text_generator(
            **options, **{hook_name: [hook] if hook_name == "logits_processor" else hook}
        )
        assert len(list(map(CODE_CONSTRAINT.parse, texts))) == output_count


@pytest.fixture(scope="module")
def assistant_model():
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config).eval()


def test_assistant_model_preserves_output(pipeline, text_generator, assistant_model):
    with constrain.activate(pipeline, CODE_CONSTRAINT, **NO_DISTORTION_CHECK):
        assert text_generator(assistant_model=assistant_model) == text_generator()


def test_pipeline_chat_output_is_constrained(pipeline):
    with constrain.activate(pipeline, FLAG_SCHEMA) as activation:
        response = pipeline([{"role": "user", "content": "All well?"}], max_new_tokens=20)
    assert json.loads(response[0]["generated_text"][-1]["content"]) == activation.results[0].value


def test_mask_preserves_logits_dtype(pipeline):
    logits = torch.zeros(1, 49200, dtype=torch.bfloat16)
    masked_logits = constrain.logits_processor(pipeline.tokenizer, constrain.choice(["A", "B"]))(
        torch.tensor([[1]]), logits
    )
    assert masked_logits.dtype == torch.bfloat16
    assert pipeline.tokenizer.convert_ids_to_tokens(
        masked_logits[0].isfinite().nonzero()[:, 0]
    ) == [
        "A",
        "B",
    ]


def test_activation_applies_sequence_bias(pipeline, text_generator):
    (token,) = pipeline.tokenizer.encode("Q")
    with constrain.activate(pipeline, CODE_CONSTRAINT, **NO_DISTORTION_CHECK):
        assert text_generator(sequence_bias={(token,): 50.0})[0].startswith("QQ-")


def test_generation_and_activation_errors_propagate(pipeline, text_generator):
    with constrain.activate(pipeline, CODE_CONSTRAINT):
        with pytest.raises(constrain.GenerationFailed, match="stop string"):
            text_generator(stop_strings=["-"], tokenizer=pipeline.tokenizer)
        with pytest.raises(constrain.GenerationFailed, match="shortest valid output"):
            text_generator(max_new_tokens=2)
        with pytest.raises(ZeroDivisionError):
            text_generator(logits_processor=[lambda input_ids, logits: 1 / 0])
    with (
        pytest.raises(constrain.UnsupportedModel, match="tokenizer="),
        constrain.activate(pipeline.model, CODE_CONSTRAINT),
    ):
        pass


def test_on_budget_close_completes_output_and_warns(pipeline, text_generator):
    with (
        constrain.activate(
            pipeline, constrain.regex("[a-z ]+!!"), on_budget="close", **NO_DISTORTION_CHECK
        ),
        pytest.warns(constrain.ClosedEarlyWarning),
    ):
        assert text_generator("Once upon a", max_new_tokens=4)[0].endswith("!!")


@pytest.mark.real_model
def test_encoder_decoder_is_constrained_and_untokenizable_schema_raises():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    inputs = tokenizer("Is the sky blue? Answer yes or no.", return_tensors="pt")
    for pattern in ("yes|no", r"[0-9]{2} [a-z]{3}"):
        with constrain.activate(model, constrain.regex(pattern), tokenizer=tokenizer):
            output = model.generate(**inputs, max_new_tokens=12, num_beams=2)
        assert re.fullmatch(pattern, tokenizer.decode(output[0], skip_special_tokens=True))
    with pytest.raises(constrain.ConstrainError, match=r"cannot tokenize the characters '\{' '\}'"):
        constrain.logits_processor(tokenizer, FLAG_SCHEMA)


def test_generation_functions_support_transformers(pipeline, text_generator):
    # No leading space is allowed after a newline, so an activation allows the same tokens.
    prompts = ["Code:\n", "A much longer prompt, and then a code:\n", "Flight\n"]
    with constrain.activate(pipeline, CODE_CONSTRAINT, **NO_DISTORTION_CHECK):
        expected = [text_generator(prompt)[0] for prompt in prompts]
    assert [
        result.text
        for result in constrain.generate_many(
            pipeline, CODE_CONSTRAINT, prompts, temperature=0, **NO_DISTORTION_CHECK
        )
    ] == expected
    chunks = constrain.stream(
        pipeline, CODE_CONSTRAINT, prompts[0], temperature=0, **NO_DISTORTION_CHECK
    )
    assert "".join(chunk.text for chunk in chunks) == expected[0]
    sampled_texts = [
        constrain.generate(
            pipeline, CODE_CONSTRAINT, "Code:", seed=1, repeat_penalty=1.2, **NO_DISTORTION_CHECK
        ).text
        for _ in range(2)
    ]
    assert sampled_texts[0] == sampled_texts[1]
    (record,) = constrain.extract(pipeline, FLAG_SCHEMA, ["All is well."])
    assert record.status == "ok"


def test_classify_matches_llama_cpp(pipeline, llama):
    messages = [{"role": "user", "content": "Repeat this word and nothing else: Paris"}]
    distributions = [
        constrain.classify(model, ["Paris", "Paris."], messages) for model in (pipeline, llama)
    ]
    assert dict(distributions[0]) == pytest.approx(dict(distributions[1]), abs=0.1)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"logits_processor": [lambda _, logits: logits]}]
)
def test_spoiled_value_raises_in_all_decoding_loops(pipeline, text_generator, options):
    two_digit_constraint = constrain.regex(" ?[0-9]{2}")
    with constrain.activate(pipeline, two_digit_constraint), pytest.raises(constrain.SpoiledValue):
        text_generator("1987 1987 1987 1987 1987 1987 ", **options)


def test_continuous_batching_raises_unsupported_model(tiny_model_directory):
    pipeline = constrain.load(tiny_model_directory, backend="transformers")
    input_ids = pipeline.tokenizer("a", return_tensors="pt").input_ids
    with constrain.activate(pipeline, constrain.regex("[0-9]")):
        with pytest.raises(constrain.UnsupportedModel, match="generate_batch"):
            pipeline.model.generate_batch(input_ids.tolist())
        with pytest.raises(constrain.UnsupportedModel, match="paged"):
            pipeline.model.generate(input_ids, max_new_tokens=5, cache_implementation="paged")
