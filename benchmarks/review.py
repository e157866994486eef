"""Measures the review page's load, save and search latency in headless Chromium.

python benchmarks/review.py [RECORDS]
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

SCHEMA = {
    "type": "object",
    "properties": {"supplier": {"type": "string"}, "total": {"type": "number"}},
    "required": ["supplier", "total"],
}
# Types `text` into `selector`, and returns the milliseconds until the page shows `expectedText`.
INPUT_LATENCY_SCRIPT = """async ([selector, text, resultSelector, expectedText]) => {
  const startTime = performance.now();
  const input = Object.assign(document.querySelector(selector), { value: text });
  input.dispatchEvent(new Event("input"));
  while (document.querySelector(resultSelector)?.textContent !== expectedText) {
    await new Promise((resolve) => setTimeout(resolve, 1));
  }
  return performance.now() - startTime;
}"""


def write_files(directory, record_count):
    rows = [
        {"id": index, "text": f"Firm {index}x sent a bill. {'Café terms. ' * 40}"}
        for index in range(record_count)
    ]
    records = [
        {"id": index, "status": "ok", "value": {"supplier": "Firm", "total": index}}
        for index in range(record_count)
    ]
    for name, entries in (("in.jsonl", rows), ("out.jsonl", records)):
        Path(directory, name).write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))


def measure_page_latency(page, url, record_count):
    start_time = time.perf_counter()
    page.goto(url)
    page.wait_for_selector("#fields textarea")
    print(f"{record_count} records: the page opens in {time.perf_counter() - start_time:.2f} s")
    save_steps = [
        ["#fields textarea", f"Name {index}", "#saving", "All saved"] for index in range(20)
    ]
    search_indices = range(record_count - 20, record_count)
    search_steps = [
        ["#search", f"firm {index}x", "#title", f"{index} · ok"] for index in search_indices
    ]
    for name, steps in (("save", save_steps), ("search", search_steps)):
        latencies_ms = [page.evaluate(INPUT_LATENCY_SCRIPT, step) for step in steps]
        print(
            f"{name}: median {statistics.median(latencies_ms):.0f} ms, "
            f"maximum {max(latencies_ms):.0f} ms"
        )


def main():
    record_count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    command = [sys.executable, "-m", "constrain", "review", "out.jsonl", "--no-browser"]
    command += ["--input", "in.jsonl", "--schema", json.dumps(SCHEMA)]
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        write_files(directory, record_count)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start_time = time.perf_counter()
        with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = server.stderr.readline().split()[-1]
                print(f"the command starts in {time.perf_counter() - start_time:.2f} s")
                measure_page_latency(page, url, record_count)
            finally:
                server.kill()


if __name__ == "__main__":
    main()
