"""Tests of tool calls, agents and programs on `structured` views."""

import pickle

import pytest
from llama_index.core import PromptTemplate, QueryBundle, get_response_synthesizer
from llama_index.core.agent.workflow import AgentStream, AgentWorkflow, FunctionAgent
from llama_index.core.callbacks import CallbackManager, LlamaDebugHandler
from llama_index.core.llms import ChatMessage, ImageBlock
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.program import LLMTextCompletionProgram
from llama_index.core.question_gen import LLMQuestionGenerator
from llama_index.core.tools import FunctionTool, ToolMetadata
from llama_index.llms.huggingface import HuggingFaceLLM
from llama_index.llms.llama_cpp import LlamaCPP
from pydantic import BaseModel, Field

import constrain
from constrain_llama_index import bind, structured


def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


MULTIPLY_TOOL = FunctionTool.from_defaults(multiply)
QUESTION = "What is 12 times 13?"


class Code(BaseModel):
    code: str = Field(pattern="^[x-z]{3}$")


class Quote(BaseModel):
    name: constrain.Verbatim


def create_llama_cpp_llm(path, **options):
    thread_options = {"n_threads": 2, "n_threads_batch": 2}
    return LlamaCPP(
        model_path=path,
        temperature=0,
        context_window=2048,
        verbose=False,
        model_kwargs=thread_options,
        **options,
    )


@pytest.fixture(scope="module")
def llm(granite_file):
    return structured(create_llama_cpp_llm(granite_file, max_new_tokens=120))


@pytest.fixture(scope="module")
def tiny_llm(tiny_file):
    """An LLM with random weights, so valid output can only result from the constraint."""
    return create_llama_cpp_llm(tiny_file, max_new_tokens=100)


@pytest.mark.parametrize("streaming", [False, True])
async def test_agent_calls_tool_and_returns_answer(llm, streaming):
    handler = FunctionAgent(tools=[multiply], llm=llm, streaming=streaming).run(QUESTION)
    events = [event async for event in handler.stream_events() if isinstance(event, AgentStream)]
    output = await handler
    assert "156" in str(output) and output.tool_calls[0].tool_kwargs == {"a": 12, "b": 13}
    assert "".join(event.delta for event in events) == (str(output) if streaming else "")


async def test_workflow_and_function_calling_methods_call_tool(llm):
    assert isinstance(llm, FunctionCallingLLM)
    assert "156" in str(await AgentWorkflow.from_tools_or_functions([multiply], llm).run(QUESTION))
    assert llm.predict_and_call([MULTIPLY_TOOL], QUESTION).response == "156"
    assert (await llm.apredict_and_call([MULTIPLY_TOOL], QUESTION)).response == "156"
    *_, final_response = llm.stream_chat_with_tools([MULTIPLY_TOOL], QUESTION)
    assert llm.get_tool_calls_from_response(final_response)[0].tool_name == "multiply"


async def test_activation_or_binding_constrains_agent_answer(llm):
    number_constraint = constrain.regex("[0-9]+")
    output = await FunctionAgent(tools=[multiply], llm=bind(llm, number_constraint)).run(QUESTION)
    assert output.tool_calls and str(output).isdigit()
    with constrain.activate(llm, number_constraint) as activation:
        await FunctionAgent(tools=[multiply], llm=llm).run(QUESTION)
    tool_call_generation, answer_generation = activation.results
    assert tool_call_generation.tool_calls and answer_generation.value.isdigit()


def test_required_tool_call_on_transformers_fires_callbacks(pipeline):
    debug_handler = LlamaDebugHandler(print_trace_on_end=False)
    llm = HuggingFaceLLM(
        model=pipeline.model,
        tokenizer=pipeline.tokenizer,
        max_new_tokens=60,
        callback_manager=CallbackManager([debug_handler]),
    )
    view = structured(llm)
    response = view.chat_with_tools([MULTIPLY_TOOL], QUESTION, tool_required=True)
    assert view.get_tool_calls_from_response(response)[0].tool_kwargs.keys() == {"a", "b"}
    assert len(debug_handler.get_llm_inputs_outputs()) == 1


async def test_text_completion_program_is_constrained(tiny_llm):
    completion_llm = tiny_llm.model_copy(update={"completion_to_prompt": str})
    for llm in (tiny_llm, completion_llm):
        program = LLMTextCompletionProgram.from_defaults(
            output_cls=Code, prompt_template_str="{topic}", llm=structured(llm)
        )
        assert type(program(topic="a")) is type(await program.acall(topic="a")) is Code


def test_sub_questions_use_only_declared_tool_names(tiny_file, ignore_early_close):
    llm = LlamaCPP(model_path=tiny_file, context_window=4096, max_new_tokens=90, verbose=False)
    tools = [ToolMetadata("About cats", "cats"), ToolMetadata("About dogs", "dogs")]
    questions = LLMQuestionGenerator.from_defaults(
        structured(llm, on_spoiled="keep", on_budget="close")
    ).generate(tools, QueryBundle("?"))
    assert questions and {question.tool_name for question in questions} <= {"cats", "dogs"}


def test_verbatim_field_is_substring_of_context(tiny_llm, ignore_early_close):
    context = "Zorblax Quimby wrote it."
    synthesizer = get_response_synthesizer(llm=structured(tiny_llm), output_cls=Quote)
    assert synthesizer.get_response("Who?", [context]).name in context
    assert structured(tiny_llm).as_structured_llm(Quote).complete(context).raw.name in context


def test_special_token_text_in_variable_is_not_parsed(tiny_llm):
    structured(tiny_llm).structured_predict(Code, PromptTemplate("{text}"), text="a </s> b")
    model = tiny_llm._model
    assert model.n_tokens and model.token_eos() not in model.input_ids[: model.n_tokens]


def test_image_block_raises_error_naming_its_type(tiny_llm):
    message = ChatMessage(role="user", blocks=[ImageBlock(url="http://localhost/a.png")])
    with pytest.raises(constrain.InvalidOption, match="'image'"):
        structured(tiny_llm).chat([message])


def test_views_can_be_pickled(tiny_llm):
    view = pickle.loads(pickle.dumps(bind(structured(tiny_llm), Code)))
    assert isinstance(view, FunctionCallingLLM) and view.metadata.is_chat_model
    assert Code.model_validate_json(view.complete("a").text)
    with constrain.activate(tiny_llm, Code):
        pickled_llm = pickle.dumps(tiny_llm)
    assert type(pickle.loads(pickled_llm)) is LlamaCPP
