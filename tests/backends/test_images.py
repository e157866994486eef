"""Tests of image inputs, with real weights on transformers and a random projector on llama.cpp."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from llama_cpp.llama_chat_format import Jinja2ChatFormatter, MTMDChatHandler
from PIL import Image, ImageDraw
from pydantic import BaseModel, create_model
from starlette.testclient import TestClient

import constrain
from constrain_server import create_app
from support import tiny_models
from support.scripted_model import LENIENT_OPTIONS, ScriptedModel

WORD_CONSTRAINT = constrain.regex("[a-z]{6}-fixed-[a-z]{6}")
GREEDY_OPTIONS = {"temperature": 0, "max_tokens": 40}
CHAT_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{{ part.text }}"
    "{{ part.image_url.url if part.image_url }}{% endfor %}{% endfor %}="
)


class Drawing(BaseModel):
    colour: Literal["red", "green", "blue"]


def draw_circle(colour, background="white", mode="RGB"):
    image = Image.new(mode, (256, 256), background)
    ImageDraw.Draw(image).ellipse((40, 20, 230, 180), fill=colour)
    return image


def create_image_part(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return create_url_part(f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}")


def create_url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def create_messages(*parts, text="What colour is the circle?"):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def post_chat_completion(llm, **body):
    client = TestClient(create_app(llm, "model"), base_url="http://127.0.0.1")
    return client.post("/v1/chat/completions", json={"temperature": 0} | body)


@pytest.fixture(scope="module")
def smolvlm():
    llm = constrain.load(
        "HuggingFaceTB/SmolVLM-256M-Instruct", backend="transformers", dtype="float32"
    )
    llm.processor.image_processor.do_image_splitting = False
    return llm


@pytest.mark.real_model
def test_batch_routes_each_image_to_its_prompt(smolvlm):
    prompts = [
        create_messages(create_image_part(draw_circle("red"))),
        "No picture.",
        create_messages(create_image_part(draw_circle("blue"), "JPEG")),
    ]
    red_result, text_only_result, blue_result = constrain.generate_many(
        smolvlm, Drawing, prompts, temperature=0
    )
    assert (red_result.value.colour, blue_result.value.colour, text_only_result.error) == (
        "red",
        "blue",
        None,
    )


@pytest.mark.real_model
def test_returns_decorator_and_activation_accept_images(smolvlm):
    # If the prompt lists the colours, a model of this size always selects the first.
    identify_colour = constrain.returns(smolvlm, str, temperature=0)(
        lambda image: create_messages(create_image_part(image))
    )
    assert [identify_colour(draw_circle(colour)).lower() for colour in ("red", "blue")] == [
        "red",
        "blue",
    ]
    with constrain.activate(smolvlm, Drawing) as activation:
        smolvlm(text=create_messages(create_image_part(draw_circle("red"))), max_new_tokens=20)
    assert activation.results[0].value.colour == "red"


@pytest.mark.real_model
@pytest.mark.parametrize("colour", ["green", "blue"])
def test_server_generates_json_from_image(smolvlm, colour):
    schema = create_model("Disc", colour=str).model_json_schema()
    response = post_chat_completion(
        smolvlm,
        messages=create_messages(create_image_part(draw_circle(colour))),
        json_schema=schema,
    )
    assert json.loads(response.json()["choices"][0]["message"]["content"]) == {"colour": colour}


@pytest.fixture
def gemma_file(tiny_file, tmp_path):
    tiny_models.save_projector(tmp_path / "mmproj-f32.gguf")
    return tiny_models.save_gemma(tiny_file, tmp_path / "model.gguf", window_size=0)


def load_llama(path, **options):
    llm = constrain.load(path, n_ctx=1024, n_threads=1, **options)
    llm.metadata["tokenizer.chat_template"] = CHAT_TEMPLATE
    if llm.chat_handler is None:
        llm.chat_handler = Jinja2ChatFormatter(CHAT_TEMPLATE, "", "").to_chat_handler()
    return llm


def generate_text(llm, messages):
    return constrain.generate(
        llm, WORD_CONSTRAINT, messages, **GREEDY_OPTIONS, **LENIENT_OPTIONS
    ).text


def complete_chat_in_activation(llm, messages, **options):
    with constrain.activate(llm, WORD_CONSTRAINT, **LENIENT_OPTIONS):
        response = llm.create_chat_completion(messages, **GREEDY_OPTIONS, **options)
    return response["choices"][0]["message"]["content"]


def compute_logprobs(llm, messages):
    result = constrain.generate(
        llm, WORD_CONSTRAINT, messages, logprobs=0, **GREEDY_OPTIONS, **LENIENT_OPTIONS
    )
    return [token.logprob for token in result.tokens]


def approximate_logprobs(logprobs):
    """Add a tolerance, because rounding depends on the batch size, which grows with drafting."""
    return pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize("padding", [0, 500], ids=["short", "across two passes"])
def test_llama_cpp_image_output_matches_mtmd_handler(gemma_file, tmp_path, padding):
    llm = load_llama(gemma_file)
    handler = MTMDChatHandler(str(tmp_path / "mmproj-f32.gguf"), verbose=False)
    handler_llm = load_llama(gemma_file, chat_handler=handler)
    # The handler does not initialize the entries of `input_ids` for an image.
    handler_llm.input_ids[:] = -(2**30)
    logprobs_by_colour = {}
    for colour in ("red", "blue"):
        leading_text_part = {"type": "text", "text": "x" * padding + "="}
        messages = create_messages(
            leading_text_part, create_image_part(draw_circle(colour, "black")), text="="
        )
        assert (
            generate_text(llm, messages)
            == complete_chat_in_activation(llm, messages)
            == complete_chat_in_activation(handler_llm, messages)
        )
        logprobs_by_colour[colour] = compute_logprobs(llm, messages)
    assert logprobs_by_colour["red"] != approximate_logprobs(logprobs_by_colour["blue"])


def test_concurrent_image_and_text_calls_match_sequential_calls(gemma_file):
    llm = load_llama(gemma_file)
    prompts = [
        create_messages(create_image_part(draw_circle("red"))),
        create_messages(),
        create_messages(
            create_image_part(draw_circle("blue")), create_image_part(draw_circle("red"))
        ),
    ]
    calls = [
        (call, prompt)
        for call in (generate_text, complete_chat_in_activation)
        for prompt in prompts
    ] * 3
    expected = [call(llm, prompt) for call, prompt in calls]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda pair: pair[0](llm, pair[1]), calls)) == expected
    assert (
        complete_chat_in_activation(llm, prompts[0], logits_processor=[lambda _, row: row])
        == expected[0]
    )


def test_image_format_alpha_and_exif_rotation_are_normalized(gemma_file):
    llm = load_llama(gemma_file)
    expected = compute_logprobs(llm, create_messages(create_image_part(draw_circle("red"))))
    rotation_exif = Image.Exif()
    rotation_exif[0x0112] = 6
    for equivalent_part in [
        create_image_part(draw_circle("red", (0, 0, 0, 0), "RGBA")),
        create_image_part(
            draw_circle("red").transpose(Image.Transpose.ROTATE_90), exif=rotation_exif
        ),
        create_image_part(draw_circle("red").convert("P"), "GIF"),
        create_image_part(draw_circle("red"), "TIFF"),
    ]:
        assert compute_logprobs(llm, create_messages(equivalent_part)) == approximate_logprobs(
            expected
        )
    assert compute_logprobs(
        llm,
        create_messages(create_image_part(draw_circle("red").transpose(Image.Transpose.ROTATE_90))),
    ) != approximate_logprobs(expected)


@pytest.mark.parametrize(
    ("create_part", "expected_message"),
    [
        (lambda: create_url_part("http://127.0.0.1/a.png"), "nothing is fetched"),
        (lambda: create_url_part("file:///a.png"), "nothing is fetched"),
        (lambda: create_url_part("data:image/png;base64,é!"), "not base64"),
        (lambda: create_url_part("data:image/png;base64,AAAA"), "must be one of PNG"),
        (
            lambda: create_url_part(
                create_image_part(draw_circle("red"))["image_url"]["url"][:422]
            ),
            "damaged",
        ),
        (lambda: create_image_part(Image.new("1", (8000, 8000))), "50,000,000 pixels"),
    ],
)
def test_server_rejects_invalid_image(gemma_file, create_part, expected_message):
    response = post_chat_completion(load_llama(gemma_file), messages=create_messages(create_part()))
    assert response.status_code == 400 and expected_message in response.json()["error"]["message"]


def test_mmproj_option_loads_projector_and_missing_projector_raises(gemma_file, tmp_path):
    messages = create_messages(create_image_part(draw_circle("red")))
    expected = generate_text(load_llama(gemma_file), messages)
    renamed_path = (tmp_path / "mmproj-f32.gguf").rename(tmp_path / "eyes.gguf")
    assert generate_text(load_llama(gemma_file, mmproj=renamed_path), messages) == expected
    with pytest.raises(constrain.UnsupportedModel, match="no mmproj"):
        generate_text(load_llama(gemma_file), messages)
    with pytest.raises(constrain.UnsupportedModel, match="does not support image input"):
        generate_text(ScriptedModel(), messages)
