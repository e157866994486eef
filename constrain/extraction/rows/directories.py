"""A directory as an input source: one row per file, or one partitioned Parquet table."""

import functools
import hashlib
import os
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from constrain import InvalidInput
from constrain.extraction.documents import document_reader
from constrain.extraction.rows import json_rows
from constrain.extraction.rows.reader_options import ReaderOptions

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".log")
_SYSTEM_FILENAMES = ("thumbs.db", "desktop.ini")


def _is_hidden(name: str) -> bool:
    # Word creates a lock file with the prefix ~$ for each open document.
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_FILENAMES


class DirectorySource:
    is_repeatable = True

    def __init__(
        self, path: Path, reader_options: ReaderOptions, output_path: Path | None = None
    ) -> None:
        """Exclude `output_path` and its sidecar files from the input."""
        self.name = str(path)
        self._path = path
        self._reader_options = reader_options
        self._output_path = output_path and output_path.resolve()

    def _is_output_file(self, path: Path) -> bool:
        output_path = self._output_path
        if output_path is None or path.parent.resolve() != output_path.parent:
            return False
        sidecar_prefixes = (f"{output_path.name}.constrain-", f"{output_path.name}.corrections.")
        return path.name == output_path.name or path.name.startswith(sidecar_prefixes)

    def _walk_directory(self, directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
        if directory.resolve() in ancestors:
            # A symbolic link to an ancestor would cause infinite recursion.
            return
        for path in directory.iterdir():
            if _is_hidden(path.name) or self._is_output_file(path):
                continue
            if path.is_dir():
                yield from self._walk_directory(path, (*ancestors, directory.resolve()))
            else:
                yield path.relative_to(self._path)

    @functools.cached_property
    def _relative_paths(self) -> list[Path]:
        paths = sorted(self._walk_directory(self._path, ()))
        if not paths:
            raise InvalidInput(f"{self.name} has no files")
        return paths

    @functools.cached_property
    def _parquet_parts(self) -> list[Path]:
        """The Parquet files, if the directory contains only those and markers such as _SUCCESS."""
        parts = [path for path in self._relative_paths if not path.name.startswith("_")]
        is_table = self._reader_options.format == "parquet" or all(
            part.suffix == ".parquet" for part in parts
        )
        return parts if is_table else []

    def contains_path(self, path: Path) -> bool:
        """Return True if writing to `path` would overwrite an input document."""
        is_inside = path.resolve().is_relative_to(self._path.resolve())
        return is_inside and path.suffix.lower() in (
            *TEXT_SUFFIXES,
            *document_reader.FILE_TYPE_BY_SUFFIX,
            ".parquet",
        )

    def compute_fingerprint(self, suffixes: Container[str] | None = None) -> str:
        """Hash the names and contents of all files, or only of those with one of `suffixes`."""
        digest = hashlib.sha256()
        for path in self._relative_paths:
            if suffixes is not None and path.suffix.lower() not in suffixes:
                continue
            digest.update(os.fsencode(path.as_posix()) + b"\0")
            # An unreadable file produces an error row later, so only its name is hashed.
            if (self._path / path).is_file() and os.access(self._path / path, os.R_OK):
                with (self._path / path).open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        if self._parquet_parts:
            parts = [self._path / part for part in self._parquet_parts]
            return json_rows.read_parquet_parts(self._path, parts)
        return map(self._create_row, self._relative_paths)

    def _create_row(self, relative_path: Path) -> dict[str, Any]:
        return create_document_row(
            relative_path.as_posix(), self._path / relative_path, self._reader_options
        )


def create_document_row(
    document_name: str, source: Path | bytes, reader_options: ReaderOptions
) -> dict[str, Any]:
    """Return a row whose text column contains a lazily loaded `DocumentFile`."""
    file = document_reader.DocumentFile(
        document_name, source, reader_options.encoding, reader_options.format == "text"
    )
    return {"id": document_name, reader_options.text_column: file}
