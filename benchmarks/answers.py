"""Counts the correct, incorrect and raised outcomes of short questions under constraints.

    python benchmarks/answers.py [--models M ...] [--split tuning] [--output F] [--baseline F]

It uses only the public API of release 0.4.0, so PYTHONPATH can select a checkout of that release
to produce the file for --baseline. See docs/benchmarks.md for the method.
"""

import argparse
import contextlib
import json
import re
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import constrain
import llama_server
from questions import KINDS, SPLITS, Question, load_questions
from restaurants import MEDIUM_MODEL

MODELS = [MEDIUM_MODEL, "ibm-granite/granite-4.0-350m", constrain.EXTRACTION_MODEL]
MAX_CONCURRENT_CALLS = 16
MAX_FREE_ANSWER_TOKENS = 1024
ARITHMETIC_PROBLEM_COUNT = 24
OUTCOMES = ("correct", "incorrect", "raised")
ROW_FORMAT = "  {:<26}{:>9}{:>11}{:>8}{:>7}{:>13}"


class ArithmeticQuestion(Question):
    """A word problem. With `constraint=None`, the last paragraph must contain `expected`."""

    @property
    def group(self):
        return self.kind

    def is_correct(self, value):
        if self.constraint is not None:
            return value == self.expected
        last_paragraph = value.strip().split("\n\n")[-1].replace(",", "")
        return self.expected in map(float, re.findall(r"\d+(?:\.\d+)?", last_paragraph))


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def select_questions(args):
    if args.arithmetic is None:
        # The questions are grouped by kind, so a stride samples the kinds proportionally.
        return load_questions(args.split, args.kinds)[:: args.every]
    problems = read_json_lines(args.arithmetic / "arithmetic" / "records.jsonl")
    count = ARITHMETIC_PROBLEM_COUNT
    problems = problems[-count:] if args.split == "tuning" else problems[:count]
    return [
        ArithmeticQuestion(kind, "en", problem["text"], constraint, problem["expected"])
        for kind, constraint in (("arithmetic, free answer", None), ("arithmetic, int", int))
        for problem in problems[:: args.every]
    ]


def generate_answer(llm, question, interface, options):
    messages = [{"role": "user", "content": question.prompt}]
    if question.constraint is None:
        return constrain.generate(
            llm, None, messages, temperature=0, max_tokens=MAX_FREE_ANSWER_TOKENS, **options
        )
    if interface == "generate":
        return constrain.generate(llm, question.constraint, messages, temperature=0, **options)
    with constrain.activate(llm, question.constraint, **options) as activation:
        llm.create_chat_completion(messages, temperature=0)
    return activation.results[0]


def evaluate_question(llm, model, question, interface):
    """Return the record of one call. Its `tokens` is None if an error has no `generation`."""
    options = {"thinking": False} if "SmolLM3" in model else {}
    try:
        generation = generate_answer(llm, question, interface, options)
    except constrain.InvalidOption, constrain.UnsupportedModel, constrain.BackEndFailed:
        # A configuration or backend failure must not count as a rejected answer.
        raise
    except constrain.ConstrainError as error:
        generation = getattr(error, "generation", None)
        result = {"outcome": "raised", "error": f"{type(error).__name__}: {error}"}
    else:
        value = generation.text if question.constraint is None else generation.value
        outcome = "correct" if question.is_correct(value) else "incorrect"
        result = {"outcome": outcome, "value": value}
    return {
        "model": model,
        "interface": interface,
        "kind": question.kind,
        "prompt": question.prompt,
        "expected": question.expected,
        **result,
        "free_answer": generation and generation.free_answer,
        # generated_token_count includes the tokens of the free answer.
        "tokens": generation and generation.generated_token_count,
    }


def get_key(question):
    return question.kind, question.prompt


def read_records(path, model, interface):
    """Return the records of `model` and `interface` in `path`, by kind and prompt."""
    if path is None or not path.exists():
        return {}
    return {
        (record["kind"], record["prompt"]): record
        for record in read_json_lines(path)
        if (record["model"], record["interface"]) == (model, interface)
    }


def run_questions(llm, model, questions, args):
    """Return the records by kind and prompt, and append each to `args.output` on completion."""
    records = {}
    with contextlib.ExitStack() as stack:
        output = args.output and stack.enter_context(args.output.open("a", encoding="utf-8"))
        executor = ThreadPoolExecutor(MAX_CONCURRENT_CALLS)
        stack.callback(executor.shutdown, cancel_futures=True)
        futures = {
            executor.submit(evaluate_question, llm, model, question, args.interface): question
            for question in questions
        }
        for future in as_completed(futures):
            record = records[get_key(futures[future])] = future.result()
            if output:
                print(json.dumps(record, ensure_ascii=False, default=str), file=output, flush=True)
    return records


def print_row(label, records):
    counts = Counter(record["outcome"] for record in records)
    token_counts = [record["tokens"] for record in records if record["tokens"] is not None]
    mean_tokens = f"{statistics.mean(token_counts):.1f}" if token_counts else "-"
    row = ROW_FORMAT.format(label, *(counts[name] for name in OUTCOMES), len(records), mean_tokens)
    missing_count = len(records) - len(token_counts)
    print(f"{row}  ({missing_count} without a token count)" if missing_count else row)


def print_table(questions, records, baseline_records):
    print(ROW_FORMAT.format("", *OUTCOMES, "total", "mean tokens"))
    for group in dict.fromkeys(question.group for question in questions):
        keys = [get_key(question) for question in questions if question.group == group]
        print_row(group, [records[key] for key in keys])
        if baseline_records is not None:
            common_keys = [key for key in keys if key in baseline_records]
            if 0 < len(common_keys) < len(keys):
                print_row("  subset in baseline", [records[key] for key in common_keys])
            print_row("  baseline", [baseline_records[key] for key in common_keys])
    if any(question.must_raise for question in questions):
        print("  For unanswerable and inexpressible questions, the expected outcome is raised.")


def print_mistakes(questions, records):
    for question in questions:
        record = records[get_key(question)]
        if record["outcome"] != ("raised" if question.must_raise else "correct"):
            print(f"  {record['outcome']} ({question.kind}): {question.prompt}")
            for name in ("expected", "value", "error", "free_answer"):
                if record.get(name) is not None:
                    print(f"    {name}: {record[name]!r:.300}")


def benchmark_model(model, questions, args):
    print(model, flush=True)
    records = read_records(args.output, model, args.interface)
    pending = [question for question in questions if get_key(question) not in records]
    elapsed_seconds = 0.0
    if pending:
        thread_options = dict.fromkeys(("n_threads", "n_threads_batch"), args.threads)
        llm = llama_server.load_model_or_client(
            args, model, n_ctx=8192, **(thread_options if args.threads else {})
        )
        start_time = time.perf_counter()
        records |= run_questions(llm, model, pending, args)
        elapsed_seconds = time.perf_counter() - start_time
    if args.mistakes:
        print_mistakes(questions, records)
    baseline_records = args.baseline and read_records(args.baseline, model, args.interface)
    print_table(questions, records, baseline_records)
    print(f"  wall time: {elapsed_seconds:.1f} s for {len(pending)} new calls", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS)
    add("--split", choices=SPLITS, default="reported")
    add("--kinds", nargs="+", choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    add("--every", type=int, default=1, metavar="N", help="run every Nth question")
    add("--interface", choices=("generate", "activate"), default="generate")
    add("--threads", type=int, help="llama.cpp's n_threads and n_threads_batch")
    add("--mistakes", action="store_true", help="print each unexpected outcome")
    add("--output", type=Path, metavar="FILE", help="append JSON lines; skip questions in FILE")
    add("--baseline", type=Path, metavar="FILE", help="the --output file of another release")
    add("--arithmetic", type=Path, metavar="DIR", help="run DIR/arithmetic/records.jsonl instead")
    llama_server.add_server_argument(parser)
    args = parser.parse_args()
    if args.every < 1:
        parser.error(f"--every must be at least 1, not {args.every}")
    if args.baseline and not args.baseline.is_file():
        parser.error(f"--baseline {args.baseline} is not a file")
    if args.server and args.interface == "activate":
        parser.error("--server requires --interface generate")
    return args


def main():
    args = parse_arguments()
    questions = select_questions(args)
    for model in args.models:
        benchmark_model(model, questions, args)


if __name__ == "__main__":
    main()
