"""Sources of model files: local directories and Hugging Face repositories."""

import contextlib
import json
import os
import re
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import filelock
import huggingface_hub
import platformdirs
from huggingface_hub import errors as hub_errors

from constrain.errors import UnsupportedModel

CONVERTER_INPUT_PATTERN = re.compile(r"[^/]*\.(json|jinja)|model[^/]*\.safetensors")
_HUB_TIMEOUT_SECONDS = 10
"""A longer timeout tolerates slow connections, but delays the offline fallback to the cache."""


class ModelSource(NamedTuple):
    name: str
    filenames: list[str]
    fetch_files: Callable[[list[str]], Path]
    """Downloads the named files if necessary, and returns their directory."""
    fingerprint: str
    """A cache key that changes when an input file of the converter changes."""
    commit: str = ""


class _RepositoryListing(NamedTuple):
    commit: str
    filenames: list[str]
    input_hashes: str = ""
    """The hashes of the converter's input files, or "" if they are unavailable."""


def get_cache_directory() -> Path:
    return Path(os.environ.get("CONSTRAIN_CACHE") or platformdirs.user_cache_dir("constrain"))


def create_directory_source(path: Path) -> ModelSource:
    files = sorted(entry for entry in path.iterdir() if entry.is_file())
    input_files = [file for file in files if CONVERTER_INPUT_PATTERN.fullmatch(file.name)]
    file_stats = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in input_files]
    # A repository can have one subdirectory per quantization.
    filenames = [
        file.relative_to(path).as_posix() for file in (*files, *sorted(path.glob("*/*.gguf")))
    ]
    return ModelSource(path.name, filenames, lambda _: path, repr((str(path), file_stats)))


def create_repository_source(name: str, revision: str | None) -> ModelSource:
    listing = _fetch_listing(name, revision or "main")

    def fetch_files(filenames: list[str]) -> Path:
        try:
            # With a commit hash as the revision, a cached file requires no connection.
            paths = [
                huggingface_hub.hf_hub_download(name, filename, revision=listing.commit)
                for filename in filenames
            ]
        except hub_errors.LocalEntryNotFoundError as error:
            raise UnsupportedModel(
                f"Hugging Face is unreachable, and {name} has not been downloaded with "
                f"{', '.join(filenames)}"
            ) from error
        except hub_errors.HfHubHTTPError as error:
            raise UnsupportedModel(f"cannot download {name}: {error}") from error
        except OverflowError as error:
            raise UnsupportedModel(
                f"cannot download {name}: {error}; set HF_HUB_ETAG_TIMEOUT and "
                "HF_HUB_DOWNLOAD_TIMEOUT to at most 2000000 seconds"
            ) from error
        return Path(paths[0]).parents[filenames[0].count("/")]

    return ModelSource(
        name, listing.filenames, fetch_files, listing.input_hashes or listing.commit, listing.commit
    )


def _fetch_listing(name: str, revision: str) -> _RepositoryListing:
    """Fetch and cache a repository's listing, so that `name` resolves identically offline."""
    cache_path = (
        get_cache_directory() / "listings" / urllib.parse.quote(f"{name}@{revision}.json", safe="@")
    )
    try:
        model_info = huggingface_hub.model_info(
            name, revision=revision, timeout=_HUB_TIMEOUT_SECONDS, files_metadata=True
        )
    except hub_errors.RevisionNotFoundError as error:
        raise UnsupportedModel(f"{name} has no revision {revision}") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        # The hub reports a private repository as missing without its token, but it may be cached.
        if cached_listing := _find_cached_listing(name, revision, cache_path):
            return cached_listing
        raise UnsupportedModel(
            f"{name} is neither a local path nor a repository that you can read on Hugging Face; "
            "check the name, or log in with `hf auth login`"
        ) from error
    except Exception as error:
        if cached_listing := _find_cached_listing(name, revision, cache_path):
            return cached_listing
        reason = str(error).strip().partition("\n")[0] or repr(error)
        raise UnsupportedModel(f"cannot get {name} from Hugging Face: {reason}") from error

    files = model_info.siblings or ()
    hashes = {
        file.rfilename: file.blob_id
        for file in files
        if CONVERTER_INPUT_PATTERN.fullmatch(file.rfilename)
    }
    input_hashes = repr(sorted(hashes.items())) if hashes and all(hashes.values()) else ""
    listing = _RepositoryListing(
        str(model_info.sha), [file.rfilename for file in files], input_hashes
    )
    # A read-only cache directory must not prevent loading the models in it.
    with contextlib.suppress(OSError):
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache_path.with_suffix(".lock")):
            cache_path.with_suffix(".partial").write_text(json.dumps(listing))
            cache_path.with_suffix(".partial").replace(cache_path)
    return listing


def _find_cached_listing(name: str, revision: str, cache_path: Path) -> _RepositoryListing | None:
    """Return the listing at `cache_path`, else one built from the hub's cache, else None."""
    if cache_path.exists():
        return _RepositoryListing(*json.loads(cache_path.read_bytes()))
    # Another program may have populated the hub's cache.
    for snapshot in _list_cached_revisions(name):
        is_default_candidate = revision == "main" and not snapshot.refs
        if is_default_candidate or revision in (snapshot.commit_hash, *snapshot.refs):
            paths = (file.file_path.relative_to(snapshot.snapshot_path) for file in snapshot.files)
            return _RepositoryListing(snapshot.commit_hash, [path.as_posix() for path in paths])
    return None


def _list_cached_revisions(name: str) -> list[huggingface_hub.CachedRevisionInfo]:
    """Return the cached revisions of `name`: those with a branch or tag first, then the newest."""
    try:
        repositories = huggingface_hub.scan_cache_dir().repos
    except hub_errors.CacheNotFound:
        return []
    matching_repositories = (
        repository
        for repository in repositories
        if (repository.repo_type, repository.repo_id) == ("model", name)
    )
    revisions = [
        revision for repository in matching_repositories for revision in repository.revisions
    ]
    return sorted(
        revisions, key=lambda revision: (bool(revision.refs), revision.last_modified), reverse=True
    )
