"""Tests of `ChatConstrained`, and of `constrain.activate` on LangChain's chat models."""

import pytest
from langchain_community.chat_models import ChatLlamaCpp
from langchain_core.messages import HumanMessage
from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests
from pydantic import BaseModel

import constrain
from constrain_langchain import ChatConstrained
from support.model_families import ScriptedChatModel

DIGITS = constrain.regex("[0-9]{3}")
TOOL_CALL_TEXT = '<tool_call>\n{"name": "City", "arguments": {"name": "Oslo"}}\n</tool_call>'


class City(BaseModel):
    """A city."""

    name: str


class TestStandardUnit(ChatModelUnitTests):
    chat_model_class = ChatConstrained

    @property
    def chat_model_params(self):
        return {"llm": ScriptedChatModel("hermes")}


@pytest.mark.filterwarnings("ignore::constrain.ClosedEarlyWarning")
class TestStandardIntegration(ChatModelIntegrationTests):
    chat_model_class = ChatConstrained
    supports_model_override = False

    @pytest.fixture(autouse=True)
    def _granite_llm(self, granite):
        self.llm = granite

    @property
    def chat_model_params(self):
        # One standard test forces a tool call after "Hello!", so the model generates an arbitrary
        # number, which may be distorted.
        return {"llm": self.llm, "temperature": 0, "max_tokens": 100, "on_spoiled": "keep"}


async def test_streamed_chunks_match_invoke_result():
    model = ChatConstrained(
        llm=ScriptedChatModel("opens", f"<think>Hm.</think>So. {TOOL_CALL_TEXT}"), temperature=0
    )
    model_with_tools = model.bind_tools([City])
    first_chunk, *remaining_chunks = [chunk async for chunk in model_with_tools.astream("a")]
    for reply in (model_with_tools.invoke("a"), sum(remaining_chunks, first_chunk)):
        assert (reply.text, reply.additional_kwargs) == ("So.", {"reasoning_content": "Hm."})
        assert [(call["name"], call["args"]) for call in reply.tool_calls] == [
            ("City", {"name": "Oslo"})
        ]
        assert reply.response_metadata["finish_reason"] == "tool_calls"


def test_structured_output_generates_single_valid_tool_call():
    model = ChatConstrained(
        llm=ScriptedChatModel("hermes", f"{TOOL_CALL_TEXT}\n{TOOL_CALL_TEXT}"), temperature=0
    )
    output = model.with_structured_output(City, include_raw=True).invoke("a")
    assert output["parsed"] == City(name="Oslo") and len(output["raw"].tool_calls) == 1


def test_options_are_forwarded_and_invalid_input_raises():
    llm = ScriptedChatModel("opens", "<think></think>Hi")
    assert ChatConstrained(llm=llm, thinking=False, temperature=0).invoke("a").text == "Hi"
    with pytest.raises(ValueError, match="did you mean 'top_k'"):
        ChatConstrained(llm=llm, topk=3)
    with pytest.raises(constrain.UnsupportedModel, match="does not support image input"):
        image_part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
        ChatConstrained(llm=llm).invoke([HumanMessage([image_part])])


def test_response_format_constrains_output():
    model = ChatConstrained(llm=constrain.testing.FakeModel(["It is 407."]))
    assert model.invoke("a", response_format=DIGITS).text == "407"


@pytest.fixture(params=["ChatConstrained", "ChatLlamaCpp", "ChatHuggingFace"])
def chat_model(request, tiny_file, tiny_model_directory):
    if request.param == "ChatConstrained":
        return ChatConstrained(llm=constrain.load(tiny_file, n_ctx=256), max_tokens=20)
    if request.param == "ChatLlamaCpp":
        return ChatLlamaCpp(model_path=tiny_file, max_tokens=20, n_threads=1, verbose=False)
    options = {"max_new_tokens": 20, "return_full_text": False}
    pipeline = constrain.load(tiny_model_directory, backend="transformers", **options)
    return ChatHuggingFace(llm=HuggingFacePipeline(pipeline=pipeline), tokenizer=pipeline.tokenizer)


def test_activation_constrains_stream_consumed_after_exit(chat_model):
    original_class = type(chat_model)
    with constrain.activate(chat_model, DIGITS, on_spoiled="keep") as activation:
        message = chat_model.invoke("a")
        chunks = chat_model.stream("a")
    texts = [message.text, "".join(chunk.text for chunk in chunks)]
    assert texts == [result.value for result in activation.results]
    assert type(chat_model) is original_class


@pytest.mark.parametrize("chat_model", ["ChatConstrained", "ChatLlamaCpp"], indirect=True)
async def test_async_calls_retain_activation_after_exit(chat_model):
    with constrain.activate(chat_model, DIGITS, on_spoiled="keep"):
        reply = chat_model.ainvoke("a")
        chunks = chat_model.astream("a")
    assert (await reply).text.isdigit()
    assert "".join([chunk.text async for chunk in chunks]).isdigit()


def test_stream_error_propagates_to_consumer(chat_model):
    oversized_constraint = constrain.regex("[0-9]{99}")
    with (
        constrain.activate(chat_model, oversized_constraint),
        pytest.raises(constrain.GenerationFailed, match="99"),
    ):
        list(chat_model.stream("a"))
