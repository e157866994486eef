"""Measures the time and peak memory of `constrain extract` by input size, with a scripted model.

python benchmarks/scaling.py [ROWS ...]
python benchmarks/scaling.py --pages 100 1000
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from constrain import cli
from constrain.api import loading

SCHEMA = '{"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}'


PAGE_TEXT = (
    "".join(f"Clause {index} binds both of the parties to it. " * 8 + "\n\n" for index in range(8))
    + "\f"
)


def write_rows(directory, row_count):
    input_path = Path(directory, "in.csv")
    with input_path.open("w") as file:
        file.write("id,text\n")
        file.writelines(f"r{index},{'some words ' * 20}{index}\n" for index in range(row_count))
    return input_path


def write_pages(directory, page_count):
    input_path = Path(directory, "in.txt")
    input_path.write_text("".join(f"Page {index}\n{PAGE_TEXT}" for index in range(page_count)))
    return input_path


def benchmark_input_size(size, unit):
    """Run `constrain extract` on `size` rows or pages, and print its time and peak memory."""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support import scripted_model

    logits = np.zeros(len(scripted_model.PIECES), np.float32)
    model = scripted_model.ScriptedModel(lambda tokens: logits)
    model.tokenize = lambda text, **_: list(text.encode())
    with tempfile.TemporaryDirectory() as directory:
        input_path = (write_pages if unit == "pages" else write_rows)(directory, size)
        output_path = Path(directory, "out.jsonl")
        start_time = time.perf_counter()
        with mock.patch.multiple(loading, load=lambda _: model, model_file=lambda _: __file__):
            exit_status = cli.main(
                ["extract", str(input_path), "--schema", SCHEMA, "-o", str(output_path), "-q"]
            )
        seconds = time.perf_counter() - start_time
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{size} {unit}: exit status {exit_status}, {seconds:.1f} s, peak {peak_megabytes:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument(
        "--pages", action="store_true", help="sizes are page counts of one document"
    )
    args = parser.parse_args()
    if len(args.sizes) == 1:
        benchmark_input_size(args.sizes[0], "pages" if args.pages else "rows")
    else:
        for size in args.sizes:
            subprocess.run(
                [sys.executable, __file__, str(size), *["--pages"] * args.pages], check=True
            )
