"""Spark integration: `pyspark.ml` transformers for extraction and generation."""

import constrain

try:
    from constrain_spark.stages import GGUFExtractor, GGUFGenerator
except ModuleNotFoundError as error:
    raise constrain.MissingExtra(error.name, "spark") from error

__all__ = ["GGUFExtractor", "GGUFGenerator"]

# A saved pipeline stores each stage's class path, which must not depend on the package's layout.
GGUFExtractor.__module__ = GGUFGenerator.__module__ = __name__
