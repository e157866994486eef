"""Measures the CPU time per PDF page, for a synthetic table and for the files in a directory.

python benchmarks/documents.py [DIRECTORY] [--pages 200 2000]
"""

import argparse
import tempfile
import time
from pathlib import Path

from reportlab.pdfgen.canvas import Canvas

import constrain


def write_statement(path, page_count):
    canvas = Canvas(str(path))
    for page_index in range(page_count):
        for line_index in range(40):
            cells = [
                f"{line_index % 28 + 1} May 2024",
                f"Payment to shop {page_index}-{line_index}",
                f"{line_index}.50",
            ]
            for column, cell in enumerate(cells):
                canvas.drawString(60 + 180 * column, 780 - 18 * line_index, cell)
        canvas.showPage()
    canvas.save()


def benchmark_document(path):
    start_time = time.process_time()
    page_count = constrain.read_document(path).count("\f")
    seconds = time.process_time() - start_time
    print(
        f"{path.name}: {page_count} pages, {seconds:.2f} s, "
        f"{1000 * seconds / page_count:.0f} ms per page"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--pages", type=int, nargs="*", default=[200, 2000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        # The one-page run is a warm-up that imports the libraries.
        for page_count in (1, *args.pages):
            write_statement(Path(temporary_directory, "statement.pdf"), page_count)
            benchmark_document(Path(temporary_directory, "statement.pdf"))
    for path in sorted(args.directory.glob("*.pdf")) if args.directory else ():
        benchmark_document(path)


if __name__ == "__main__":
    main()
