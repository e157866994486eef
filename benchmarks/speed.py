"""Measures each method's throughput on the restaurants, relative to an llguidance logits processor.

    python benchmarks/speed.py DIR --llama-server PROGRAM [--json FILE]

DIR contains restaurants/records.jsonl and restaurants/schema.json. See docs/benchmarks.md.
"""

import argparse
import contextlib
import json
import statistics
import time
from pathlib import Path

import constrain
from methods import CALLER_COUNT, LlamaCppMethods, TransformersMethods
from restaurants import MEDIUM_MODEL, SMALL_MODEL, RestaurantDataset, count_correct_fields

BASELINE_METHOD = "llguidance"
TRANSFORMERS_METHODS = ["with_block", "generate", "generate_many"]
LLAMA_CPP_METHODS = [
    *TRANSFORMERS_METHODS,
    "prefill_limit",
    "threads",
    "constrain_serve",
    "llama_server",
]
OPTIONAL_METHODS = ["no_constraint", "llama_grammar", "lm_format_enforcer", "outlines"]
CONCURRENT_METHODS = ("threads", "constrain_serve", "llama_server")
COMPARISONS = [
    ("with_block", "prefill_limit"),
    ("generate", "prefill_limit"),
    ("generate_many", "prefill_limit"),
    ("threads", "llama_server"),
    ("constrain_serve", "llama_server"),
    ("constrain_serve", "generate_many"),
]


class SpeedBenchmark:
    """The methods of one backend, with their duration in each round and their accuracy."""

    def __init__(self, methods, dataset, method_names):
        self.methods = methods
        self.dataset = dataset
        self.method_names = list(dict.fromkeys([BASELINE_METHOD, *method_names]))
        self.runners = {
            name: getattr(methods, f"create_{name}_runner")() for name in self.method_names
        }
        self.seconds = {name: [] for name in self.method_names}
        self.correct_field_counts = dict.fromkeys(self.method_names, 0)
        self.record_count = 0

    def run_method(self, name, rows):
        """Return the elapsed seconds and the generated texts of the method `name` on `rows`."""
        prompts = [self.methods.render_prompt(self.dataset.build_messages(row)) for row in rows]
        start_time = time.perf_counter()
        texts = self.runners[name](prompts)
        elapsed = time.perf_counter() - start_time
        if name == BASELINE_METHOD:
            self.methods.baseline_answers = dict(zip(prompts, texts, strict=True))
        return elapsed, texts

    def warm_up(self):
        for name in self.method_names:
            # Warm up every slot, because llama-server caches the prompt per slot.
            self.run_method(
                name, self.dataset.rows[-CALLER_COUNT if name in CONCURRENT_METHODS else -2 :]
            )

    def run_rounds(self, round_count, records_per_round):
        self.warm_up()
        for round_index in range(round_count):
            rows = self.dataset.rows[
                round_index * records_per_round : (round_index + 1) * records_per_round
            ]
            self.record_count += len(rows)
            # The baseline runs first, because prefill_limit needs its answers. The order of the
            # other methods is reversed in every second round.
            for name in [BASELINE_METHOD, *self.method_names[1:][:: -1 if round_index % 2 else 1]]:
                elapsed, texts = self.run_method(name, rows)
                self.seconds[name].append(elapsed)
                self.correct_field_counts[name] += sum(
                    map(count_correct_fields, texts, (row["expected"] for row in rows), strict=True)
                )
            round_seconds = {name: round(times[-1], 1) for name, times in self.seconds.items()}
            print(f"round {round_index + 1}: {round_seconds}", flush=True)

    def compute_speedup(self, name, reference_name):
        """Return the median and range of the per-round speedup of `name` over `reference_name`."""
        pairs = zip(self.seconds[reference_name], self.seconds[name], strict=True)
        speedups = [
            reference_seconds / method_seconds for reference_seconds, method_seconds in pairs
        ]
        return {"median": statistics.median(speedups), "low": min(speedups), "high": max(speedups)}

    def report_results(self):
        """Print the results, and return each method's speedup over the baseline."""
        field_count = self.record_count * len(self.dataset.schema["properties"])
        for name in self.method_names:
            records_per_second = self.record_count / sum(self.seconds[name])
            print(
                f"{name:20} {format_speedup(self.compute_speedup(name, BASELINE_METHOD))}  "
                f"{records_per_second:.2f} records per second  "
                f"{self.correct_field_counts[name] / field_count:.1%} of fields correct"
            )
        for name, reference_name in COMPARISONS:
            if name in self.method_names and reference_name in self.method_names:
                print(
                    f"{name} relative to {reference_name}: "
                    f"{format_speedup(self.compute_speedup(name, reference_name))}",
                    flush=True,
                )
        return {name: self.compute_speedup(name, BASELINE_METHOD) for name in self.method_names}


def format_speedup(speedup):
    return "{median:.2f} ({low:.2f} to {high:.2f})".format(**speedup)


def benchmark_llama_cpp(args, dataset):
    method_names = args.methods or LLAMA_CPP_METHODS
    if "llama_server" in method_names and args.llama_server is None:
        raise SystemExit(
            "the method llama_server requires --llama-server PROGRAM; pass it, or set --methods"
        )
    with contextlib.ExitStack() as server_stack:
        methods = LlamaCppMethods(
            constrain.load(args.model), dataset.schema, server_stack, args.llama_server
        )
        benchmark = SpeedBenchmark(methods, dataset, method_names)
        benchmark.run_rounds(args.rounds, args.records)
    return benchmark.report_results()


def benchmark_transformers(args, dataset):
    pipeline = constrain.load(args.transformers_model, backend="transformers", dtype="float32")
    method_names = [
        name
        for name in args.methods or TRANSFORMERS_METHODS
        if hasattr(TransformersMethods, f"create_{name}_runner")
    ]
    benchmark = SpeedBenchmark(TransformersMethods(pipeline, dataset.schema), dataset, method_names)
    benchmark.run_rounds(args.rounds, args.transformers_records)
    return benchmark.report_results()


BACKENDS = {"llama.cpp": benchmark_llama_cpp, "transformers": benchmark_transformers}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("directory", type=Path)
    add("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    add("--model", default=MEDIUM_MODEL)
    add("--transformers-model", default=SMALL_MODEL.partition(":")[0])
    add(
        "--llama-server", type=Path, metavar="PROGRAM", help="a llama-server built for this machine"
    )
    add("--methods", nargs="+", choices=LLAMA_CPP_METHODS + OPTIONAL_METHODS)
    add("--rounds", type=int, default=3)
    add("--records", type=int, default=32, help="records per round on llama.cpp")
    add("--transformers-records", type=int, default=8, help="records per round on transformers")
    add("--json", type=Path, help="save the results to this file for chart.py")
    args = parser.parse_args()
    dataset = RestaurantDataset(args.directory)
    results = {}
    for name in args.backends:
        print(name, flush=True)
        results[name] = BACKENDS[name](args, dataset)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
