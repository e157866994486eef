"""Measures the peak memory of `generate_many` and of the llguidance baseline on the restaurants.

python benchmarks/memory.py DIR [--model M]
"""

import argparse
import itertools
import resource
import subprocess
import sys
from pathlib import Path

import constrain
from methods import GENERATION_OPTIONS, LlamaCppMethods
from restaurants import MEDIUM_MODEL, RestaurantDataset


def print_peak_memory(label):
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{label}: peak {peak_megabytes:.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default=MEDIUM_MODEL)
    parser.add_argument("--peer", action="store_true", help="measure only the llguidance baseline")
    args = parser.parse_args()
    if not args.peer:
        subprocess.run([sys.executable, *sys.argv, "--peer"], check=True)
    llm, dataset = constrain.load(args.model), RestaurantDataset(args.directory)
    prompts = (
        dataset.render_prompt(llm, row)
        for row in itertools.islice(itertools.cycle(dataset.rows), 1000)
    )
    if args.peer:
        LlamaCppMethods(llm, dataset.schema).create_llguidance_runner()(
            list(itertools.islice(prompts, 10))
        )
        print_peak_memory("llguidance, 10 records")
        return
    for record_count, _ in enumerate(
        constrain.generate_many(llm, dataset.schema, prompts, **GENERATION_OPTIONS), 1
    ):
        if record_count in (100, 1000):
            print_peak_memory(f"generate_many, {record_count} records")


if __name__ == "__main__":
    main()
