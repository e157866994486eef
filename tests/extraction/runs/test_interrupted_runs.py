"""Tests that interrupt `constrain extract` subprocesses with signals or a full disk."""

import json
import random
import resource
import signal
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.slow

ROW_COUNT = 400
# With random weights, any schema other than an enum gives values that fail as `SpoiledValue`.
SCHEMA = json.dumps({"enum": ["the first of two", "the second of two"]})


@pytest.fixture
def start_extract(tiny_file, tmp_path):
    (tmp_path / "in.csv").write_text(
        "id,text\n" + "".join(f"r{index},row {index}\n" for index in range(ROW_COUNT))
    )
    command = [
        sys.executable,
        "-m",
        "constrain",
        "extract",
        "in.csv",
        "--schema",
        SCHEMA,
        "-o",
        "out",
    ]
    command += ["--model", tiny_file, "--n-ctx", "1024", "--threads", "1", "--doubt-below", "0"]
    return lambda *extra_arguments, **options: subprocess.Popen(
        [*command, *extra_arguments], cwd=tmp_path, stderr=subprocess.PIPE, text=True, **options
    )


def wait_for_output_growth(process, path, byte_count):
    """Block until `path` has grown by `byte_count` bytes. Fail if `process` exits first."""

    def get_file_size():
        return path.stat().st_size if path.exists() else 0

    target_size = get_file_size() + byte_count
    while get_file_size() < target_size:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def assert_resume_completes(start_extract, path):
    process = start_extract()
    log = process.communicate()[1]
    assert (
        process.returncode == 0
        and "resuming after" in log
        and f"{ROW_COUNT} rows: {ROW_COUNT} ok" in log
    )
    assert "llama" not in log
    assert [json.loads(line)["id"] for line in path.read_text().splitlines()] == [
        f"r{index}" for index in range(ROW_COUNT)
    ]


def test_resume_after_random_kills_writes_each_row_once(start_extract, tmp_path):
    rng = random.Random(0)
    for _ in range(5):
        with start_extract() as process:
            wait_for_output_growth(process, tmp_path / "out", rng.randint(1, 2000))
            process.kill()
    assert_resume_completes(start_extract, tmp_path / "out")


def test_killed_update_preserves_completed_records(start_extract, tmp_path):
    start_extract("--limit", "20").communicate()
    initial_output = (tmp_path / "out").read_bytes()
    for _ in range(3):
        with start_extract("--update") as process:
            wait_for_output_growth(process, tmp_path / "out", 4000)
            process.kill()
        assert (tmp_path / "out").read_bytes().startswith(initial_output)
    completed_row_count = (tmp_path / "out").read_bytes().count(b'"}\n')
    assert (
        f"ran {ROW_COUNT - completed_row_count} rows" in start_extract("--update").communicate()[1]
    )
    assert_resume_completes(start_extract, tmp_path / "out")


def test_concurrent_run_is_rejected_and_sigint_is_resumable(start_extract, tmp_path):
    process = start_extract(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for_output_growth(process, tmp_path / "out", 1)
    process.send_signal(signal.SIGSTOP)
    concurrent_run_log = start_extract().communicate()[1]
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    log = process.communicate()[1]
    assert "another run is writing" in concurrent_run_log
    assert (
        process.returncode == 130 and "the same command resumes" in log and "Traceback" not in log
    )
    assert_resume_completes(start_extract, tmp_path / "out")


def test_run_resumes_after_full_disk(start_extract, tmp_path):
    process = start_extract(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    )
    log = process.communicate()[1]
    assert process.returncode == 2 and "File too large" in log and "Traceback" not in log
    assert (tmp_path / "out").stat().st_size == 5000
    assert_resume_completes(start_extract, tmp_path / "out")
