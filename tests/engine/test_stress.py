"""A random mix of threads, tasks, streams, batches, cancellations and `close` on one model."""

import asyncio
import contextlib
import functools
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

import constrain
from support.scripted_model import LENIENT_OPTIONS, ScriptedModel

CONSTRAINTS = [
    constrain.regex("[c-k]{12}"),
    constrain.regex("(abc|ba)-fixed-[0-9]{1,3}"),
    constrain.json_schema({"type": "array", "items": {"type": "boolean"}, "maxItems": 3}),
    None,
]
PROMPTS = [
    f"{prefix}{'ab' * repeat_count}"
    for prefix in ("p" * 60, "q" * 90, "z")
    for repeat_count in range(3)
]
THREAD_COUNT = 5
TASK_COUNT = 12
CALLS_PER_WORKER = 6


class Call(NamedTuple):
    constraint: constrain.Constraint | None
    prompt: str
    seed: int

    @property
    def options(self):
        return {"seed": self.seed, "max_tokens": 30, **LENIENT_OPTIONS}

    def invoke(self, function, model, **extra_options):
        return function(model, self.constraint, self.prompt, **self.options, **extra_options)

    def invoke_batch(self, function, model):
        return function(model, self.constraint, [self.prompt] * 3, batch_size=2, **self.options)


@functools.cache
def generate_unbatched(call):
    return call.invoke(constrain.generate, ScriptedModel()).text


def run_generate(model, call):
    return [call.invoke(constrain.generate, model).text]


def run_stream(model, call):
    return ["".join(chunk.text for chunk in call.invoke(constrain.stream, model))]


def run_batch(model, call):
    return [result.text for result in call.invoke_batch(constrain.generate_many, model)]


def abandon_stream(model, call):
    assert generate_unbatched(call).startswith(next(call.invoke(constrain.stream, model)).text)
    return []


def cancel_stream(model, call):
    cancel_event = threading.Event()
    text = ""
    try:
        for chunk in call.invoke(constrain.stream, model, cancel=cancel_event):
            text += chunk.text
            cancel_event.set()
    except constrain.GenerationFailed as error:
        assert "cancelled" in str(error)
    assert generate_unbatched(call).startswith(text.rstrip("\ufffd"))
    return []


async def run_agenerate(model, call):
    return [(await call.invoke(constrain.agenerate, model)).text]


async def run_astream(model, call):
    return ["".join([chunk.text async for chunk in call.invoke(constrain.astream, model)])]


async def run_async_batch(model, call):
    return [result.text async for result in call.invoke_batch(constrain.agenerate_many, model)]


async def cancel_task(model, call):
    operation = (run_agenerate, run_astream, run_async_batch)[call.seed]
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(operation(model, call), 0.02)
    return []


class StressRunner:
    def __init__(self, model):
        self.model = model
        self.compared_texts = []
        self.rejected_calls = []

    def sample_calls(self, operations, seed):
        rng = random.Random(seed)
        for _ in range(CALLS_PER_WORKER):
            yield (
                rng.choice(operations),
                Call(rng.choice(CONSTRAINTS), rng.choice(PROMPTS), rng.randrange(3)),
            )

    @contextlib.contextmanager
    def verify_results(self, call):
        texts = []
        try:
            yield texts
        except constrain.UnsupportedModel:
            assert self.model.is_closed
            self.rejected_calls.append(call)
        assert texts == [generate_unbatched(call)] * len(texts)
        self.compared_texts += texts

    def run_thread(self, seed):
        operations = [run_generate, run_stream, run_batch, abandon_stream, cancel_stream]
        for operation, call in self.sample_calls(operations, seed):
            with self.verify_results(call) as texts:
                texts += operation(self.model, call)

    async def run_task(self, seed):
        for operation, call in self.sample_calls(
            [run_agenerate, run_astream, run_async_batch, cancel_task], seed
        ):
            with self.verify_results(call) as texts:
                texts += await operation(self.model, call)

    def run(self, seed):
        async def run_tasks():
            await asyncio.gather(
                *(self.run_task(f"task {seed} {index}") for index in range(TASK_COUNT))
            )

        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            thread_results = pool.map(
                self.run_thread, [f"thread {seed} {index}" for index in range(THREAD_COUNT)]
            )
            asyncio.run(run_tasks())
            list(thread_results)


@pytest.fixture(autouse=True)
def short_switch_interval():
    previous_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(previous_interval)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))]
)
@pytest.mark.parametrize("should_close", [False, True])
@pytest.mark.parametrize(
    "cache_options", [{}, {"cell_count": 400, "can_rewind": False}], ids=["unlimited", "small"]
)
@pytest.mark.slow
def test_concurrent_results_match_unbatched_results(
    seed, should_close, cache_options, ignore_early_close
):
    model = ScriptedModel(**cache_options)
    if should_close:
        pass_counter = itertools.count()
        closing_pass_index = random.Random(seed).randrange(40, 70)
        model.forward_pass_hook = lambda feeds: (
            next(pass_counter) == closing_pass_index and model.close()
        )
    runner = StressRunner(model)
    runner.run(seed)
    assert runner.compared_texts and model.peak_batch_size > 1
    assert bool(runner.rejected_calls) == should_close
    # A final call waits for any step that a cancelled task has left running.
    with contextlib.suppress(constrain.UnsupportedModel):
        constrain.generate(model, CONSTRAINTS[0], "a")
    assert not model.session.is_open
