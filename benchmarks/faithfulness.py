"""Measures the true and false positive rates of `SpoiledValue` with default settings.

    python benchmarks/faithfulness.py DIR [--model M] [--rounds N] [--restaurants N] [--receipts N]

DIR contains restaurants/ and receipts/. See docs/benchmarks.md for the method.
"""

import argparse
import functools
import json
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import constrain
import everyday
import llama_server
from restaurants import MEDIUM_MODEL

EXAMPLE_COUNTS = {"restaurants": 2, "receipts": 1}
MAX_CONCURRENT_CALLS = 8


class GenerationOutcome(NamedTuple):
    value: Any
    """The constrained value, even if the call raised `SpoiledValue`. None after `OutOfTokens`."""
    distortions: dict[str, str]
    """The reason for each JSON Pointer that `SpoiledValue` reported."""


class Trial(NamedTuple):
    label: str
    """The ground truth: "correct" or "distorted"."""
    raised: bool
    details: dict[str, Any]


def generate_outcome(llm, constraint, messages, max_tokens):
    try:
        generation = constrain.generate(
            llm, constraint, messages, temperature=0, max_tokens=max_tokens
        )
    except constrain.SpoiledValue as error:
        value = error.generation.value
        # A server's output that violates a limit is not masked, so it has text but no valid value.
        value = json.loads(error.text) if value is None else value
        return GenerationOutcome(
            value, {distortion.pointer: distortion.reason for distortion in error.spoils}
        )
    except constrain.OutOfTokens:
        return GenerationOutcome(None, {})
    return GenerationOutcome(generation.value, {})


def is_correct(value, expected):
    """Compare ignoring case and punctuation, except for a number's sign and decimal point."""

    def normalize_value(item):
        return re.findall(r"(?<!\w)-(?=\d)|(?<=\d)\.(?=\d)|[^\W_]", str(item).casefold())

    return normalize_value(value) == normalize_value(expected)


def evaluate_case(llm, name, case):
    """Return the trials of `case`. There are none if the model cannot answer it correctly."""
    messages = [{"role": "user", "content": case.prompt}]
    compatible_outcome = generate_outcome(llm, case.compatible_constraint, messages, max_tokens=60)
    if not is_correct(compatible_outcome.value, case.answer):
        return []
    details = {"case": name, "answer": case.answer}
    trials = [
        Trial(
            "correct", bool(compatible_outcome.distortions), details | compatible_outcome._asdict()
        )
    ]
    if case.conflicting_constraint is not None:
        conflicting_outcome = generate_outcome(
            llm, case.conflicting_constraint, messages, max_tokens=60
        )
        if conflicting_outcome.distortions or (
            conflicting_outcome.value is not None
            and not is_correct(conflicting_outcome.value, case.answer)
        ):
            trials.append(
                Trial(
                    "distorted",
                    bool(conflicting_outcome.distortions),
                    details | conflicting_outcome._asdict(),
                )
            )
    return trials


def build_conflicting_schema(field_schema, expected_value, rng):
    """Return `field_schema` restricted to exclude `expected_value`, or None if unsupported."""
    if not isinstance(expected_value, str) or "enum" in field_schema:
        return None
    characters = re.findall(r"\w", expected_value)
    if len(characters) < 2:
        return None
    restrictions = [
        {"maxLength": rng.randrange(1, len(expected_value))},
        {"pattern": f"^[^{rng.choice(characters)}]*$"},
    ]
    if re.fullmatch(r"\d\d[/-]\d\d[/-]\d+", expected_value):
        restrictions.append({"format": "date"})
    return field_schema | rng.choice(restrictions)


class LabelledDataset:
    def __init__(self, directory, name):
        self.schema = json.loads((directory / name / "schema.json").read_bytes())
        lines = (directory / name / "records.jsonl").read_bytes().splitlines()
        rows = [json.loads(line) for line in lines]
        self.examples = rows[: EXAMPLE_COUNTS[name]]
        self.rows = rows[EXAMPLE_COUNTS[name] :]

    def build_messages(self, row):
        instruction = "Extract the details as JSON, and copy them as they are written."
        messages = [
            {"role": "system", "content": f"{instruction}\nSchema: {json.dumps(self.schema)}"}
        ]
        for example in self.examples:
            answer = json.dumps(example["expected"], ensure_ascii=False)
            messages.append({"role": "user", "content": example["text"]})
            messages.append({"role": "assistant", "content": answer})
        return [*messages, {"role": "user", "content": row["text"]}]

    def select_conflicting_fields(self, row):
        """Return conflicting schemas for about half of the fields, so most follow correct ones."""
        rng = random.Random(row["text"])
        fields = self.schema["properties"]
        selected_names = [name for name in fields if rng.random() < 0.5]
        schemas = {
            name: build_conflicting_schema(fields[name], row["expected"][name], rng)
            for name in selected_names
        }
        return {
            name: field_schema for name, field_schema in schemas.items() if field_schema is not None
        }

    def evaluate_row(self, llm, row):
        """Return a trial for each correct field of `row`, and for each that is then distorted."""
        expected = row["expected"]
        compatible_outcome = generate_outcome(
            llm, self.schema, self.build_messages(row), max_tokens=160
        )
        if compatible_outcome.value is None:
            return []
        correct_names = [
            name for name in expected if is_correct(compatible_outcome.value[name], expected[name])
        ]
        trials = [
            create_field_trial("correct", compatible_outcome, name, expected[name])
            for name in correct_names
        ]

        conflicting_fields = self.select_conflicting_fields(row)
        if not conflicting_fields.keys() & correct_names:
            return trials
        schema = self.schema | {"properties": self.schema["properties"] | conflicting_fields}
        conflicting_outcome = generate_outcome(
            llm, schema, self.build_messages(row), max_tokens=160
        )
        for name in conflicting_fields.keys() & correct_names if conflicting_outcome.value else ():
            if f"/{name}" in conflicting_outcome.distortions or not is_correct(
                conflicting_outcome.value[name], expected[name]
            ):
                trials.append(
                    create_field_trial("distorted", conflicting_outcome, name, expected[name])
                )
        return trials


def create_field_trial(label, outcome, name, answer):
    reason = outcome.distortions.get(f"/{name}")
    details = {"case": name, "answer": answer, "value": outcome.value[name], "reason": reason}
    return Trial(label, reason is not None, details)


def create_jobs(llm, args):
    jobs = {}
    for set_name, create_cases in everyday.CASE_FACTORIES.items():
        rounds = [
            create_cases(random.Random(args.seed + round_index))
            for round_index in range(args.rounds)
        ]
        cases = [named_case for cases in rounds for named_case in cases.items()]
        jobs[set_name] = [
            functools.partial(evaluate_case, llm, *named_case) for named_case in cases
        ]
    for name in EXAMPLE_COUNTS:
        dataset = LabelledDataset(args.directory, name)
        rows = dataset.rows[args.seed :][: getattr(args, name)]
        jobs[name] = [functools.partial(dataset.evaluate_row, llm, row) for row in rows]
    return jobs


def print_row(name, trials):
    totals = Counter(trial.label for trial in trials)
    raised_counts = Counter(trial.label for trial in trials if trial.raised)
    true_positives = f"{raised_counts['distorted']} of {totals['distorted']}"
    false_positives = f"{raised_counts['correct']} of {totals['correct']}"
    print(f"| {name} | {true_positives} | {false_positives} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default=MEDIUM_MODEL)
    parser.add_argument("--rounds", type=int, default=12, help="rounds of the cases in everyday.py")
    parser.add_argument("--restaurants", type=int, default=48)
    parser.add_argument("--receipts", type=int, default=12)
    parser.add_argument("--seed", type=int, default=100, help="lower seeds were used for tuning")
    parser.add_argument(
        "--mistakes", action="store_true", help="print each false positive or negative"
    )
    llama_server.add_server_argument(parser)
    args = parser.parse_args()
    llm = llama_server.load_model_or_client(args, args.model)
    all_trials = []
    print("| set | distorted values that raised | correct values that raised |\n|---|---|---|")
    for name, jobs in create_jobs(llm, args).items():
        with ThreadPoolExecutor(MAX_CONCURRENT_CALLS) as pool:
            trials = [
                trial for job_trials in pool.map(lambda job: job(), jobs) for trial in job_trials
            ]
        print_row(name, trials)
        all_trials += trials
        for trial in trials if args.mistakes else ():
            if trial.raised != (trial.label == "distorted"):
                print("   ", trial.label, trial.details)
    print_row("all", all_trials)


if __name__ == "__main__":
    main()
