"""Measures the time to first text of concurrent streams, and the cost of batching long rows.

    python benchmarks/concurrency.py DIR streams [--model M] [--rounds N]
    python benchmarks/concurrency.py DIR long-rows [--model M] [--rounds N] [--records N]

DIR contains restaurants/, receipts/ and contracts/. See docs/benchmarks.md.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import constrain
from restaurants import MEDIUM_MODEL, RestaurantDataset

THREAD_COUNT = 16
GENERATION_OPTIONS = {"max_tokens": 200, "temperature": 0}
NO_RETRY_OPTIONS = {"max_tokens": 200, "retries": 0}
"""Retries of a few outputs with repetition would dominate the time at any batch size."""
MAX_CONTRACT_CHARACTERS = 2500


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def print_summary(name, measurements):
    low, high = min(measurements), max(measurements)
    print(f"{name}: {statistics.median(measurements):.2f} ({low:.2f} to {high:.2f})", flush=True)


class StreamBenchmark:
    def __init__(self, llm, schema):
        self.llm = llm
        self.schema = schema

    def measure_first_text_fraction(self, prompts):
        """Return the maximum time to first text, as a fraction of the time to finish `prompts`."""

        def get_first_text_time(prompt):
            with constrain.activate(self.llm, self.schema, on_spoiled="keep"):
                chunks = self.llm(prompt, stream=True, **GENERATION_OPTIONS)
                timestamps = [
                    time.perf_counter() for chunk in chunks if chunk["choices"][0]["text"]
                ]
            return timestamps[0]

        start_time = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            latest_first_text_time = max(pool.map(get_first_text_time, prompts))
        return (latest_first_text_time - start_time) / (time.perf_counter() - start_time)


def benchmark_streams(args):
    llm = constrain.load(args.model)
    dataset = RestaurantDataset(args.directory)
    prompts = [dataset.render_prompt(llm, row) for row in dataset.rows]
    benchmark = StreamBenchmark(llm, dataset.schema)
    benchmark.measure_first_text_fraction(prompts[-2:])
    fractions = [
        benchmark.measure_first_text_fraction(prompts[round_index * THREAD_COUNT :][:THREAD_COUNT])
        for round_index in range(args.rounds)
    ]
    print_summary(
        f"maximum time to first text of {THREAD_COUNT} streams, as a fraction of the total",
        fractions,
    )


def benchmark_long_rows(args):
    for name, max_length in (("receipts", None), ("contracts", MAX_CONTRACT_CHARACTERS)):
        schema = json.loads((args.directory / name / "schema.json").read_bytes())
        lines = (args.directory / name / "records.jsonl").read_bytes().splitlines()
        texts = [json.loads(line)["text"][:max_length] for line in lines]
        ratios = []
        for round_index in range(args.rounds):
            round_texts = texts[round_index * args.records :][: args.records]
            seconds = {}
            for batch_size in (16, 2)[:: -1 if round_index % 2 else 1]:
                # Reload the model, so that neither batch size benefits from the other's KV cache.
                llm = constrain.load(args.model)
                records = constrain.extract(
                    llm, schema, round_texts, batch_size=batch_size, **NO_RETRY_OPTIONS
                )
                seconds[batch_size] = measure_seconds(list, records)
            print(name, {size: round(elapsed, 1) for size, elapsed in seconds.items()}, flush=True)
            ratios.append(seconds[16] / seconds[2])
        print_summary(f"{name}, time at batch size 16 relative to batch size 2", ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("benchmark", choices=["streams", "long-rows"])
    parser.add_argument("--model", default=MEDIUM_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--records", type=int, default=32, help="records per round")
    parsed_args = parser.parse_args()
    {"streams": benchmark_streams, "long-rows": benchmark_long_rows}[parsed_args.benchmark](
        parsed_args
    )
