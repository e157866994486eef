"""The executor side of a stage: model loading, generation and conversion to result rows."""

import functools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow
from pyspark import SparkFiles, TaskContext
from pyspark.sql import types
from pyspark.sql.pandas.types import to_arrow_type

import constrain
from constrain_spark import columns

_FORCED_COMPLETION_WARNING = "the answer ran out of tokens and was closed, so it may hold filler"
_SPAN_TYPE = types.StructType(
    [types.StructField(name, types.IntegerType()) for name in ("start", "end")]
)


@functools.lru_cache(2)
def _load_model(model: str, options_json: str) -> Any:
    """Load `model`. The cache persists across tasks, because Spark reuses its Python workers."""
    return constrain.load(model, **json.loads(options_json))


def build_resource_options(cpu_count: int, gpu_addresses: list[str]) -> dict[str, Any]:
    """Return the load options that restrict a model to a task's CPUs and GPUs."""
    options: dict[str, Any] = {"n_threads": cpu_count, "n_gpu_layers": -1 if gpu_addresses else 0}
    if not all(address.isdecimal() for address in gpu_addresses):
        raise constrain.InvalidOption(
            f"the GPU discovery script must return numeric GPU indices, not {gpu_addresses}"
        )
    gpu_indices = list(map(int, gpu_addresses))
    if len(gpu_indices) <= 1:
        # llama.cpp initializes every GPU even if it offloads no layers. main_gpu=-1 selects none.
        options |= {"split_mode": 0, "main_gpu": gpu_indices[0] if gpu_indices else -1}
    else:
        options["main_gpu"] = gpu_indices[0]
        options["tensor_split"] = [
            float(index in gpu_indices) for index in range(max(gpu_indices) + 1)
        ]
    return options


@dataclass(frozen=True)
class ExecutorTask:
    """The settings of one stage, which are pickled and sent to the executors."""

    model: str
    server: str | None
    is_model_distributed: bool
    load_options: dict[str, Any]
    options: dict[str, Any]
    constraint_factory_name: str | None
    """The name of the function that builds the constraint."""
    constraint_source: Any
    constraint_options: dict[str, Any]
    is_extraction: bool
    enable_chat_template: bool = True

    def build_constraint(self) -> constrain.Constraint | None:
        factory = self.constraint_factory_name and getattr(constrain, self.constraint_factory_name)
        return factory(self.constraint_source, **self.constraint_options) if factory else None

    def _infer_value_type(self) -> columns.SparkColumnType:
        if not self.is_extraction:
            return columns.TEXT_COLUMN_TYPE
        return columns.infer_column_type(
            self.constraint_source, self.constraint_options.get("extra_keys", False)
        )

    def build_result_type(self) -> types.StructType:
        string_type = types.StringType()
        integer_type = types.IntegerType()
        fields = {
            "status": string_type,
            "value": self._infer_value_type().data_type,
            "error": string_type,
            "finish_reason": string_type,
        }
        fields |= {
            "input_token_count": integer_type,
            "generated_token_count": integer_type,
            "raw_output": string_type,
        }
        fields["doubts"] = types.MapType(string_type, string_type)
        fields["overruled"] = types.MapType(string_type, types.DoubleType())
        if self.is_extraction:
            fields["spans"] = types.MapType(string_type, _SPAN_TYPE)
            fields["alternatives"] = types.MapType(string_type, types.ArrayType(string_type))
        return types.StructType([types.StructField(*field) for field in fields.items()])

    def process_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield an Arrow array of result structs for each Arrow array of texts in `batches`."""
        value_type = self._infer_value_type()
        arrow_type = to_arrow_type(self.build_result_type())
        for batch in batches:
            records = (self._extract_records if self.is_extraction else self._generate_records)(
                batch.to_pylist()
            )
            yield pyarrow.array(
                [_convert_record(value_type, record) for record in records], arrow_type
            )

    def _get_llm(self) -> Any:
        if self.server is not None:
            import openai

            # Read the API key on the executor, so that a saved stage never contains it.
            return openai.OpenAI(
                base_url=self.server, api_key=os.getenv("OPENAI_API_KEY") or "none"
            )
        task_context = TaskContext.get()
        assert task_context is not None
        gpus = task_context.resources().get("gpu")
        options = build_resource_options(
            max(int(task_context.cpus()), 1), gpus.addresses if gpus else []
        )
        if not gpus and self.load_options.get("n_gpu_layers"):
            # The user requested GPU offloading, but Spark does not manage the GPUs.
            del options["split_mode"], options["main_gpu"]
        options |= self.load_options
        model = SparkFiles.get(self.model) if self.is_model_distributed else self.model
        return _load_model(model, json.dumps(options, sort_keys=True))

    def _extract_records(self, texts: list[str | None]) -> Iterator[constrain.Record]:
        return constrain.extract(self._get_llm(), self.build_constraint(), texts, **self.options)

    def _generate_records(self, texts: list[str | None]) -> Iterator[constrain.Record]:
        prompts = [text for text in texts if text and text.strip()]
        chats = ([{"role": "user", "content": text}] for text in prompts)
        generations = constrain.generate_many(
            self._get_llm(),
            self.build_constraint(),
            chats if self.enable_chat_template else prompts,
            **self.options,
        )
        for text in texts:
            if not (text and text.strip()):
                yield constrain.Record(None, "empty")
            elif (generation := next(generations)).error is not None:
                yield constrain.Record(None, "error", error=generation.error, generation=generation)
            else:
                status: Any = "doubtful" if generation.closed else "ok"
                warnings = {"": _FORCED_COMPLETION_WARNING} if generation.closed else {}
                yield constrain.Record(
                    None, status, generation.text, generation=generation, doubts=warnings
                )
        generations.close()


def _convert_record(
    value_type: columns.SparkColumnType, record: constrain.Record
) -> dict[str, Any]:
    """Convert `record` to a result struct. A failed conversion yields the status "error"."""
    try:
        row = {
            "status": record.status,
            "value": value_type.convert_value(record.to_dict()["value"]),
            "doubts": list(record.doubts.items()),
            "error": record.error,
        }
    except (ValueError, TypeError, OverflowError) as error:
        row = {"status": "error", "error": str(error)}
    if record.spans is not None:
        row["spans"] = [
            (pointer, {"start": start, "end": end})
            for pointer, (start, end) in record.spans.items()
        ]
        row["alternatives"] = [
            (pointer, [json.dumps(value, ensure_ascii=False) for value in values])
            for pointer, values in record.alternatives.items()
        ]
    generation = record.generation
    if generation is not None:
        row["finish_reason"] = generation.finish_reason.value
        row["input_token_count"] = generation.input_token_count
        row["generated_token_count"] = generation.generated_token_count
        row["raw_output"] = generation.text if row["status"] == "error" else None
        row["overruled"] = list(generation.overruled.items())
    return row
