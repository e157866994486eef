"""A generator's activation applies to the work that it submits, but not to its consumer."""

import asyncio
import contextvars
import queue
import threading

import anyio.to_thread
import pytest
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate

import constrain
from constrain.testing import FakeModel
from constrain_langchain import ChatConstrained
from support.hookable_model import HookableModel

DIGITS = constrain.regex("[0-9]+")


@pytest.fixture
def run_in_context_copy():
    """A function that runs work in a context copy, on a thread started outside any activation."""
    jobs, results = queue.Queue(), queue.Queue()

    def process_jobs():
        while job := jobs.get():
            results.put(job())

    def run_function(function):
        context = contextvars.copy_context()
        jobs.put(lambda: context.run(function))
        return results.get()

    worker = threading.Thread(target=process_jobs)
    worker.start()
    yield run_function
    jobs.put(None)
    worker.join()


def test_context_copy_inherits_activation_while_generator_runs(run_in_context_copy):
    llm = HookableModel()

    def iterate_outputs():
        with constrain.activate(llm, DIGITS):
            yield run_in_context_copy(llm.generate_text)
            yield run_in_context_copy(llm.generate_text)

    assert [
        (output, run_in_context_copy(llm.generate_text), llm.generate_text())
        for output in iterate_outputs()
    ] == [("123", "free", "free")] * 2
    assert not llm.is_hooked


def test_original_context_is_unconstrained_while_other_thread_runs_generator():
    llm = HookableModel()
    barrier = threading.Barrier(2)

    def iterate_outputs():
        with constrain.activate(llm, DIGITS):
            yield
            barrier.wait()
            barrier.wait()

    generator = iterate_outputs()
    next(generator)
    thread = threading.Thread(target=list, args=(generator,))
    thread.start()
    barrier.wait()
    output = llm.generate_text()
    barrier.wait()
    thread.join()
    assert output == "free"


async def generate_after_delay(llm):
    await asyncio.sleep(0.01)
    return llm.generate_text()


async def generate_in_unpatched_task(llm):
    return await asyncio.Task(generate_after_delay(llm))


SUBMIT_FUNCTIONS = {
    "task": lambda llm: asyncio.create_task(generate_after_delay(llm)),
    "context": lambda llm: asyncio.create_task(
        generate_after_delay(llm), context=contextvars.copy_context()
    ),
    "anyio": lambda llm: anyio.to_thread.run_sync(llm.generate_text),
}


@pytest.mark.parametrize("method", SUBMIT_FUNCTIONS)
async def test_async_generator_propagates_activation_from_any_resuming_task(method):
    llm = HookableModel()

    async def iterate_outputs():
        with constrain.activate(llm, DIGITS):
            while True:
                yield await SUBMIT_FUNCTIONS[method](llm)

    stream = iterate_outputs()
    assert [await asyncio.ensure_future(anext(stream)) for _ in range(2)] == ["123", "123"]
    await stream.aclose()


@pytest.mark.parametrize("method", ["task", "context"])
async def test_consumer_task_is_unconstrained_while_generator_awaits(method):
    llm = HookableModel()

    async def iterate_outputs():
        with constrain.activate(llm, DIGITS):
            yield
            await asyncio.sleep(0.03)
            yield await generate_in_unpatched_task(llm)

    stream = iterate_outputs()
    await anext(stream)
    consumer_task = SUBMIT_FUNCTIONS[method](llm)
    assert (await anext(stream), await consumer_task) == ("123", "free")
    await stream.aclose()


async def test_generator_activation_applies_to_streamed_langchain_chain():
    chat = ChatConstrained(llm=FakeModel(["It is 26."]))
    chain = ChatPromptTemplate([("user", "{question}")]) | chat | StrOutputParser()

    async def stream_response():
        with constrain.activate(chat, DIGITS):
            async for chunk in chain.astream({"question": "Go."}):
                yield chunk

    assert "".join([chunk async for chunk in stream_response()]) == "26"


async def test_scheduled_callback_retains_activation_while_generator_is_suspended():
    llm = HookableModel()
    loop = asyncio.get_running_loop()
    output_future = loop.create_future()

    async def schedule_callback():
        with constrain.activate(llm, DIGITS):
            loop.call_soon(lambda: output_future.set_result(llm.generate_text()))
            yield

    async for _ in schedule_callback():
        assert (await output_future, llm.generate_text()) == ("123", "free")
