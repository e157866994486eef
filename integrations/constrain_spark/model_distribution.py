"""Distribution of a local model's files to the executors."""

import atexit
import functools
import glob
import hashlib
import re
import shutil
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

import constrain

_SHARD_SUFFIX_PATTERN = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def resolve_model_path(model: str) -> str:
    """Return `model`, with a `file:` URL, Spark's convention for local files, converted to a path.

    Raises:
        InvalidOption: If `model` is a URL with another scheme.
    """
    url = urllib.parse.urlsplit(model)
    if url.scheme == "file":
        return urllib.request.url2pathname(url.path)
    if "://" in model:
        raise constrain.InvalidOption(
            f"model has the unsupported URL scheme {url.scheme}://; copy the model to the driver's "
            "disk, or pass a Hugging Face repository ID"
        )
    return model


def is_local_model(model: str) -> bool:
    path_without_selector = re.sub(r"(?<=..):[\w./-]+$", "", model)
    return (
        path_without_selector.endswith(".gguf") or Path(path_without_selector).expanduser().exists()
    )


def distribute_model(session: Any, model_path: str) -> str:
    """Send the model at `model_path` to the executors, and return its name in `SparkFiles`."""
    path = Path(model_path).absolute()
    # Cache by SparkContext in classic Spark: it outlives its sessions and rejects duplicate names.
    session_or_context = session if is_connect_session(session) else session.sparkContext
    return _add_model_files(session_or_context, path, path.stat().st_mtime_ns)


def is_connect_session(session: Any) -> bool:
    return ".connect." in type(session).__module__


@functools.cache
def _add_model_files(session_or_context: Any, path: Path, mtime_ns: int) -> str:
    """Add every shard of the model at `path` to a session or context, and return its file name."""
    # Spark identifies a file only by name, and two models can both be named model.gguf.
    prefix = hashlib.sha256(f"{path}{mtime_ns}".encode()).hexdigest()[:12]
    staging_directory = Path(tempfile.mkdtemp(prefix="constrain-spark-"))
    atexit.register(shutil.rmtree, staging_directory, ignore_errors=True)
    for shard_path in path.parent.glob(
        _SHARD_SUFFIX_PATTERN.sub("-?????-of-?????.gguf", glob.escape(path.name))
    ):
        staged_path = staging_directory / _build_staged_name(prefix, shard_path)
        try:
            staged_path.hardlink_to(shard_path.resolve())
        except OSError:
            # A hard link cannot cross file systems.
            shutil.copyfile(shard_path, staged_path)
        if is_connect_session(session_or_context):
            session_or_context.addArtifacts(str(staged_path), file=True)
        else:
            session_or_context.addFile(str(staged_path))
    return _build_staged_name(prefix, path)


def _build_staged_name(prefix: str, path: Path) -> str:
    """Return `prefix` with the shard suffix of `path`, or with ".gguf".

    Spark parses a file name as a URL, so it could misinterpret the original name.
    """
    shard_suffix = _SHARD_SUFFIX_PATTERN.search(path.name)
    return prefix + (shard_suffix[0] if shard_suffix else ".gguf")
