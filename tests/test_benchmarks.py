"""A smoke test of the GPU benchmark, with a model small enough for a CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

GPU_BENCHMARK_PATH = Path(__file__).parents[1] / "benchmarks" / "gpu.py"


@pytest.mark.slow
def test_gpu_benchmark_reports_every_method_on_both_backends():
    arguments = "--layers 1 --width 64 --vocabulary 1000 --seconds 1 --callers 1 2 --records 1"
    output = subprocess.check_output(
        [sys.executable, GPU_BENCHMARK_PATH, *arguments.split()], text=True
    )
    assert "trained for" in output
    assert output.count("passes per record") == 2 * 2 * 2 * 3
