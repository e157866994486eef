"""Extract typed Spark columns from a text column.  Usage: python spark_pipeline.py [MODEL]"""

import os
import sys
from pathlib import Path

from pyspark.ml import Pipeline
from pyspark.sql import SparkSession

import constrain
from constrain_spark import GGUFExtractor

os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
examples_directory = Path(__file__).resolve().parent

spark = SparkSession.builder.getOrCreate()
orders = spark.read.json(str(examples_directory / "orders.jsonl"))
extractor = GGUFExtractor(
    model=sys.argv[1] if sys.argv[1:] else constrain.DEFAULT_MODEL,
    schema=examples_directory / "order.schema.json",
    inputCol="text",
    outputCol="order",
)
results = Pipeline(stages=[extractor]).fit(orders).transform(orders)
results.select("id", "order.status", "order.value.*").show(truncate=False)
