"""Tests of the Spark stages, on a local cluster with two executor processes."""

import datetime
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Literal

import psutil
import pydantic
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.sql import SparkSession

import constrain
from constrain_spark import GGUFExtractor, GGUFGenerator
from constrain_spark.columns import infer_column_type
from constrain_spark.worker import build_resource_options

pytestmark = pytest.mark.spark

SMALL_CONTEXT_OPTIONS = {"n_ctx": 1024}
VISIT_TEXT = "day: 2024-03-01, guests: 2, paid: yes"


class Visit(pydantic.BaseModel):
    day: datetime.date
    guests: int = pydantic.Field(ge=1, le=9)
    paid: bool | None


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    if shutil.which("java") is None and "JAVA_HOME" not in os.environ:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Spark needs Java 17")
    with pytest.MonkeyPatch.context() as patch:
        environment = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "127.0.0.1"}
        environment |= {
            "PYSPARK_PYTHON": sys.executable,
            "SPARK_WORKER_DIR": str(tmp_path_factory.mktemp("work")),
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        builder = SparkSession.builder.master("local-cluster[2,1,1024]")
        options = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
        options |= {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
        with builder.config(map=options).getOrCreate() as session:
            yield session


def create_dataframe(spark, texts):
    return spark.createDataFrame(list(enumerate(texts)), "id int, text string")


def collect_results(dataframe, column="result"):
    """Return the values of `column` in `dataframe`, ordered by row ID."""
    return [row[column] for row in sorted(dataframe.collect(), key=lambda row: row.id)]


def test_extractor_returns_typed_value_and_status_for_each_row(spark, gguf_file):
    stage = GGUFExtractor(
        model=gguf_file,
        schema=Visit,
        inputCol="text",
        outputCol="visit",
        loadOptions=SMALL_CONTEXT_OPTIONS,
    ).setParams(doubtBelow=0)
    dataframe = stage.transform(
        create_dataframe(
            spark, [VISIT_TEXT, None, " ", "q" * 9_000_000, VISIT_TEXT.replace("2,", "250,")]
        )
    )
    assert (
        dataframe.schema["visit"].dataType["value"].dataType.simpleString()
        == "struct<day:date,guests:bigint,paid:boolean>"
    )
    valid_result, null_result, blank_result, oversized_result, distorted_result = collect_results(
        dataframe, "visit"
    )
    assert (
        distorted_result.status == "doubtful"
        and "writing 250" in distorted_result.doubts["/guests"]
    )
    assert (valid_result.status, valid_result.finish_reason, type(valid_result.value.day)) == (
        "ok",
        "eos_token",
        datetime.date,
    )
    assert valid_result.input_token_count > valid_result.generated_token_count > 0
    assert (
        null_result.status,
        blank_result.status,
        oversized_result.status,
        oversized_result.value,
    ) == ("empty", "empty", "error", None)
    assert "the limit is 8,000,000" in oversized_result.error
    assert stage.getMetadata()["general.architecture"] == "llama"


CODE_SCHEMA = {"type": "string", "x-verbatim": True, "pattern": "^Z[0-9]$"}


def test_validators_run_on_executors_and_unimportable_class_raises_after_load(
    spark, tiny_file, tmp_path
):
    class Vote(pydantic.BaseModel):
        choice: Literal["yes", "no"]

        @pydantic.model_validator(mode="after")
        def reject_every_value(self):
            raise ValueError("does not add up")

    assert GGUFExtractor().getOrDefault("model") == constrain.EXTRACTION_MODEL
    stage = GGUFExtractor(model=tiny_file, schema=Vote, loadOptions={"n_ctx": 2048})
    texts = spark.createDataFrame([("a",)], "text string")
    result = stage.transform(texts).first().result
    assert result.status == "doubtful" and "does not add up" in result.doubts[""]
    assert result.value.choice in ("yes", "no")
    stage.save(str(tmp_path / "stage"))
    with pytest.raises(constrain.InvalidOption, match="cannot be imported"):
        GGUFExtractor.load(str(tmp_path / "stage")).transform(texts)


def test_spans_of_chunked_text_are_relative_to_full_text(spark, tiny_file):
    text = "word " * 400 + "Z7"
    quote_token_ids = constrain.load(tiny_file, n_ctx=256).tokenize(b'a"')[-1:]
    stage = GGUFExtractor(
        model=Path(tiny_file).as_uri(),
        schema=CODE_SCHEMA,
        loadOptions=SMALL_CONTEXT_OPTIONS,
        samplingOptions={"logit_bias": dict.fromkeys(quote_token_ids, 99)},
    )
    (result,) = collect_results(stage.transform(create_dataframe(spark, [text])))
    assert (result.value, tuple(result.spans[""])) == ("Z7", (2000, 2002))


SPARK_CONNECT_SCRIPT = """
import sys
from pyspark.sql import SparkSession
from constrain_spark import GGUFGenerator

spark = SparkSession.builder.remote("local[1]").config("spark.ui.enabled", "false").getOrCreate()
stage = GGUFGenerator(model=sys.argv[1], regex="[a-z]{4}", loadOptions={"n_ctx": 256})
stage.setParams(useChatTemplate=False)
print(stage.transform(spark.createDataFrame([("a",)], "text string")).first().result.status)
spark.stop()
"""


def test_stage_runs_on_spark_connect(spark, tiny_file, tmp_path):
    """Run in a subprocess, because a process cannot have both a classic and a Connect session."""
    command = [sys.executable, "-c", SPARK_CONNECT_SCRIPT, Path(tiny_file).as_uri()]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.stdout.split()[-1:] == ["ok"], process.stderr[-2000:]


def test_loaded_pipeline_matches_saved_pipeline(spark, tiny_file, tmp_path):
    common_params = {
        "model": tiny_file,
        "loadOptions": SMALL_CONTEXT_OPTIONS,
        "samplingOptions": {
            "temperature": 0,
            "max_tokens": 12,
            "answer_first": False,
            "on_spoiled": "keep",
        },
    }
    stages = [
        GGUFGenerator(regex="[a-z]{4}", outputCol="word", batchSize=2, **common_params),
        GGUFGenerator(
            grammar='<a> ::= "x" | "y"', outputCol="letter", useChatTemplate=False, **common_params
        ),
        GGUFGenerator(outputCol="free", **common_params),
        GGUFExtractor(
            schema={"type": "boolean"}, examples=[("yes", True)], doubtBelow=0, **common_params
        ),
    ]
    dataframe = create_dataframe(spark, ["a", "", "b"])
    pipeline_model = Pipeline(stages=stages).fit(dataframe)
    pipeline_model.save(str(tmp_path / "saved"))
    rows = sorted(PipelineModel.load(str(tmp_path / "saved")).transform(dataframe).collect())
    assert rows == sorted(pipeline_model.transform(dataframe).collect())
    assert re.fullmatch("[a-z]{4}", rows[0].word.value) and rows[2].letter.value in "xy"
    assert rows[1].word.status == "empty" and rows[0].free.status == rows[0].result.status == "ok"


def test_generator_reports_pointers_of_masked_values(spark, gguf_file):
    stage = GGUFGenerator(
        model=gguf_file,
        regex="Lima|Paris",
        useChatTemplate=False,
        loadOptions=SMALL_CONTEXT_OPTIONS,
    )
    prompts = [f"The capital of {country} is" for country in ("France", "Italy")]
    france_result, italy_result = collect_results(stage.transform(create_dataframe(spark, prompts)))
    assert (list(france_result.overruled), list(italy_result.overruled)) == ([], [""])


def test_stage_saved_in_format_1_loads(spark, tiny_file):
    """The stored directory must never change: every later release has to load it."""
    stage = GGUFExtractor.load(str(Path(__file__).parents[1] / "data" / "stage-format-1"))
    (result,) = collect_results(
        stage.setParams(model=tiny_file).transform(create_dataframe(spark, ["a"]))
    )
    assert result.value in (True, False)


def test_killed_executor_loses_no_rows(spark, tiny_file, tmp_path):
    stage = GGUFGenerator(
        model=tiny_file, regex="[a-z]{6}", loadOptions=SMALL_CONTEXT_OPTIONS, useChatTemplate=False
    )

    def block_first_task(rows):
        """Yield `rows`. Once, write the executor's PID mid-task and block until it is killed."""
        for index, row in enumerate(rows):
            if index == 5 and row.id < 50 and not (tmp_path / "pid").exists():
                executor = next(
                    parent for parent in psutil.Process().parents() if parent.name() == "java"
                )
                (tmp_path / "writing").write_text(str(executor.pid))
                (tmp_path / "writing").rename(tmp_path / "pid")
                executor.wait()
            yield row

    def kill_executor():
        while not (tmp_path / "pid").exists():
            time.sleep(0.05)
        psutil.Process(int((tmp_path / "pid").read_text())).kill()

    killer_thread = threading.Thread(target=kill_executor, daemon=True)
    killer_thread.start()
    dataframe = stage.transform(spark.range(200, numPartitions=4).selectExpr("id", "id as text"))
    rows = dataframe.rdd.mapPartitions(block_first_task).collect()
    assert (tmp_path / "pid").exists()
    assert [(row.id, row.result.status) for row in rows] == [
        (row_id, "ok") for row_id in range(200)
    ]


@pytest.mark.parametrize(
    ("params", "expected_message"),
    [
        ({"loadOptions": {"n_gpu_layer": 1}}, "did you mean 'n_gpu_layers'"),
        ({"samplingOptions": {"top_p": 7}}, "top_p=7"),
        ({"batchSize": 0}, "batch_size"),
        ({"nCtx": 1}, "unknown parameter"),
        ({"schema": {"type": "text"}}, "/type"),
    ],
)
def test_constructor_rejects_invalid_parameter(params, expected_message):
    with pytest.raises(constrain.ConstrainError, match=expected_message):
        GGUFExtractor(**params)


def test_load_options_match_task_cpus_and_gpus():
    assert build_resource_options(3, []) == {
        "n_threads": 3,
        "n_gpu_layers": 0,
        "split_mode": 0,
        "main_gpu": -1,
    }
    assert build_resource_options(1, ["2"]) == {
        "n_threads": 1,
        "n_gpu_layers": -1,
        "split_mode": 0,
        "main_gpu": 2,
    }
    assert build_resource_options(1, ["0", "2"])["tensor_split"] == [1, 0, 1]


class Node(pydantic.BaseModel):
    sizes: dict[str, float]
    either: int | str
    visit: Visit | None
    children: list[Node]


def test_schema_without_spark_type_falls_back_to_json_text():
    column_type = infer_column_type(Node.model_json_schema(), extra_keys=False)
    visit_type = "struct<day:date,guests:bigint,paid:boolean>"
    assert (
        column_type.data_type.simpleString()
        == f"struct<sizes:map<string,double>,either:string,visit:{visit_type},"
        "children:array<string>>"
    )
    value = column_type.convert_value(
        {"sizes": {"a": 1}, "either": "1", "visit": None, "children": [{"either": 1}]}
    )
    assert value == {
        "sizes": [("a", 1.0)],
        "either": '"1"',
        "visit": None,
        "children": ['{"either": 1}'],
    }


def test_extractor_uses_remote_server(spark, serve):
    llm = constrain.testing.FakeModel(
        lambda prompt: {"guests": int(re.findall(r"\d+", prompt)[-1])}
    )
    schema = {"type": "object", "properties": {"guests": {"type": "integer"}}}
    url = str(serve(llm).base_url)
    stage = GGUFExtractor(server=url, schema=schema, inputCol="text", outputCol="result")
    records = collect_results(
        stage.transform(create_dataframe(spark, ["guests: 31", "guests: 47"]))
    )
    assert [(record.status, record.value.guests) for record in records] == [("ok", 31), ("ok", 47)]
