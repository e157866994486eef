"""Propagation of an activation to other threads and tasks, including after its block exits."""

import asyncio
import contextlib
import contextvars
import gc
import multiprocessing.pool
import re
import threading
from concurrent.futures import (
    Future,
    InterpreterPoolExecutor,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)

import pytest
from fastapi import Depends, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

import constrain
from support import tiny_models
from support.hookable_model import HookableModel

DIGITS = constrain.regex("[0-9]{3}")


@pytest.fixture
def llm():
    return HookableModel()


def generate_text(llm):
    return llm.generate_text()


def test_context_copy_retains_activation_and_hooks_until_freed(llm):
    with constrain.activate(llm, DIGITS):
        context = contextvars.copy_context()
    assert not generate_text(llm).isdigit()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(context.run, generate_text, llm).result().isdigit()
    del context
    assert not llm.is_hooked


def test_scheduled_callback_retains_activation(llm):
    async def run_scenario():
        output_future = asyncio.get_running_loop().create_future()
        with constrain.activate(llm, DIGITS):
            asyncio.get_running_loop().call_soon(
                lambda: output_future.set_result(generate_text(llm))
            )
        return await output_future

    assert asyncio.run(run_scenario()).isdigit()


def test_activation_closed_in_other_thread_has_no_effect(llm):
    def iterate_outputs():
        with constrain.activate(llm, DIGITS):
            yield

    unconstrained_text = generate_text(llm)
    generator = iterate_outputs()
    next(generator)
    thread = threading.Thread(target=generator.close)
    thread.start()
    thread.join()
    assert not llm.is_hooked
    with constrain.shared(llm):
        assert generate_text(llm) == unconstrained_text


def test_activation_exit_does_not_enumerate_tasks(llm, monkeypatch):
    async def run_scenario():
        with monkeypatch.context() as patch:
            patch.delattr(asyncio, "all_tasks")
            with constrain.activate(llm, DIGITS):
                await asyncio.sleep(0)
        await asyncio.sleep(0)
        return not llm.is_hooked

    assert asyncio.run(run_scenario())


def run_in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def run_in_executor(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def run_in_thread_pool(function):
    with multiprocessing.pool.ThreadPool(1) as pool:
        return pool.map(lambda _: function(), [0])[0]


def run_in_loop_executor(function):
    async def run_scenario():
        return await asyncio.get_running_loop().run_in_executor(None, function)

    return asyncio.run(run_scenario())


def run_in_pool_initializer(function):
    results = []
    with ThreadPoolExecutor(1, initializer=lambda: results.append(function())) as pool:
        pool.submit(int).result()
    return results[0]


def run_in_lazy_pool_input(function):
    with multiprocessing.pool.ThreadPool(1) as pool:
        return next(pool.imap(str, (function() for _ in range(1))))


def run_in_future_callback(function):
    results = []
    future = Future()
    future.add_done_callback(lambda _: results.append(function()))
    contextvars.Context().run(future.set_result, None)
    return results[0]


def run_in_nested_thread(function):
    return run_in_thread(lambda: run_in_executor(function))


@pytest.mark.parametrize(
    "run_function",
    [
        run_in_thread,
        run_in_executor,
        run_in_thread_pool,
        run_in_loop_executor,
        run_in_nested_thread,
        run_in_pool_initializer,
        run_in_lazy_pool_input,
        run_in_future_callback,
    ],
)
def test_submitted_work_inherits_activation(llm, run_function):
    unconstrained_text = generate_text(llm)
    with constrain.activate(llm, DIGITS):
        assert generate_text(llm).isdigit()
        assert run_function(lambda: generate_text(llm)).isdigit()
        with constrain.activate(llm, None):
            assert run_function(lambda: generate_text(llm)) == unconstrained_text
    gc.collect()
    assert not llm.is_hooked


def test_pool_worker_started_in_activation_runs_other_work_unconstrained(llm):
    unconstrained_text = generate_text(llm)
    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(1) as other_pool:
        is_activation_open = threading.Event()
        unrelated_future = other_pool.submit(
            lambda: is_activation_open.wait() and pool.submit(generate_text, llm).result()
        )
        with constrain.activate(llm, DIGITS):
            assert pool.submit(generate_text, llm).result().isdigit()
            is_activation_open.set()
            assert unrelated_future.result() == unconstrained_text
        assert pool.submit(generate_text, llm).result() == unconstrained_text


def test_buffered_map_keeps_activation_after_its_end(llm):
    with ThreadPoolExecutor(1) as executor:
        with constrain.activate(llm, DIGITS):
            inputs = (llm.generate_text() for _ in range(5))
            outputs = executor.map(lambda text: (text, llm.generate_text()), inputs, buffersize=2)
        assert [(*output, llm.generate_text()) for output in outputs] == [
            ("123", "123", "free")
        ] * 5
    gc.collect()
    assert not llm.is_hooked


def test_buffered_map_ignores_activation_of_its_consumer(llm):
    with ThreadPoolExecutor(1) as executor:
        outputs = executor.map(generate_text, [llm] * 5, buffersize=2)
        with constrain.activate(llm, DIGITS):
            assert list(outputs) == ["free"] * 5
            with constrain.activate(llm, None):
                unconstrained_outputs = executor.map(generate_text, [llm] * 5, buffersize=2)
            assert list(unconstrained_outputs) == ["free"] * 5


def test_closing_buffered_map_cancels_pending_calls(llm):
    can_finish = threading.Event()
    started_indices = []

    def record_start(index):
        started_indices.append(index)
        return index == 0 or can_finish.wait()

    with ThreadPoolExecutor(1) as executor, constrain.activate(llm, DIGITS):
        outputs = executor.map(record_start, range(9), buffersize=4)
        next(outputs)
        outputs.close()
        can_finish.set()
    assert started_indices in ([0], [0, 1])


def test_interpreter_pool_runs_work_and_initializer_during_activation(llm):
    with constrain.activate(llm, DIGITS), InterpreterPoolExecutor(1, initializer=int) as executor:
        assert executor.submit(abs, -3).result() == 3
        assert list(executor.map(abs, [-1, -2, -3], buffersize=1)) == [1, 2, 3]


async def test_task_with_empty_context_is_outside_activation(llm):
    async def call_model():
        return llm.generate_text()

    with constrain.activate(llm, DIGITS):
        assert await asyncio.create_task(call_model()) == "123"
        assert await asyncio.create_task(call_model(), context=contextvars.Context()) == "free"


def test_suspended_generator_does_not_leak_activation_to_consumer(llm):
    def iterate_outputs():
        with constrain.activate(llm, DIGITS):
            while True:
                yield generate_text(llm)

    unconstrained_text = generate_text(llm)
    with contextlib.closing(iterate_outputs()) as generator:
        assert next(generator).isdigit()
        assert generate_text(llm) == unconstrained_text
        assert run_in_thread(lambda: next(generator)).isdigit()


def test_context_manager_activation_applies_to_with_body(llm):
    @contextlib.contextmanager
    def activate_digits():
        with constrain.activate(llm, DIGITS):
            yield

    with activate_digits():
        assert generate_text(llm).isdigit()
    assert not generate_text(llm).isdigit()


def test_fastapi_activations_are_isolated_per_request(llm):
    def activate_digits():
        with constrain.activate(llm, DIGITS):
            yield

    def iterate_outputs():
        with constrain.activate(llm, DIGITS):
            yield generate_text(llm)
            yield generate_text(llm)

    app = FastAPI()
    app.get("/streamed")(lambda: StreamingResponse(iterate_outputs()))
    app.get("/dependent", dependencies=[Depends(activate_digits)])(lambda: generate_text(llm))
    app.get("/free")(lambda: generate_text(llm))
    unconstrained_text = generate_text(llm)
    with TestClient(app) as client:
        assert re.fullmatch("[0-9]{6}", client.get("/streamed").text)
        assert client.get("/dependent").json().isdigit()
        assert client.get("/free").json() == unconstrained_text


@pytest.mark.slow
def test_work_submitted_to_process_pool_raises(llm, tiny_file):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with constrain.activate(llm, DIGITS), constrain.activate(HookableModel(), None):
            constrained_future = pool.submit(tiny_models.load_and_complete, tiny_file)
        with pytest.raises(constrain.GenerationFailed, match="another process"):
            constrained_future.result()
        with constrain.activate(llm, DIGITS), constrain.activate(llm, None):
            unconstrained_future = pool.submit(tiny_models.load_and_complete, tiny_file)
        assert unconstrained_future.exception() is None


def test_activation_entered_in_freed_context_rejects_calls(llm):
    context_manager = constrain.activate(llm, DIGITS)
    contextvars.Context().run(context_manager.__enter__)
    with pytest.raises(constrain.GenerationFailed, match="thread or task that has ended"):
        generate_text(llm)
    context_manager.__exit__(None, None, None)
    assert generate_text(llm) == "free"


def test_concurrent_llama_calls_are_serialized_between_activations(tiny_file):
    llm = constrain.load(tiny_file, n_ctx=256, n_threads=1)

    def generate_text(llm):
        return llm("a", max_tokens=6, temperature=0)["choices"][0]["text"]

    unconstrained_text = generate_text(llm)

    def check_call(index):
        if index % 4:
            return generate_text(llm) == unconstrained_text
        with constrain.activate(llm, DIGITS):
            return generate_text(llm).isdigit()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check_call, range(80)))
