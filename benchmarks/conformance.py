"""Measures each engine's coverage of real-world JSON Schemas, and its latency per token.

    python benchmarks/conformance.py DIR

DIR contains schemas/maskbench.jsonl.xz, schemas/test-suite.jsonl.xz and
vocab/ggml-vocab-llama-bpe.gguf. See docs/benchmarks.md for the method.
"""

import argparse
import functools
import json
import logging
import lzma
import signal
import time
import warnings
from collections import Counter
from pathlib import Path

import llama_cpp
import numpy as np

import constrain
import peers

MAX_TOKENS = 256
DATASET_NAMES = ("maskbench", "test-suite")


class SchemaTimeout(BaseException):
    """A per-schema timeout. Not an `Exception`, because lm-format-enforcer would catch that."""


def raise_timeout(*_):
    raise SchemaTimeout


class ConstrainEngine:
    def __init__(self, llm, **options):
        self.llm, self.options = llm, options

    def create_processor_factory(self, schema, max_tokens=None):
        constraint = constrain.json_schema(schema, extra_keys=True, **self.options)
        return lambda: constrain.logits_processor(
            self.llm, constraint, max_tokens, on_budget="close"
        )


ENGINES = {
    "constrain": ConstrainEngine,
    "constrain-any-order": functools.partial(ConstrainEngine, key_order="any"),
    "llguidance": peers.LlguidanceEngine,
    "llguidance-lenient": functools.partial(
        peers.LlguidanceEngine, lenient=True, coerce_one_of=True
    ),
    "lmfe": peers.FormatEnforcerEngine,
}


def read_cases(directory, name, stride):
    with lzma.open(directory / "schemas" / f"{name}.jsonl.xz", "rt", encoding="utf-8") as lines:
        yield from (json.loads(line) for index, line in enumerate(lines) if index % stride == 0)


class ConformanceBenchmark:
    def __init__(self, directory):
        self.llm = llama_cpp.Llama(
            str(directory / "vocab" / "ggml-vocab-llama-bpe.gguf"), vocab_only=True, verbose=False
        )
        self.vocabulary_size, self.end_token = self.llm.n_vocab(), self.llm.token_eos()
        self.end_tokens = set(peers.get_end_tokens(self.llm))
        self.pieces = peers.get_token_pieces(self.llm)
        self.noise = (
            np.random.default_rng(0).standard_normal(4 * self.vocabulary_size, np.float32) * 3
        )

    def sample_random_logits(self, rng):
        start = rng.integers(3 * self.vocabulary_size)
        return self.noise[start : start + self.vocabulary_size].copy()

    def is_instance_accepted(self, processor, instance, step_seconds):
        """Return True if `processor` allows every token of `instance`, and then the end token.

        The duration of each call of `processor` is appended to `step_seconds`.
        """
        text = json.dumps(instance, ensure_ascii=False).encode(errors="surrogatepass")
        tokens = np.array([0, *self.llm.tokenize(text, add_bos=False), self.end_token], np.intc)
        for step in range(1, len(tokens)):
            logits = self.noise[: self.vocabulary_size].copy()
            logits[tokens[step]] = 20
            start_time = time.perf_counter()
            try:
                logits = processor(tokens[:step], logits)
            except constrain.GenerationFailed:
                return False
            step_seconds.append(time.perf_counter() - start_time)
            if logits[tokens[step]] == -np.inf:
                return False
        return True

    def evaluate_case(self, engine, case, step_seconds):
        """Return the outcome of running the valid and invalid instances of `case` on `engine`."""
        create_processor = engine.create_processor_factory(case["schema"])
        create_processor()
        actual = [
            self.is_instance_accepted(create_processor(), test["data"], step_seconds)
            for test in case["tests"]
        ]
        expected = [test["valid"] for test in case["tests"]]
        if any(
            is_accepted and not is_valid
            for is_accepted, is_valid in zip(actual, expected, strict=True)
        ):
            return "allows invalid"
        return "passes" if actual == expected else "blocks valid"

    def run_random_walk(self, engine, case, seed):
        """Decode greedily from random logits, and return the validity of the output."""
        processor, rng, tokens = (
            engine.create_processor_factory(case["schema"], MAX_TOKENS)(),
            np.random.default_rng(seed),
            [0],
        )
        while len(tokens) <= MAX_TOKENS and tokens[-1] not in self.end_tokens:
            tokens.append(
                int(processor(np.array(tokens, np.intc), self.sample_random_logits(rng)).argmax())
            )
        text = b"".join(self.pieces[token] for token in tokens[1:] if token not in self.end_tokens)
        try:
            constrain.json_schema(case["schema"], extra_keys=True).parse(text.decode())
        except constrain.ConstrainError, UnicodeDecodeError:
            return "invalid, silently"
        return "valid"


def call_with_timeout(timeout_seconds, error_outcome, function, *args):
    """Return `function(*args)`, "timed out" on a timeout, or `error_outcome` on an exception."""
    signal.alarm(timeout_seconds)
    try:
        return function(*args)
    except SchemaTimeout:
        return "timed out"
    except Exception:
        return error_outcome
    finally:
        signal.alarm(0)


def print_counts(label, counts):
    total = counts.total()
    summary = ", ".join(
        f"{outcome} {count} ({count / total:.1%})" for outcome, count in counts.most_common()
    )
    print(f"{label}, {total} schemas: {summary}", flush=True)


def has_short_instance(case):
    texts = (
        json.dumps(test["data"], ensure_ascii=False) for test in case["tests"] if test["valid"]
    )
    return any(len(text) < 400 for text in texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument(
        "--parts", nargs="+", choices=[*DATASET_NAMES, "random"], default=[*DATASET_NAMES, "random"]
    )
    parser.add_argument("--every", type=int, default=1, help="run every Nth schema")
    parser.add_argument(
        "--seconds", type=int, default=120, dest="timeout_seconds", help="timeout per schema"
    )
    parser.add_argument(
        "--verbose", action="store_true", help="print the ID of each failing schema"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    signal.signal(signal.SIGALRM, raise_timeout)
    benchmark = ConformanceBenchmark(args.directory)
    engines = {name: ENGINES[name](benchmark.llm) for name in args.engines}
    for part in args.parts:
        counts = {name: Counter() for name in engines}
        step_seconds = {name: [] for name in engines}
        cases = read_cases(args.directory, "maskbench" if part == "random" else part, args.every)
        # Interleave the engines per schema, so that they run under the same machine load.
        for seed, case in enumerate(
            filter(has_short_instance, cases) if part == "random" else cases
        ):
            for name, engine in engines.items():
                if part == "random":
                    outcome = call_with_timeout(
                        args.timeout_seconds,
                        "raises",
                        benchmark.run_random_walk,
                        engine,
                        case,
                        seed,
                    )
                else:
                    outcome = call_with_timeout(
                        args.timeout_seconds,
                        "rejected",
                        benchmark.evaluate_case,
                        engine,
                        case,
                        step_seconds[name],
                    )
                counts[name][outcome] += 1
                if (
                    args.verbose
                    and name.startswith("constrain")
                    and outcome not in ("passes", "valid")
                ):
                    print(f"  {case['id']}, {name}: {outcome}", flush=True)
        for name in engines:
            print_counts(f"{part}, {name}", counts[name])
            if step_seconds[name]:
                median, p99 = np.percentile(step_seconds[name], [50, 99]) * 1e6
                print(
                    f"  processor time per token: median {median:.0f} us, p99 {p99:.0f} us",
                    flush=True,
                )


if __name__ == "__main__":
    main()
