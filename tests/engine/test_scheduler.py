"""Scheduling of concurrent calls on one scripted model."""

import asyncio
import itertools
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import constrain
from constrain import FinishReason
from constrain.backends.drivers import settings_registry
from support.cost_models import NO_DRAFTING_COST_MODEL
from support.scripted_model import ScriptedBaseModel, ScriptedModel

LETTERS = constrain.regex("[c-k]{20}")
BOOLEAN = {"type": "boolean"}
TIMEOUT_SECONDS = 30


def generate_unbatched(constraint, prompt, **options):
    return constrain.generate(ScriptedBaseModel(), constraint, prompt, **options).text


def join_chunks(chunks):
    return "".join(chunk.text for chunk in chunks)


def delay_until_batch_is_full(model, batch_size):
    """Delay each forward pass until one has `batch_size` sequences, so all callers can join."""
    model.forward_pass_hook = lambda feeds: model.peak_batch_size < batch_size and time.sleep(0.05)


def test_threads_are_batched_with_independent_constraints_and_seeds():
    model = ScriptedBaseModel()
    delay_until_batch_is_full(model, 8)
    calls = [
        (constrain.regex(f"[c-k]{{40}}{index}"), f"prompt {index}", index) for index in range(8)
    ]

    def generate_text(constraint, prompt, seed):
        return constrain.generate(model, constraint, prompt, seed=seed).text

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(generate_text, *zip(*calls, strict=True)))
    assert texts == [
        generate_unbatched(constraint, prompt, seed=seed) for constraint, prompt, seed in calls
    ]
    assert model.peak_batch_size == 8


def test_single_call_runs_in_calling_thread():
    model = ScriptedBaseModel()
    threads = set()
    model.forward_pass_hook = lambda feeds: threads.add(threading.current_thread())
    constrain.generate(model, LETTERS, "a")
    assert threads == {threading.current_thread()}


def test_paused_stream_advances_without_blocking_other_streams():
    model = ScriptedBaseModel()
    paused_stream, active_stream = (
        constrain.stream(model, LETTERS, prompt, seed=1) for prompt in "ab"
    )
    first_chunk = next(paused_stream)
    assert join_chunks(active_stream) == generate_unbatched(LETTERS, "b", seed=1)
    forward_pass_count = model.forward_pass_count
    assert join_chunks([first_chunk, *paused_stream]) == generate_unbatched(LETTERS, "a", seed=1)
    assert model.forward_pass_count == forward_pass_count < 25


def test_long_prefill_does_not_stall_running_stream():
    model = ScriptedBaseModel()
    running_stream = constrain.stream(model, LETTERS, "a")
    next(running_stream)
    batch_sizes = []
    model.forward_pass_hook = lambda feeds: batch_sizes.append(len(feeds))
    constrain.generate(model, constrain.choice(["p", "q"]), "q" * 3000)
    assert len(batch_sizes) > 4 and set(batch_sizes) == {2}


def test_pending_async_calls_occupy_no_threads():
    model = ScriptedBaseModel()
    resume_event = threading.Event()
    model.forward_pass_hook = lambda feeds: resume_event.wait(TIMEOUT_SECONDS)

    async def run_calls():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        calls = [constrain.agenerate(model, LETTERS, str(index), seed=index) for index in range(40)]
        results = asyncio.gather(*calls)
        await asyncio.sleep(0)
        # The executor's only worker runs this after all 40 calls have started.
        thread_count = await asyncio.wait_for(
            asyncio.to_thread(threading.active_count), TIMEOUT_SECONDS
        )
        await asyncio.sleep(0.01)
        resume_event.set()
        return thread_count, await results

    initial_count = threading.active_count()
    thread_count, results = asyncio.run(run_calls())
    # One executor worker, one decoding thread and one mask prefetch thread.
    assert thread_count <= initial_count + 3 and model.peak_batch_size == 16
    assert results[-1].text == generate_unbatched(LETTERS, "39", seed=39)


def test_time_limit_excludes_queue_time(monkeypatch):
    model = ScriptedBaseModel()
    monkeypatch.setattr(time, "monotonic", lambda: model.forward_pass_count)
    long_constraint = constrain.regex("[c-k]{60}")
    active_streams = [constrain.stream(model, long_constraint, str(index)) for index in range(16)]
    for stream in active_streams:
        next(stream)
    initial_count = model.forward_pass_count
    assert constrain.generate(model, LETTERS, "late", time_limit=25).error is None
    assert model.forward_pass_count - initial_count > 25
    with pytest.raises(constrain.GenerationFailed, match="time limit"):
        constrain.generate(model, LETTERS, "late", time_limit=15)


@pytest.mark.parametrize("cancel_method", ["event", "close", "drop"])
def test_cancelled_stream_is_removed_before_next_forward_pass(cancel_method):
    model = ScriptedBaseModel()
    cancel_event = threading.Event()
    streams = [
        constrain.stream(model, LETTERS, "a", cancel=cancel_event),
        constrain.stream(model, LETTERS, "b"),
    ]
    for _ in map(next, streams):
        pass
    {"event": cancel_event.set, "close": streams[0].close, "drop": lambda: None}[cancel_method]()
    if cancel_method == "drop":
        del streams[0]
    batch_sizes = []
    model.forward_pass_hook = lambda feeds: batch_sizes.append(len(feeds))
    list(streams[-1])
    assert set(batch_sizes) == {1} and not model.session.is_open


def test_cancelled_asyncio_task_is_removed_within_one_step():
    model = ScriptedBaseModel()
    started_event = threading.Event()
    resume_event = threading.Event()
    model.forward_pass_hook = lambda feeds: (
        started_event.set() or resume_event.wait(TIMEOUT_SECONDS)
    )

    async def run_calls():
        task = asyncio.create_task(constrain.agenerate(model, LETTERS, "a"))
        await asyncio.to_thread(started_event.wait)
        task.cancel()
        await asyncio.wait([task])
        resume_event.set()
        await constrain.agenerate(model, constrain.choice(["p", "q"]), "b\n")

    asyncio.run(run_calls())
    assert (model.forward_pass_count, model.peak_batch_size) == (2, 1)


def test_call_cancelled_while_queued_never_starts():
    model = ScriptedBaseModel()
    active_streams = [constrain.stream(model, LETTERS, str(index)) for index in range(16)]
    for stream in active_streams:
        next(stream)
    cancel_event = threading.Event()
    model.forward_pass_hook = lambda feeds: cancel_event.set()
    initial_count = model.forward_pass_count
    result = constrain.generate(model, None, "late", cancel=cancel_event)
    assert (result.finish_reason, result.text) == (FinishReason.CANCELLED, "")
    assert model.forward_pass_count == initial_count + 1


def test_keyboard_interrupt_aborts_only_interrupted_call():
    model = ScriptedBaseModel()
    other_stream = constrain.stream(model, LETTERS, "a", seed=1)
    first_chunk = next(other_stream)

    def raise_interrupt(feeds):
        model.forward_pass_hook = lambda feeds: None
        raise KeyboardInterrupt

    model.forward_pass_hook = raise_interrupt
    with pytest.raises(KeyboardInterrupt):
        constrain.generate(model, LETTERS, "b")
    assert join_chunks([first_chunk, *other_stream]) == generate_unbatched(LETTERS, "a", seed=1)


def test_forward_pass_error_fails_only_calls_in_that_batch():
    model = ScriptedBaseModel()
    other_stream = constrain.stream(model, LETTERS, "a")
    next(other_stream)
    model.forward_pass_hook = lambda feeds: 1 / 0
    with pytest.raises(ZeroDivisionError):
        list(constrain.generate_many(model, LETTERS, ["b"]))
    model.forward_pass_hook = lambda feeds: None
    with pytest.raises(ZeroDivisionError):
        list(other_stream)
    assert constrain.generate(model, LETTERS, "c", seed=1).text == generate_unbatched(
        LETTERS, "c", seed=1
    )


def test_worker_thread_exit_raises_in_async_caller():
    model = ScriptedBaseModel()
    model.forward_pass_hook = lambda feeds: sys.exit()

    async def get_first_batch_result():
        return await anext(constrain.agenerate_many(model, LETTERS, ["a"]))

    for call in (constrain.agenerate(model, LETTERS, "a"), get_first_batch_result()):
        with pytest.raises(constrain.GenerationFailed, match="stopped by SystemExit"):
            asyncio.run(call)


def test_reentrant_call_raises():
    model = ScriptedBaseModel()
    model.forward_pass_hook = lambda feeds: constrain.generate(model, LETTERS, "b")
    with pytest.raises(constrain.GenerationFailed, match="inside its own generation"):
        constrain.generate(model, LETTERS, "a")


def count_computed_tokens(prompts, constraint, batch_size, **model_options):
    model = ScriptedBaseModel(**model_options)
    settings_registry.get_settings(model).cost_model = NO_DRAFTING_COST_MODEL
    results = constrain.generate_many(model, constraint, prompts, batch_size=batch_size, seed=0)
    texts = [result.text for result in results]
    assert texts[-1] == generate_unbatched(constraint, prompts[-1], seed=0)
    return model.computed_token_count


@pytest.mark.parametrize("can_rewind", [True, False])
def test_long_prompts_do_not_evict_each_other(can_rewind):
    prompts = [f"{'s' * 100}{chr(65 + index) * 700}" for index in range(20)]
    model_options = {"cell_count": 3000, "can_rewind": can_rewind}
    assert count_computed_tokens(prompts, LETTERS, 16, **model_options) == count_computed_tokens(
        prompts, LETTERS, 2, **model_options
    )


def test_outputs_exceeding_kv_cache_are_preempted_at_most_once():
    prompts = [chr(65 + index) for index in range(8)]
    long_constraint = constrain.regex("[c-k]{300}")
    # The cache holds four complete outputs, so the other four are recomputed.
    assert 8 * 300 < count_computed_tokens(prompts, long_constraint, 8, cell_count=1200) < 12 * 300


@pytest.mark.parametrize("batch_size", [1, 16])
def test_recurrent_model_reuses_shared_prefix(batch_size):
    prompts = [f"{'s' * 700}{index}" for index in range(32)]
    # With batch_size=1, the shared prefix is detected only at the second prompt.
    prefill_count = 2 if batch_size == 1 else 1
    computed_token_count = count_computed_tokens(
        prompts, constrain.choice(["p", "q"]), batch_size, can_rewind=False
    )
    assert computed_token_count <= prefill_count * 700 + 32 * 2


def test_classify_reuses_prompt_on_recurrent_model():
    model = ScriptedModel(can_rewind=False)
    with pytest.warns(constrain.LowCoverageWarning):
        constrain.classify(model, list("pqrs"), [{"role": "user", "content": "q" * 500}])
    assert model.computed_token_count < 520


@pytest.mark.parametrize("source", ["async", "blocking"])
def test_async_batch_yields_result_while_prompt_source_blocks(source):
    prompts = queue.Queue()
    prompts.put("a")

    async def yield_then_block():
        yield "a"
        await asyncio.Event().wait()

    async def get_first_result():
        prompt_source = yield_then_block() if source == "async" else iter(prompts.get, None)
        results = constrain.agenerate_many(ScriptedBaseModel(), BOOLEAN, prompt_source)
        try:
            return await asyncio.wait_for(anext(results), TIMEOUT_SECONDS)
        finally:
            prompts.put(None)

    assert asyncio.run(get_first_result()).error is None


def test_batch_size_one_yields_result_before_reading_next_prompt():
    numbers = itertools.count()
    results = constrain.generate_many(ScriptedBaseModel(), BOOLEAN, map(str, numbers), batch_size=1)
    next(results)
    assert next(numbers) == 1


def test_batch_blocked_on_prompt_source_does_not_block_other_calls():
    model = ScriptedBaseModel()

    def iterate_prompts():
        yield "a"
        with ThreadPoolExecutor(1) as pool:
            yield pool.submit(constrain.generate, model, LETTERS, "b").result(TIMEOUT_SECONDS).text

    assert [
        result.error for result in constrain.generate_many(model, LETTERS, iterate_prompts())
    ] == [None] * 2
