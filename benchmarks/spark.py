"""Measures restaurant extraction throughput on one and two Spark executors, and with the CLI.

python benchmarks/spark.py DIR [--model M]
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from pyspark.sql import SparkSession

import constrain
from constrain_spark import GGUFExtractor
from restaurants import SMALL_MODEL, RestaurantDataset


def benchmark_spark(executor_count, dataset, model, record_count):
    """Print the throughput for `record_count` rows on a warmed-up local cluster."""
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    builder = SparkSession.builder.master(f"local-cluster[{executor_count},1,1024]")
    with builder.config("spark.ui.enabled", "false").getOrCreate() as spark:
        stage = GGUFExtractor(model=model, schema=dataset.schema)

        def extract_rows(rows):
            texts = spark.sparkContext.parallelize([(row["text"],) for row in rows], executor_count)
            return stage.transform(texts.toDF("text string")).collect()

        extract_rows(dataset.rows[-2 * executor_count :])
        start_time = time.perf_counter()
        statuses = {
            row.result.status
            for row in extract_rows([*dataset.examples, *dataset.rows][:record_count])
        }
        rows_per_second = record_count / (time.perf_counter() - start_time)
        print(
            f"{executor_count} single-core executors, warm: "
            f"{rows_per_second:.2f} rows per second, {statuses}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--records", type=int, default=64)
    args = parser.parse_args()
    dataset, model = RestaurantDataset(args.directory), constrain.model_file(args.model)
    for core_count in (1, 2):
        benchmark_spark(core_count, dataset, model, args.records)
        command = [
            sys.executable,
            "-m",
            "constrain",
            "extract",
            dataset.records_path,
            "--model",
            model,
            "-q",
        ]
        command += [
            "--schema",
            dataset.schema_path,
            f"--limit={args.records}",
            f"--threads={core_count}",
        ]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        print(f"constrain extract, {core_count} threads: {log.strip()}", flush=True)


if __name__ == "__main__":
    main()
