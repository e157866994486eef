"""The public `extract_file` function, and the model fingerprints that a run stores."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

from constrain import LLM
from constrain.api.jobs import get_remote_model_name, unwrap_model
from constrain.extraction.pipeline.extract import to_json_constraint
from constrain.extraction.pipeline.options import ExtractOptions, split_options
from constrain.extraction.rows.reader_options import ReaderOptions
from constrain.extraction.runs import digests, labels, state
from constrain.extraction.runs.run import FileRun, Model
from constrain.extraction.runs.run_statistics import Summary
from constrain.extraction.runs.settings import RunSettings, is_data_file_name

type FilePath = str | os.PathLike[str]


def compute_weights_fingerprint(model_name: str | None, revision: str | None = None) -> str:
    """Fingerprint a non-GGUF model by its local weight files, or else by name and revision."""
    weight_paths = sorted(Path(model_name).glob("*.safetensors")) if model_name else []
    identity: list[Any] = [state.compute_model_fingerprint(path) for path in weight_paths] or [
        model_name,
        revision,
    ]
    return digests.hash_json(["transformers", *identity])


def compute_gguf_fingerprint(model_path: str, load_options: dict[str, Any]) -> str:
    """Fingerprint the GGUF file at `model_path` and the LoRA options in `load_options`."""
    lora_options = sorted(option for option in load_options.items() if "lora" in option[0])
    return state.compute_model_fingerprint(Path(model_path)) + (
        digests.hash_json(lora_options) if lora_options else ""
    )


class _PreloadedModel:
    """The `Model` implementation for a loaded model or a server's client."""

    def __init__(self, llm: LLM, remote_name: Any) -> None:
        self._llm = llm
        self._remote_name = remote_name

    def compute_fingerprint(self) -> str:
        if name := get_remote_model_name(self._llm, self._remote_name):
            return digests.hash_json(["server", name])
        model = unwrap_model(self._llm)
        if hasattr(model, "model_path"):
            lora_options = {"lora_path": model.lora_path} if model.lora_path else {}
            return compute_gguf_fingerprint(model.model_path, lora_options)
        return compute_weights_fingerprint(getattr(model, "name_or_path", type(model).__name__))

    def load_model(self) -> LLM:
        return self._llm


def extract_file(
    llm: LLM | Model,
    schema: object,
    input: FilePath | Sequence[FilePath],
    output: FilePath | None,
    *,
    update: bool = False,
    retry_failed: bool = False,
    overwrite: bool = False,
    limit: int | None = None,
    column: str | None = None,
    id_column: str | None = None,
    keep: Sequence[str] = (),
    expected: FilePath | Sequence[FilePath] = (),
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quotes: bool = True,
    sheet: str | None = None,
    output_format: Literal["jsonl", "csv"] | None = None,
    progress: bool = False,
    examples: Iterable[tuple[str, Any]] | FilePath | Sequence[FilePath] = (),
    **options: Unpack[ExtractOptions],
) -> Summary:
    """Extract one record per row of `input` into `output`, as `constrain extract` does.

    Calling it again with the same arguments resumes an interrupted run. Each keyword argument
    corresponds to the command-line flag of the same name. Raises `CannotResume` if `output` is
    damaged, locked by another run, or was created with different settings.

    Args:
        llm: The model, as for `generate`.
        schema: The schema of each record's value, as for `extract`.
        input: The path of a table, a document or a directory of documents, or a list of paths.
        output: The path of a JSON Lines file, or of a CSV file if it ends in `.csv`. None writes
            to standard output.
        update: Process only the rows that are new or have changed.
        retry_failed: Process only the rows whose status is not `ok`. The prompt, the model and
            the sampling options may differ from the previous run.
        examples: (text, value) pairs, or paths of files that contain them.
        progress: Show a progress bar.
        options: See `ExtractOptions`.
    """
    constraint = to_json_constraint(schema)
    expected_names = _normalize_paths(expected)
    expected_column = next((name for name in expected_names if not is_data_file_name(name)), None)
    example_pairs: list[Any] = []
    example_paths = []
    for example in [examples] if isinstance(examples, str | os.PathLike) else examples:
        if isinstance(example, str | os.PathLike):
            example_paths.append(example)
            example_pairs += labels.read_examples(
                Path(example), constraint, column, expected_column
            )
        else:
            example_pairs.append(example)
    task_settings, sampling_options = split_options({**options, "examples": example_pairs})
    settings = RunSettings(
        input_names=_normalize_paths(input),
        output_path=None if output is None else Path(output),
        reader_options=ReaderOptions(column, format, encoding, delimiter, quotes, sheet),
        id_column=id_column,
        passthrough_columns=(keep,) if isinstance(keep, str) else tuple(keep),
        expected_sources=expected_names,
        max_row_count=limit,
        output_format=output_format,
        overwrite=overwrite,
        update=update,
        retry_failed=retry_failed,
        enable_progress_bar=progress,
        task_settings=task_settings,
        sampling_options=sampling_options,
        auxiliary_input_paths=tuple(
            map(Path, [*example_paths, *filter(is_data_file_name, expected_names)])
        ),
    )
    model = llm if isinstance(llm, Model) else _PreloadedModel(llm, sampling_options.get("model"))
    return FileRun(model, constraint, settings).process_rows()


def _normalize_paths(paths: FilePath | Iterable[FilePath] | None) -> tuple[str, ...]:
    """Return one path or an iterable of paths as a tuple of unique strings."""
    path_list = [paths] if isinstance(paths, str | os.PathLike) else paths or ()
    return tuple(dict.fromkeys(os.fspath(path) for path in path_list))
