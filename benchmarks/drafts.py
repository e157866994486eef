"""Measures the speedup of each drafter on outputs that are mostly unconstrained strings.

python benchmarks/drafts.py DIR [--model M] [--draft-model M]
"""

import argparse
import statistics
import time
from pathlib import Path

import constrain
from restaurants import LARGE_MODEL, SMALL_MODEL, RestaurantDataset

SYSTEM_PROMPT = (
    "Give JSON: the venue's name, the text quoted in full, and a new one-sentence advert."
)
PROPERTIES = {name: {"type": "string", "maxLength": 200} for name in ("name", "quote", "advert")}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default=LARGE_MODEL)
    parser.add_argument("--draft-model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--records", type=int, default=2, help="records per round")
    args = parser.parse_args()
    llm, rows = constrain.load(args.model), RestaurantDataset(args.directory).rows
    drafters = {
        "none": None,
        "PromptLookup": constrain.PromptLookup(),
        "DraftModel": constrain.DraftModel(args.draft_model),
    }

    def generate_record(name, text):
        options = {"system_prompt": SYSTEM_PROMPT, "temperature": 0, "on_spoiled": "keep"}
        return constrain.generate(llm, SCHEMA, text, draft=drafters[name], **options)

    generate_record("DraftModel", rows[-1]["text"])
    seconds, results = ({name: [] for name in drafters} for _ in range(2))
    for round_index in range(args.rounds):
        round_rows = rows[round_index * args.records : (round_index + 1) * args.records]
        for name in list(drafters)[:: -1 if round_index % 2 else 1]:
            start_time = time.perf_counter()
            results[name] += [generate_record(name, row["text"]) for row in round_rows]
            seconds[name].append(time.perf_counter() - start_time)
    for name in list(drafters)[1:]:
        speedups = [
            baseline_seconds / drafter_seconds
            for baseline_seconds, drafter_seconds in zip(
                seconds["none"], seconds[name], strict=True
            )
        ]
        accepted_count = sum(generation.accepted_token_count for generation in results[name])
        drafted_count = sum(generation.drafted_token_count for generation in results[name])
        print(
            f"{name}: {statistics.median(speedups):.2f} "
            f"({min(speedups):.2f} to {max(speedups):.2f}) "
            f"speedup over no drafter; {accepted_count} of {drafted_count} draft tokens accepted"
        )


if __name__ == "__main__":
    main()
