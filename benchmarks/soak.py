"""Soak test of concurrent calls on one tiny model, for incorrect results and memory growth.

python benchmarks/soak.py [--calls N]
"""

import argparse
import asyncio
import itertools
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

import constrain

THREAD_COUNT = 8
TASK_COUNT = 8
REPORT_COUNT = 10
GENERATION_OPTIONS = {"temperature": 0, "max_tokens": 24}
LENIENT_OPTIONS = {"on_spoiled": "keep", "on_budget": "close"}
"""The weights are random, so only the validity of an output is meaningful."""
NEAR_TIE_MARGIN = 0.02
"""In log probability. Batching changes rounding, which can swap two tokens within this margin."""
CONSTRAINTS = [
    constrain.regex("[a-z]{4}"),
    constrain.regex("[0-9]-fixed-[A-Z]{2}"),
    constrain.choice(["yes", "no", "maybe"]),
    constrain.json_schema({"type": "array", "items": {"type": "boolean"}, "maxItems": 2}),
]
PROMPTS = [
    f"{prefix} {index}" for prefix in ("a", "a longer start that many share") for index in range(25)
]


class Call(NamedTuple):
    constraint: constrain.Constraint
    prompt: str


def load_tiny_model():
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support import tiny_models

    with tempfile.TemporaryDirectory() as directory:
        os.environ["CONSTRAIN_CACHE"] = directory
        tiny_models.save_sentencepiece_llama(directory)
        return constrain.load(f"{directory}:F32", n_ctx=512, n_threads=1)


class SoakTest:
    """A test that compares the outputs of concurrent calls with those of sequential calls."""

    def __init__(self, llm, call_count):
        self.llm = llm
        self.call_count = call_count
        self.call_counter = itertools.count(1)
        self.outcome_counts = Counter()
        self.lock = threading.Lock()
        self.start_time = time.perf_counter()
        calls = itertools.starmap(Call, itertools.product(CONSTRAINTS, PROMPTS))
        self.expected_texts = {call: self.run_generate(call) for call in calls}
        self.near_tie_calls = set(filter(self.has_near_tie, self.expected_texts))

    def has_near_tie(self, call):
        """Return True if two allowed tokens are within `NEAR_TIE_MARGIN` at any step of `call`."""
        generation = constrain.generate(
            self.llm, *call, logprobs=self.llm.n_vocab(), **GENERATION_OPTIONS, **LENIENT_OPTIONS
        )
        cursor = constrain.Cursor(call.constraint, self.vocabulary)
        for token in generation.tokens:
            allowed_logprobs = [
                candidate.logprob for candidate in token.top if cursor.allows(candidate.id)
            ]
            if (
                len(allowed_logprobs) > 1
                and allowed_logprobs[0] - allowed_logprobs[1] < NEAR_TIE_MARGIN
            ):
                return True
            cursor.advance(token.id)
        return False

    @property
    def vocabulary(self):
        with constrain.activate(self.llm, CONSTRAINTS[0]) as activation:
            return activation.cursor().vocabulary

    def run_generate(self, call):
        return constrain.generate(self.llm, *call, **GENERATION_OPTIONS, **LENIENT_OPTIONS).text

    def run_stream(self, call):
        return "".join(
            chunk.text
            for chunk in constrain.stream(self.llm, *call, **GENERATION_OPTIONS, **LENIENT_OPTIONS)
        )

    def run_activation(self, call):
        with constrain.activate(self.llm, call.constraint, **LENIENT_OPTIONS):
            return self.llm(call.prompt, **GENERATION_OPTIONS)["choices"][0]["text"]

    def run_activation_stream(self, call):
        with constrain.activate(self.llm, call.constraint, **LENIENT_OPTIONS):
            chunks = self.llm(call.prompt, stream=True, **GENERATION_OPTIONS)
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    def abandon_stream(self, call):
        next(constrain.stream(self.llm, *call, **GENERATION_OPTIONS, **LENIENT_OPTIONS))

    async def run_agenerate(self, call):
        return (
            await constrain.agenerate(self.llm, *call, **GENERATION_OPTIONS, **LENIENT_OPTIONS)
        ).text

    async def run_astream(self, call):
        return "".join(
            [
                chunk.text
                async for chunk in constrain.astream(
                    self.llm, *call, **GENERATION_OPTIONS, **LENIENT_OPTIONS
                )
            ]
        )

    async def cancel_task(self, call):
        task = asyncio.create_task(self.run_agenerate(call))
        await asyncio.sleep(0.01)
        task.cancel()

    def iterate_calls(self, method_weights, seed):
        """Yield random (method, call) pairs until all workers together reach `call_count`."""
        rng = random.Random(seed)
        calls = list(self.expected_texts)
        while (call_number := next(self.call_counter)) <= self.call_count:
            if call_number % (self.call_count // REPORT_COUNT) == 0:
                megabytes = psutil.Process().memory_info().rss >> 20
                seconds = time.perf_counter() - self.start_time
                print(f"{call_number} calls: {megabytes} MB, {seconds:.0f} s", flush=True)
            yield (
                rng.choices(list(method_weights), list(method_weights.values()))[0],
                rng.choice(calls),
            )

    def record_outcome(self, call, text):
        if text is None:
            outcome = "cancelled"
        elif text == self.expected_texts[call]:
            outcome = "matches the sequential call"
        else:
            call.constraint.parse(text)
            outcome = "differs at a near tie" if call in self.near_tie_calls else "MISMATCH"
        with self.lock:
            self.outcome_counts[outcome] += 1

    def run_thread(self, seed):
        method_weights = {
            self.run_generate: 4,
            self.run_stream: 4,
            self.run_activation: 4,
            self.run_activation_stream: 4,
        }
        for method, call in self.iterate_calls(method_weights | {self.abandon_stream: 1}, seed):
            self.record_outcome(call, method(call))

    async def run_task(self, seed):
        for method, call in self.iterate_calls(
            {self.run_agenerate: 8, self.run_astream: 8, self.cancel_task: 1}, seed
        ):
            self.record_outcome(call, await method(call))

    def run_test(self):
        async def run_tasks():
            await asyncio.gather(
                *map(self.run_task, range(THREAD_COUNT, THREAD_COUNT + TASK_COUNT))
            )

        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            thread_results = pool.map(self.run_thread, range(THREAD_COUNT))
            asyncio.run(run_tasks())
            list(thread_results)
        print(
            f"{len(self.near_tie_calls)} of {len(self.expected_texts)} distinct calls "
            "have a near tie"
        )
        print(dict(self.outcome_counts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=100_000)
    SoakTest(load_tiny_model(), parser.parse_args().calls).run_test()
