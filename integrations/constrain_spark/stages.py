"""The `GGUFExtractor` and `GGUFGenerator` pipeline stages."""

import json
import os
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any, Self

import pyarrow
import pydantic_core
from pyspark.ml import Transformer
from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasInputCol, HasOutputCol
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame
from pyspark.sql.pandas.functions import arrow_udf

import constrain
from constrain_spark import model_distribution, pickling
from constrain_spark.worker import ExecutorTask

_FORMAT_VERSION = 1
_FILE_SELECTION_OPTIONS = ("revision", "filename")
_PARAM_NAME_BY_OPTION = {"system_prompt": "systemPrompt", "chat_template": "chatTemplate"}


def _create_param(name: str, doc: str, type_converter: Any = TypeConverters.toString) -> Any:
    return Param(Params._dummy(), name, doc, type_converter)  # noqa: SLF001


def _convert_to_json(value: Any) -> Any:
    try:
        return pydantic_core.to_jsonable_python(value, by_alias=True)
    except pydantic_core.PydanticSerializationError as error:
        raise constrain.InvalidOption(
            f"stage parameters must be JSON-serializable: {error}"
        ) from None


def _convert_load_options(options: Any) -> Any:
    constrain.check_options(load=options)
    return _convert_to_json(options)


def _convert_sampling_options(options: Any) -> Any:
    for name in _PARAM_NAME_BY_OPTION.keys() & options:
        raise constrain.InvalidOption(
            f"samplingOptions cannot contain {name!r}; "
            f"set the parameter {_PARAM_NAME_BY_OPTION[name]}"
        )
    json_options = _convert_to_json(options)
    constrain.check_options(sampling=json_options)
    return json_options


def _convert_batch_size(value: Any) -> int:
    constrain.check_options(sampling={"batch_size": value})
    return int(value)


def _convert_date_order(value: Any) -> str:
    if value not in ("DMY", "MDY", "YMD"):
        raise constrain.InvalidOption(f"dateOrder must be 'DMY', 'MDY' or 'YMD', not {value!r}")
    return str(value)


def _convert_format_version(value: Any) -> int:
    if value > _FORMAT_VERSION:
        raise constrain.InvalidOption(
            f"formatVersion={value} is from a later release (the maximum is {_FORMAT_VERSION}); "
            "upgrade constrain"
        )
    return int(value)


def _serialize_schema(schema: Any) -> str:
    """Return `schema` as the text of a self-contained JSON Schema."""
    if isinstance(schema, constrain.Constraint):
        raise constrain.InvalidOption(
            "schema cannot be a Constraint; pass the schema, and its options as constraintOptions"
        )
    constraint = constrain.json_schema(schema)
    schema_json = json.dumps(constraint.schema, ensure_ascii=False)
    # Compile the text again to reject references to files, which the executors do not have.
    constrain.json_schema(schema_json)
    return schema_json


def _serialize_grammar(grammar: Any) -> str:
    return constrain.grammar(grammar).grammar_text or ""


class _Stage(
    Transformer, HasInputCol, HasOutputCol, DefaultParamsReadable[Any], DefaultParamsWritable
):
    """The base class of both stages: their common parameters and the UDF that runs the model."""

    model = _create_param(
        "model",
        "a local GGUF file or directory (a path or file:// URL), or org/repo[:QUANT]",
        os.fspath,
    )
    server = _create_param("server", "the URL of a server to call instead of loading the model")
    loadOptions = _create_param("loadOptions", "options of constrain.load", _convert_load_options)
    samplingOptions = _create_param(
        "samplingOptions", "options of constrain.generate", _convert_sampling_options
    )
    constraintOptions = _create_param(
        "constraintOptions", "options of the constraint, such as after", dict
    )
    batchSize = _create_param(
        "batchSize", "the number of rows that a task decodes concurrently", _convert_batch_size
    )
    systemPrompt = _create_param("systemPrompt", "a system prompt")
    chatTemplate = _create_param(
        "chatTemplate", "a Jinja template that replaces the model's chat template"
    )
    formatVersion = _create_param(
        "formatVersion", "the version of the saved format", _convert_format_version
    )

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(inputCol="text", outputCol="result", loadOptions={}, samplingOptions={})
        self._setDefault(constraintOptions={}, batchSize=16, model=constrain.DEFAULT_MODEL)
        self.setParams(formatVersion=_FORMAT_VERSION, **params)

    def setParams(self, **params: Any) -> Self:
        for name, value in params.items():
            if not self.hasParam(name):
                valid_names = ", ".join(param.name for param in self.params)
                raise constrain.InvalidOption(
                    f"unknown parameter {name!r}; expected one of {valid_names}"
                )
            if value is not None:
                # Bypass Params.set, which would replace constrain's errors with generic ones.
                param = self.getParam(name)
                self._paramMap[param] = param.typeConverter(value)
        return self

    def setInputCol(self, value: str) -> Self:
        return self.setParams(inputCol=value)

    def setOutputCol(self, value: str) -> Self:
        return self.setParams(outputCol=value)

    def getMetadata(self) -> dict[str, str]:
        """Return the model's GGUF metadata."""
        return constrain.model_metadata(self._resolve_model_file())

    def _resolve_model_file(self) -> str:
        options = self._get_param_value("loadOptions")
        selection_options = {
            name: options[name] for name in _FILE_SELECTION_OPTIONS if name in options
        }
        return constrain.model_file(
            model_distribution.resolve_model_path(self._get_param_value("model")),
            **selection_options,
        )

    def _get_param_value(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None

    def _build_task_fields(self) -> dict[str, Any]:
        """Return the `ExecutorTask` fields that are specific to this stage class."""
        raise NotImplementedError

    def _transform(self, dataset: DataFrame) -> DataFrame:
        model = model_distribution.resolve_model_path(self._get_param_value("model"))
        task_fields = self._build_task_fields()
        options = (
            self._get_param_value("samplingOptions")
            | task_fields.pop("options")
            | {"batch_size": self._get_param_value("batchSize")}
        )
        options |= {
            option: self._get_param_value(name) for option, name in _PARAM_NAME_BY_OPTION.items()
        }
        server = self._get_param_value("server")
        if server is not None:
            options["model"] = self._get_param_value("model") if self.isSet("model") else None
        is_local = server is None and model_distribution.is_local_model(model)
        load_options = self._get_param_value("loadOptions")
        if is_local:
            model = model_distribution.distribute_model(
                dataset.sparkSession, self._resolve_model_file()
            )
            load_options = {
                name: value
                for name, value in load_options.items()
                if name not in _FILE_SELECTION_OPTIONS
            }
        executor_task = ExecutorTask(
            model=model,
            server=server,
            is_model_distributed=is_local,
            load_options=load_options,
            options=options,
            constraint_options=self._get_param_value("constraintOptions"),
            **task_fields,
        )
        # Raise for an invalid constraint on the driver, before a job starts.
        executor_task.build_constraint()
        serialized_task = pickling.serialize_task(executor_task)

        def generate_results(batches: Iterator[pyarrow.Array]) -> Iterator[pyarrow.Array]:
            return pickling.deserialize_task(serialized_task).process_batches(batches)

        # PySpark's stubs have no overload that infers the UDF type from the type hints.
        udf = arrow_udf(generate_results, executor_task.build_result_type())  # type: ignore[call-overload]
        # Spark can re-evaluate a deterministic UDF for each reference to its column.
        udf = udf.asNondeterministic()
        return dataset.withColumn(
            self.getOutputCol(), udf(dataset[self.getInputCol()].cast("string"))
        )


class GGUFExtractor(_Stage):
    """A transformer that extracts a record conforming to `schema` from each input text."""

    schema = _create_param(
        "schema", "a JSON Schema as a dict, text or Path, or a Python type", _serialize_schema
    )
    schemaClass = _create_param(
        "schemaClass", "module:name of a class that has validators; set by schema"
    )
    instructions = _create_param("instructions", "instructions to add to the prompt")
    dateOrder = _create_param(
        "dateOrder",
        "DMY, MDY or YMD: the field order of a date such as 03/04/2021",
        _convert_date_order,
    )
    doubtBelow = _create_param(
        "doubtBelow", "the confidence below which a value gets a warning", TypeConverters.toFloat
    )
    examples = _create_param("examples", "(text, value) pairs for the prompt", _convert_to_json)
    chunkTokens = _create_param(
        "chunkTokens", "the maximum number of tokens in a chunk of text", TypeConverters.toInt
    )
    passes = _create_param(
        "passes", "the number of extraction passes over each text", TypeConverters.toInt
    )

    _schema_type: Any = None
    """The `schema` parameter's original value, if it is a Python type with validators."""

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        self._setDefault(model=constrain.EXTRACTION_MODEL)

    def setParams(self, **params: Any) -> Self:
        super().setParams(**params)
        if (schema := params.get("schema")) is not None:
            self.clear(self.schemaClass)
            self._schema_type = None
            explanations = constrain.json_schema(schema).explain()
            is_python_type = not isinstance(schema, Mapping | str | bytes | os.PathLike)
            if is_python_type and any(
                explanation.enforcement == "checked afterwards" for explanation in explanations
            ):
                self._schema_type = schema
                is_class = isinstance(schema, type)
                name = f"{schema.__module__}:{schema.__qualname__}" if is_class else repr(schema)
                super().setParams(schemaClass=name)
        return self

    def _resolve_schema_source(self) -> Any:
        """Return the schema's Python type if it has validators, and otherwise its JSON text.

        A loaded stage has only the name in `schemaClass`, so the type is imported.
        """
        name = self._get_param_value("schemaClass")
        if name is None or self._schema_type is not None:
            return self._schema_type or self._get_param_value("schema")
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise constrain.InvalidOption(
                f"this stage runs the validators of {name}, which cannot be imported ({error}); "
                "pass it again with setParams(schema=...)"
            ) from None

    def _build_task_fields(self) -> dict[str, Any]:
        if not self.isDefined("schema"):
            raise constrain.InvalidOption(
                "GGUFExtractor requires the schema parameter; pass schema=..."
            )
        options = {
            "instructions": self._get_param_value("instructions"),
            "examples": self._get_param_value("examples") or (),
            "date_order": self._get_param_value("dateOrder"),
            "doubt_below": self._get_param_value("doubtBelow"),
        }
        integer_options = {
            "chunk_tokens": self._get_param_value("chunkTokens"),
            "passes": self._get_param_value("passes"),
        }
        options |= {name: value for name, value in integer_options.items() if value is not None}
        return {
            "constraint_factory_name": "json_schema",
            "constraint_source": self._resolve_schema_source(),
            "options": options,
            "is_extraction": True,
        }


class GGUFGenerator(_Stage):
    """A transformer that generates text for each prompt, optionally under `regex` or `grammar`."""

    regex = _create_param("regex", "a Python regex that the entire output must match")
    grammar = _create_param(
        "grammar", "a GBNF, BNF, EBNF or Lark grammar, as text or a Path", _serialize_grammar
    )
    useChatTemplate = _create_param(
        "useChatTemplate",
        "if false, prompts are used without the chat template",
        TypeConverters.toBoolean,
    )

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        self._setDefault(useChatTemplate=True)

    def _build_task_fields(self) -> dict[str, Any]:
        constraint_params = [name for name in ("regex", "grammar") if self.isDefined(name)]
        if len(constraint_params) > 1:
            raise constrain.InvalidOption("regex and grammar are both set; set only one of them")
        return {
            "constraint_factory_name": constraint_params[0] if constraint_params else None,
            "constraint_source": self._get_param_value(constraint_params[0])
            if constraint_params
            else None,
            "options": {},
            "is_extraction": False,
            "enable_chat_template": self._get_param_value("useChatTemplate"),
        }
