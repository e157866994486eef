"""Plots the results of `speed.py --json` as a bar chart.

python benchmarks/chart.py docs/speed.svg RESULTS.json
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

CONSTRAIN_METHODS = ("with_block", "generate", "generate_many", "threads", "constrain_serve")

output_path, results_path = sys.argv[1:]
results = json.loads(Path(results_path).read_text())
pyplot.rcParams["svg.fonttype"] = "none"
figure, axes_grid = pyplot.subplots(1, len(results), figsize=(5 * len(results), 3.2), squeeze=False)
for axes, (backend, speedups) in zip(axes_grid[0], results.items(), strict=True):
    for method_name, speedup in sorted(speedups.items(), key=lambda item: item[1]["median"]):
        error_bars = [[speedup["median"] - speedup["low"]], [speedup["high"] - speedup["median"]]]
        axes.barh(
            method_name,
            speedup["median"],
            xerr=error_bars,
            color="#1f77b4" if method_name in CONSTRAIN_METHODS else "#bbbbbb",
        )
    axes.axvline(1, color="black", linewidth=0.5)
    axes.set(title=backend, xlabel="speedup over the llguidance baseline")
figure.tight_layout()
figure.savefig(output_path, metadata={"Date": None})
