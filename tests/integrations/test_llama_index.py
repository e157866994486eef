"""Tests of LlamaIndex's call paths on `LlamaCPP` and `HuggingFaceLLM`, with a real model."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import llama_cpp
import pytest
from llama_index.core import Document, PromptTemplate, SummaryIndex, get_response_synthesizer
from llama_index.core.callbacks import CallbackManager, CBEventType, LlamaDebugHandler
from llama_index.core.chat_engine import CondenseQuestionChatEngine
from llama_index.core.extractors import PydanticProgramExtractor
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.llms import ChatMessage, MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.selectors import LLMSingleSelector
from llama_index.llms.huggingface import HuggingFaceLLM
from llama_index.llms.llama_cpp import LlamaCPP
from lmformatenforcer import RegexParser
from pydantic import BaseModel, Field

import constrain
from constrain_llama_index import (
    ConstrainedProgram,
    activate_lm_format_enforcer,
    bind,
    build_lm_format_enforcer_function,
    refine_program_factory,
    structured,
)

DIGITS = constrain.regex("[0-9]{3}")
CHAT_MESSAGES = [ChatMessage(role="user", content="Hi")]
CITY_PROMPT = PromptTemplate("Which city is in {country}?")


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


@pytest.fixture(scope="module", params=["LlamaCPP", "HuggingFaceLLM"])
def llm(request, gguf_file, llama):
    token_limits = {"context_window": 2048, "max_new_tokens": 24}
    if request.param == "LlamaCPP":
        options = {"n_threads": llama.n_threads, "n_threads_batch": llama.n_threads}
        return LlamaCPP(
            model_path=gguf_file, temperature=0, verbose=False, model_kwargs=options, **token_limits
        )
    pipeline = request.getfixturevalue("pipeline")
    return HuggingFaceLLM(model=pipeline.model, tokenizer=pipeline.tokenizer, **token_limits)


def consume_reply(reply):
    """Await or exhaust `reply` as needed, and return its final text or structured value."""

    async def await_reply():
        result = await reply
        return (
            [response async for response in result][-1] if hasattr(result, "__aiter__") else result
        )

    final_response = asyncio.run(await_reply()) if inspect.iscoroutine(reply) else reply
    final_response = (
        list(final_response)[-1] if hasattr(final_response, "__next__") else final_response
    )
    return (
        final_response.message.content
        if hasattr(final_response, "message")
        else getattr(final_response, "text", final_response)
    )


METHOD_NAMES = [
    f"{async_prefix}{stream_prefix}{base_name}"
    for async_prefix in ("", "a")
    for stream_prefix in ("", "stream_")
    for base_name in ("complete", "chat")
]


def call_llm_method(llm, method):
    return getattr(llm, method)(CHAT_MESSAGES if "chat" in method else "Hi")


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_call_retains_activation_after_exit_and_llm_is_restored(llm, method):
    original_state = (type(llm), llm.model_dump())
    with constrain.activate(llm, DIGITS, on_spoiled="keep") as activation:
        reply = call_llm_method(llm, method)
    assert consume_reply(reply) == activation.results[0].text
    assert (type(llm), llm.model_dump()) == original_state


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_bind_constrains_every_method(llm, method):
    assert consume_reply(call_llm_method(bind(llm, DIGITS, on_spoiled="keep"), method)).isdigit()


def test_concurrent_streaming_and_blocking_calls_use_separate_constraints(llm):
    def generate_first_character(index):
        with constrain.activate(
            llm, constrain.regex(f"{index}[ab]"), on_spoiled="keep", answer_first=False
        ):
            return consume_reply(call_llm_method(llm, METHOD_NAMES[index]))[0]

    with ThreadPoolExecutor(4) as pool:
        assert "".join(pool.map(generate_first_character, range(8))) == "01234567"


@pytest.mark.parametrize("method", ["complete", "stream_complete", "astream_chat"])
def test_generation_error_propagates_to_caller(llm, method):
    with (
        constrain.activate(llm, constrain.regex("[0-9]{99}")),
        pytest.raises(constrain.GenerationFailed),
    ):
        consume_reply(call_llm_method(llm, method))


def test_closing_stream_stops_generation(llm):
    initial_threads = set(threading.enumerate())
    with constrain.activate(llm, constrain.regex("( [a-z]+){20}")) as activation:
        stream = llm.stream_complete("Hi")
    next(stream)
    stream.close()
    for thread in set(threading.enumerate()) - initial_threads:
        thread.join()
    assert activation.results == []


def test_all_structured_predict_variants_return_output_class(llm):
    view = structured(llm)
    for prefix in ("", "a", "stream_", "astream_"):
        reply = getattr(view, f"{prefix}structured_predict")(Place, CITY_PROMPT, country="France")
        assert type(consume_reply(reply)) is Place
    *partial_outputs, _ = view.stream_structured_predict(Place, CITY_PROMPT, country="France")
    assert partial_outputs[0].city in (None, "") and CITY_PROMPT.output_parser is None
    assert view._model is llm._model


def test_as_structured_llm_returns_output_class(llm):
    structured_llm = structured(llm).as_structured_llm(Place)
    assert (
        type(structured_llm.complete("France?").raw)
        is type(list(structured_llm.stream_chat(CHAT_MESSAGES))[-1].raw)
        is Place
    )


class SingleNodeRetriever(BaseRetriever):
    def _retrieve(self, query):
        return [NodeWithScore(node=TextNode(text="Paris is in France."), score=1)]


@pytest.mark.parametrize("mode", ["refine", "compact", "tree_summarize"])
def test_query_engine_returns_output_class(llm, mode):
    engine = RetrieverQueryEngine.from_args(
        SingleNodeRetriever(), llm=structured(llm), output_cls=Place, response_mode=mode
    )
    reply = (
        asyncio.run(engine.aquery("Which city?"))
        if mode == "compact"
        else engine.query("Which city?")
    )
    assert type(reply.response) is Place


def test_selector_returns_valid_index(llm, ignore_early_close):
    result = LLMSingleSelector.from_defaults(llm=structured(llm, on_budget="close")).select(
        ["cooking", "travel"], "Trains?"
    )
    assert result.ind in (0, 1)


def test_constrained_program_supports_extractor_and_answer_filtering(llm, ignore_early_close):
    extractor = PydanticProgramExtractor(
        program=ConstrainedProgram(Place, "{input}", llm), show_progress=False
    )
    assert extractor.extract([TextNode(text="Rome.")])[0]["city"] in ("Paris", "Rome")
    debug_handler = LlamaDebugHandler(print_trace_on_end=False)
    traced_llm = llm.model_copy(update={"callback_manager": CallbackManager([debug_handler])})
    factory = refine_program_factory(structured(traced_llm, on_budget="close"))
    synthesizer = get_response_synthesizer(
        llm=llm, structured_answer_filtering=True, program_factory=factory
    )
    synthesizer.get_response("Which city?", ["Paris is in France."])
    assert '{"query_satisfied": ' in str(
        debug_handler.get_llm_inputs_outputs()[0][1].payload["response"]
    )


def test_model_chat_template_is_default_and_custom_formatter_overrides_it(llm):
    def capture_prompt(llm):
        debug_handler = LlamaDebugHandler(print_trace_on_end=False)
        view = structured(llm)
        view.callback_manager = CallbackManager([debug_handler])
        view.structured_predict(Place, CITY_PROMPT, country="France")
        return debug_handler.get_events(CBEventType.LLM)[1].payload["formatted_prompt"]

    assert "<|im_start|>user\nWhich city" in capture_prompt(llm)
    custom_format_llm = llm.model_copy(
        update={"messages_to_prompt": lambda messages: f"Q: {messages[-1].content}"}
    )
    assert capture_prompt(custom_format_llm).startswith("Q: Which city")


def test_async_call_runs_in_worker_thread_and_emits_events(llm):
    recorded_events = []

    class EventRecorder(BaseEventHandler):
        def handle(self, event, **kwargs):
            recorded_events.append((type(event).__name__, threading.current_thread()))

    get_dispatcher().add_event_handler(EventRecorder())
    try:
        asyncio.run(structured(llm).astructured_predict(Place, CITY_PROMPT, country="France"))
    finally:
        get_dispatcher().event_handlers.pop()
    event_names = [name for name, _ in recorded_events]
    assert (event_names[0], event_names[-1]) == (
        "LLMStructuredPredictStartEvent",
        "LLMStructuredPredictEndEvent",
    )
    assert event_names.count("LLMChatEndEvent") == 1
    assert dict(recorded_events)["LLMCompletionEndEvent"] is not threading.current_thread()


def test_bound_view_does_not_constrain_condense_step(llm):
    questions = []

    class RecordingRetriever(SingleNodeRetriever):
        def _retrieve(self, query):
            questions.append(query.query_str)
            return super()._retrieve(query)

    engine = RetrieverQueryEngine.from_args(
        RecordingRetriever(), llm=bind(llm, DIGITS, on_spoiled="keep")
    )
    chat_engine = CondenseQuestionChatEngine.from_defaults(
        engine, llm=structured(llm), chat_history=list(CHAT_MESSAGES)
    )
    assert chat_engine.chat("How old is it?").response.isdigit() and not questions[0].isdigit()


@pytest.mark.parametrize("llm", ["LlamaCPP"], indirect=True)
@pytest.mark.parametrize("method", ["acomplete", "astream_chat"])
def test_async_calls_are_batched_and_cancellable(llm, method, monkeypatch):
    batch_sizes = []
    original_decode = llama_cpp.llama_decode

    def record_decode(context, batch):
        batch_sizes.append(len({batch.seq_id[index][0] for index in range(batch.n_tokens)}))
        return original_decode(context, batch)

    async def run_call():
        reply = await call_llm_method(llm, method)
        return [response async for response in reply] if "stream" in method else reply

    async def run_and_cancel_calls():
        with constrain.activate(llm, constrain.regex("[0-9]{20}"), on_spoiled="keep") as activation:
            tasks = [asyncio.create_task(run_call()) for _ in range(8)]
            while max(batch_sizes, default=0) < 8:
                assert not any(task.done() for task in tasks)
                await asyncio.sleep(0.001)
            for task in tasks[1:]:
                task.cancel()
            await asyncio.wait(tasks)
        return activation.results

    monkeypatch.setattr(llama_cpp, "llama_decode", record_decode)
    assert len(asyncio.run(run_and_cancel_calls())) == 1
    assert batch_sizes[-3:] == [1, 1, 1]


def test_lm_format_enforcer_functions_constrain_output(llm):
    enforcer_function = build_lm_format_enforcer_function(
        llm=llm, character_level_parser=RegexParser("[0-9]{3}")
    )
    with activate_lm_format_enforcer(llm=llm, lm_format_enforcer_fn=enforcer_function):
        assert llm.complete("Hi").text.isdigit()


def test_unsupported_llm_raises_value_error():
    for wrap_llm in (
        structured,
        lambda llm: build_lm_format_enforcer_function(llm, RegexParser("a")),
    ):
        with pytest.raises(ValueError, match="cannot constrain a MockLLM"):
            wrap_llm(MockLLM())


class Opening(BaseModel):
    year: int = Field(le=99)


def create_query_engine(llm, **options):
    index = SummaryIndex.from_documents([Document(text="The pool opened in the year 1987.")])
    return index.as_query_engine(llm=llm, **options)


def test_streaming_query_retains_activation_after_exit(llm):
    with constrain.activate(llm, constrain.choice(["YEAR A", "YEAR B"])):
        response = create_query_engine(llm, streaming=True).query("When did the pool open?")
    assert "".join(response.response_gen) in ("YEAR A", "YEAR B")


def test_query_engine_propagates_distortion_error(llm):
    with pytest.raises(constrain.SpoiledValue, match="/year"):
        create_query_engine(structured(llm), output_cls=Opening).query("When did the pool open?")


def test_streaming_query_with_output_class_raises(llm):
    engine = create_query_engine(structured(llm), output_cls=Place, streaming=True)
    with pytest.raises(constrain.InvalidOption, match="streaming=True"):
        engine.query("Where is the pool?")
