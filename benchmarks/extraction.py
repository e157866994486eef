"""Scores `constrain.extract` on labelled datasets, against a baseline prompt with the raw schema.

    python benchmarks/extraction.py DIR [--sets NAME ...] [--records N] [--examples N] ...

Each dataset is a subdirectory of DIR with `schema.json` and `records.jsonl`.
See docs/benchmarks.md.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from pathlib import Path

import constrain
import llama_server
from scoring import compute_fact_f1, is_correct

BASELINE_PROMPT = "Extract the information in this text as JSON that follows this schema.\n\n"


def run_extract(llm, schema, texts, examples):
    return [record.to_dict() for record in constrain.extract(llm, schema, texts, examples=examples)]


def run_baseline(llm, schema, texts, _):
    prompt_prefix = f"{BASELINE_PROMPT}{json.dumps(schema, ensure_ascii=False)}\n\nText:\n"
    chats = [[{"role": "user", "content": prompt_prefix + text}] for text in texts]
    options = {"temperature": 0, "thinking": False, "max_tokens": 1024, "on_spoiled": "keep"}
    generations = constrain.generate_many(llm, schema, chats, show_constraint=False, **options)
    return [{"value": generation.value} for generation in generations]


METHODS = {"extract": run_extract, "baseline": run_baseline}


def read_text(row, directory):
    """Return the `text` of `row` or, if it has none, the text of the file that its `id` names."""
    return (
        row["text"] if "text" in row else constrain.read_document(directory / "files" / row["id"])
    )


def count_warnings(records, rows, counts):
    """Update `counts` with the warning statistics of `records`, whose labels are in `rows`.

    The keys are `(has_warning, is_incorrect)` for fields, and `("correct", is_ok)` for fully
    correct records.
    """
    for record, row in zip(records, rows, strict=True):
        value = record["value"] or {}
        flagged_fields = {pointer.split("/")[1] for pointer in record.get("doubts", {}) if pointer}
        incorrect_fields = {
            name
            for name, expected_value in row["expected"].items()
            if not is_correct(value.get(name), expected_value)
        }
        counts.update(
            (name in flagged_fields, name in incorrect_fields) for name in row["expected"]
        )
        if not incorrect_fields:
            counts["correct", record["status"] == "ok"] += 1


def print_warning_counts(counts):
    for name, is_incorrect in (("incorrect", True), ("correct", False)):
        warning_count = counts[True, is_incorrect]
        print(
            f"{name} fields with a warning: "
            f"{warning_count} of {warning_count + counts[False, is_incorrect]}"
        )
    ok_count = counts["correct", True]
    print(
        f"fully correct records with status ok: {ok_count} of {ok_count + counts['correct', False]}"
    )


def score_dataset(llm, args, method, directory, warning_counts):
    """Run `method` on the dataset in `directory`, and print and return its F1 score."""
    all_rows = list(map(json.loads, (directory / "records.jsonl").read_text().splitlines()))
    rows = (all_rows if args.tuning else all_rows[::-1])[args.skip : args.skip + args.records]
    example_rows = [row for row in all_rows if row not in rows][: args.examples]
    examples = [(read_text(row, directory), row["expected"]) for row in example_rows]
    texts = [read_text(row, directory) for row in rows]
    schema = json.loads((directory / "schema.json").read_text())

    start_time = time.process_time()
    records = METHODS[method](llm, schema, texts, examples)
    seconds = (time.process_time() - start_time) / len(rows)
    f1 = compute_fact_f1([record["value"] for record in records], [row["expected"] for row in rows])
    print(
        f"{method} {directory.name}: F1 {f1:.3f}, {seconds:.1f} CPU seconds per record", flush=True
    )
    if method == "extract":
        count_warnings(records, rows, warning_counts)
    for record, row in zip(records, rows, strict=True) if args.log else ():
        print(json.dumps(record | row | {"set": directory.name}), file=args.log, flush=True)
    return f1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("directory", type=Path)
    add("--sets", nargs="+", help="default: all")
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    add("--records", type=int, default=16, help="records from the end of each dataset")
    add("--examples", type=int, default=0, help="examples from the start of each dataset")
    add("--tuning", action="store_true", help="use the first records instead of the last")
    add("--skip", type=int, default=0, metavar="RECORDS", help="number of records to skip")
    add("--model", default=constrain.EXTRACTION_MODEL)
    add("--log", type=argparse.FileType("a"), help="append each record to this file")
    llama_server.add_server_argument(parser)
    args = parser.parse_args()
    dataset_names = sorted(path.parent.name for path in args.directory.glob("*/schema.json"))
    llm = llama_server.load_model_or_client(args, args.model)
    warning_counts = Counter()
    for method in args.methods:
        scores = [
            score_dataset(llm, args, method, args.directory / name, warning_counts)
            for name in args.sets or dataset_names
        ]
        print(f"{method}: mean F1 {statistics.mean(scores):.3f}", flush=True)
    if warning_counts:
        print_warning_counts(warning_counts)


if __name__ == "__main__":
    main()
