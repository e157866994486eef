"""Resolution of a model name to a local GGUF file, with download and conversion if necessary."""

import contextlib
import difflib
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import filelock

from constrain.backends.model_loader import convert, sources
from constrain.backends.model_loader.sources import (
    CONVERTER_INPUT_PATTERN,
    ModelSource,
    get_cache_directory,
)
from constrain.errors import InvalidOption, UnsupportedModel

_logger = logging.getLogger("constrain")

CACHE_FORMAT_VERSION = 1
_PREFERRED_QUANTIZATIONS = ("Q4_K_M", "Q8_0", "Q4_0")
_SHARD_PATTERN = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
# Matches a projector, a draft head or an importance matrix. Uppercase "MTP" denotes a full model.
_SIDECAR_PATTERN = re.compile(r"(?i:mmproj)|mtp-|dflash-|eagle3-|dspark-|imatrix")
_IMATRIX_QUANTIZED_PATTERN = re.compile(r"(?i:q)\d.*imatrix|.imatrix.*(?i:q)\d")


class ResolvedGguf(NamedTuple):
    path: Path
    fetch_mmproj: Callable[[], Path | None]
    """Fetches the projector that best matches the model, or returns None if there is none."""


def resolve_gguf(
    model: str, revision: str | None = None, filename: str | None = None
) -> ResolvedGguf:
    """Resolve `model`: a file, a directory or a repository, with an optional :QUANT or :FILE."""
    path = Path(model).expanduser()
    name = model
    quantization = None
    if not path.exists() and (match := re.fullmatch(r"(.{2,}):([\w./-]+)", model)):
        if filename is not None:
            raise InvalidOption(
                f"filename={filename!r} cannot be combined with the suffix :{match[2]}; "
                "specify only one of them"
            )
        name = match[1]
        if match[2].endswith(".gguf"):
            filename = match[2]
        else:
            quantization = match[2].upper()

    local_path = Path(name).expanduser()
    if local_path.exists() and revision is not None:
        raise InvalidOption(
            f"revision={revision!r} requires a repository, but {name} is a local path"
        )
    if path.is_file() and filename is None:
        return ResolvedGguf(_resolve_first_shard(path), lambda: find_sidecar_mmproj(path))
    if local_path.is_dir():
        source = sources.create_directory_source(local_path.resolve())
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.lower().endswith(".gguf"):
        source = sources.create_repository_source(name, revision)
    else:
        raise UnsupportedModel(
            f"{model} is not a file, a directory, or a name of the form org/repo[:QUANT]"
        )
    model_path = (
        _fetch_or_convert_model(source, quantization)
        if filename is None
        else _fetch_gguf(source, filename)
    )
    return ResolvedGguf(model_path, lambda: _fetch_closest_mmproj(source, model_path))


def get_gguf_byte_count(path: Path) -> int:
    """Return the total size of all shards of the GGUF at `path`."""
    return sum(path.with_name(name).stat().st_size for name in _list_shard_names(path.name))


def find_sidecar_mmproj(model_path: Path) -> Path | None:
    """Return the best-matching projector in the directory of `model_path`, or None."""
    filenames = [path.name for path in model_path.parent.glob("*.gguf")]
    return _fetch_closest_mmproj(
        ModelSource(model_path.parent.name, filenames, lambda _: model_path.parent, ""), model_path
    )


def _fetch_closest_mmproj(source: ModelSource, model_path: Path) -> Path | None:
    """Fetch the projector that best matches `model_path`, by directory and then by filename."""

    def rank_filename(filename: str) -> tuple[bool, float]:
        path = Path(filename)
        similarity = difflib.SequenceMatcher(
            None, path.name.lower(), model_path.name.lower()
        ).ratio()
        return path.parent.name == model_path.parent.name, similarity

    candidates = [name for name in source.filenames if re.search(r"(?i)mmproj[^/]*\.gguf$", name)]
    return _fetch_gguf(source, max(sorted(candidates), key=rank_filename)) if candidates else None


def _fetch_gguf(source: ModelSource, filename: str) -> Path:
    """Fetch all shards of `filename`, and return the path of the first."""
    if set(_list_shard_names(filename)).isdisjoint(source.filenames):
        gguf_names = [name for name in sorted(source.filenames) if name.endswith(".gguf")]
        raise UnsupportedModel(
            f"{source.name} has no file {filename}; "
            f"available GGUF files: {', '.join(gguf_names[:30]) or 'none'}"
        )
    return _resolve_first_shard(source.fetch_files(_list_shard_names(filename)) / filename)


def _fetch_or_convert_model(source: ModelSource, quantization: str | None) -> Path:
    """Fetch the GGUF for `quantization`, or convert the source's safetensors if it has none."""
    gguf_names = [name for name in source.filenames if name.endswith(".gguf")]
    model_names = [name for name in gguf_names if not _SIDECAR_PATTERN.search(Path(name).name)]
    model_names = model_names or list(filter(_IMATRIX_QUANTIZED_PATTERN.search, gguf_names))
    if selected_name := _select_gguf(model_names, quantization):
        return _fetch_gguf(source, selected_name)
    if any(name.endswith(".safetensors") for name in source.filenames):
        return _convert_with_cache(source, quantization or "Q8_0")
    if model_names:
        raise UnsupportedModel(
            f"{source.name} has no single GGUF for {quantization or 'the default quantization'}; "
            f"add :QUANT to choose among {', '.join(sorted(model_names)[:30])}"
        )
    description = f"only sidecar files ({gguf_names[0]})" if gguf_names else "no GGUF"
    raise UnsupportedModel(
        f"{source.name} has {description} and no safetensors; {convert.GGUF_DOWNLOAD_HINT}"
    )


def _list_shard_names(filename: str) -> list[str]:
    match = _SHARD_PATTERN.search(filename)
    if match is None:
        return [filename]
    shard_numbers = range(1, int(match[2]) + 1)
    return [
        _SHARD_PATTERN.sub(f"-{number:05}-of-{match[2]}.gguf", filename) for number in shard_numbers
    ]


def _resolve_first_shard(path: Path) -> Path:
    """Return the first shard of `path`. Raise `UnsupportedModel` if any is missing or invalid."""
    shard_paths = [path.with_name(name) for name in _list_shard_names(path.name)]
    for shard_path in shard_paths:
        if not shard_path.is_file():
            raise UnsupportedModel(f"{shard_path} is missing; a split model needs all its parts")
        with shard_path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise UnsupportedModel(f"{shard_path} is not a GGUF file")
    return shard_paths[0]


def _select_gguf(filenames: list[str], quantization: str | None) -> str | None:
    """Return the shortest filename for `quantization`, or for a preferred one if it is None."""
    first_shards = sorted(
        {_list_shard_names(name)[0] for name in filenames}, key=lambda name: (len(name), name)
    )
    if quantization is None and len(first_shards) == 1:
        return first_shards[0]
    for candidate in [quantization] if quantization else _PREFERRED_QUANTIZATIONS:
        pattern = re.compile(rf"(^|[-._/]){re.escape(candidate)}([-./]|$)", re.IGNORECASE)
        if filename := next(filter(pattern.search, first_shards), None):
            return filename
    return None


def _get_cache_path(name: str, fingerprint: str, quantization: str) -> Path:
    digest = hashlib.sha256(fingerprint.encode()).hexdigest()[:12]
    stem = f"{name.replace('/', '--')}-{digest}-{quantization}"
    return get_cache_directory() / f"v{CACHE_FORMAT_VERSION}" / f"{stem}.gguf"


def _convert_with_cache(source: ModelSource, quantization: str) -> Path:
    """Return the cached conversion of `source`. On a miss, create it under a file lock."""
    if quantization not in convert.QUANTIZATIONS:
        supported_names = ", ".join(convert.QUANTIZATIONS)
        raise UnsupportedModel(
            f"unknown quantization {quantization}; choose one of {supported_names}"
        )
    output_path = _get_cache_path(source.name, source.fingerprint, quantization)
    # A conversion is keyed by its commit if the hashes of its input files were unavailable.
    commit_keyed_path = _get_cache_path(source.name, source.commit, quantization)
    if cached_path := next(filter(Path.exists, (commit_keyed_path, output_path)), None):
        with contextlib.suppress(OSError):
            output_path.hardlink_to(cached_path)
        return cached_path
    if "config.json" not in source.filenames:
        raise UnsupportedModel(f"{source.name} has no config.json; {convert.GGUF_DOWNLOAD_HINT}")
    convert.read_config(source.fetch_files(["config.json"]) / "config.json")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(output_path.with_suffix(".lock")):
        if not output_path.exists():
            source_directory = source.fetch_files(
                [name for name in source.filenames if CONVERTER_INPUT_PATTERN.fullmatch(name)]
            )
            _logger.info("converting %s to %s, as %s", source.name, quantization, output_path)
            # The name is fixed, so that the next attempt removes the files of a killed process.
            work_directory = output_path.with_suffix(".partial")
            work_directory.mkdir(exist_ok=True)
            try:
                convert.convert_to_gguf(
                    source_directory, source.name, quantization, work_directory / output_path.name
                )
                with (work_directory / output_path.name).open("r+b") as file:
                    os.fsync(file.fileno())
                (work_directory / output_path.name).replace(output_path)
            finally:
                shutil.rmtree(work_directory)
    return output_path
