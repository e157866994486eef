"""Input sources of a run: a file or standard input in any format, a directory, or several paths."""

import codecs
import contextlib
import functools
import hashlib
import io
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from constrain import InvalidInput
from constrain.extraction.documents import (
    archives,
    document_reader,
    tables,
    text_decoding,
    xlsx_rows,
)
from constrain.extraction.limits import MAX_DOCUMENT_BYTES, MAX_WORKBOOK_BYTES
from constrain.extraction.rows import json_rows
from constrain.extraction.rows.directories import (
    TEXT_SUFFIXES,
    DirectorySource,
    create_document_row,
)
from constrain.extraction.rows.reader_options import ReaderOptions

_FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
}
_PREFIX_BYTES = 1 << 16
_ENCODING_SAMPLE_BYTES = 32 << 20


def _read_to_character_boundary(file: IO[bytes], min_byte_count: int) -> bytes:
    """Read at least `min_byte_count` bytes, stopping at a character boundary in any encoding."""
    data = file.read(min_byte_count)
    extra_bytes = b""
    while (
        max((data[-2:] + extra_bytes)[-2:], default=0) >= 0x80 and len(extra_bytes) < _PREFIX_BYTES
    ):
        if not (next_bytes := file.read(4)):
            break
        extra_bytes += next_bytes
    return data + extra_bytes


def get_file_version(path: Path) -> tuple[int, int, int]:
    """Return the inode, size and modification time of `path`, which change when it is saved."""
    file_stat = path.stat()
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns


class _PrefixedPipe(io.RawIOBase):
    """A stream that returns the bytes already consumed from a pipe, and then the rest of it."""

    def __init__(self, leading_bytes: bytes, pipe: Any) -> None:
        self._leading_bytes = io.BytesIO(leading_bytes)
        self._pipe = pipe

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._leading_bytes.readinto(buffer) or int(self._pipe.readinto1(buffer))


class FileSource:
    """An input file, or standard input if `path` is "-".

    A file is copied to a temporary snapshot, so that a concurrent save does not affect the run.
    With `is_repeatable`, a pipe is copied too.
    """

    def __init__(
        self, path: str, reader_options: ReaderOptions, is_repeatable: bool = True
    ) -> None:
        self.name = "standard input" if path == "-" else path
        self._path = Path(path)
        self._reader_options = reader_options
        self._pipe: IO[bytes] | None = None
        self._snapshot: IO[bytes] | None = None
        if path != "-" and not self._path.exists():
            raise InvalidInput(f"{path} does not exist")
        if path == "-" or not self._path.is_file():
            pipe = sys.stdin.buffer if path == "-" else self._path.open("rb")
            self._leading_bytes = _read_to_character_boundary(pipe, _PREFIX_BYTES)
            self._pipe = io.BufferedReader(_PrefixedPipe(self._leading_bytes, pipe))
            requires_seek = self._leading_bytes.startswith((b"PK", b"PAR1"))
            if is_repeatable or requires_seek or len(self._leading_bytes) < _PREFIX_BYTES:
                self._create_snapshot(self._pipe)
                self._pipe = None
        else:
            initial_version = get_file_version(self._path)
            with self._path.open("rb") as file:
                self._create_snapshot(file)
            if get_file_version(self._path) != initial_version:
                raise InvalidInput(
                    f"{path} changed while it was being copied; try again when it is completely "
                    "written"
                )

    def _create_snapshot(self, file: IO[bytes]) -> None:
        # Unbuffered, because after a failed write `close` would retry it and raise in the
        # finalizer.
        self._snapshot = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed by the finalizer
        weakref.finalize(self, self._snapshot.close)
        with open(self._snapshot.fileno(), "wb", closefd=False) as writer:
            shutil.copyfileobj(file, writer)

    @property
    def is_repeatable(self) -> bool:
        return self._pipe is None

    @property
    def is_table(self) -> bool:
        """True if the cells are text, as in CSV and xlsx, instead of JSON values."""
        return self._format in ("csv", "tsv", "xlsx")

    def contains_path(self, path: Path) -> bool:
        """Return True if writing to `path` would modify this input."""
        return self._path.is_file() and path.exists() and path.samefile(self._path)

    def _open_stream(self) -> IO[bytes]:
        if self._snapshot is not None:
            os.lseek(self._snapshot.fileno(), 0, os.SEEK_SET)
            return open(self._snapshot.fileno(), "rb", closefd=False)
        assert self._pipe is not None
        return self._pipe

    def compute_fingerprint(self) -> str:
        with self._open_stream() as file:
            content_hash = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        return hashlib.sha256(b"\0" + content_hash.digest()).hexdigest()

    @functools.cached_property
    def _leading_bytes(self) -> bytes:
        with self._open_stream() as file:
            return file.read(_PREFIX_BYTES)

    @functools.cached_property
    def _encoding(self) -> str:
        if self._reader_options.encoding or self._pipe:
            return self._reader_options.encoding or text_decoding.detect_encoding(
                self.name, self._leading_bytes
            )
        with self._open_stream() as file:
            return text_decoding.detect_encoding(
                self.name, _read_to_character_boundary(file, _ENCODING_SAMPLE_BYTES)
            )

    @functools.cached_property
    def _leading_text(self) -> str:
        return self._leading_bytes.decode(self._encoding, "ignore").lstrip("\ufeff").lstrip()

    @functools.cached_property
    def _format(self) -> str:
        return (
            self._reader_options.format
            or self._detect_binary_format()
            or self._detect_text_format()
        )

    def _detect_binary_format(self) -> str | None:
        suffix = self._path.suffix.lower()
        if self._leading_bytes.startswith(b"PAR1") or suffix == ".parquet":
            return "parquet"
        if document_reader.detect_file_type(self.name, self._leading_bytes):
            return "document"
        if not self._leading_bytes.startswith(b"PK\x03\x04"):
            return "xlsx" if suffix == ".xlsx" else None
        with self._open_stream() as file:
            member_names = archives.list_archive_members(self.name, file, MAX_WORKBOOK_BYTES)
        return (
            "xlsx"
            if document_reader.detect_archive_type(member_names) in ("xlsx", None)
            else "document"
        )

    def _detect_text_format(self) -> str:
        text_column = self._reader_options.column
        suffix = self._path.suffix.lower()
        is_array = re.match(r'\[\s*["{\]]', self._leading_text) and json_rows.is_single_array(
            self._leading_text
        )
        if _FORMAT_BY_SUFFIX.get(suffix) == "jsonl" and (
            is_array or re.match(r"\{\s*\n", self._leading_text)
        ):
            return "json"
        if suffix in _FORMAT_BY_SUFFIX:
            return _FORMAT_BY_SUFFIX[suffix]
        if suffix not in TEXT_SUFFIXES or text_column is not None:
            if is_array or self._leading_text.startswith("{"):
                return "json" if is_array else "jsonl"
            column_names = re.split(r'[,;\t|"]', self._leading_text.partition("\n")[0])
            if text_column or "text" in map(tables.normalize_column_name, column_names):
                return "csv"
        text_decoding.emit_input_warning(
            f"reading {self.name} as one text; for one text per line, pass --format lines"
        )
        return "text"

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        input_format = self._format
        if input_format in ("xlsx", "parquet", "document"):
            with self._open_stream() as file:
                yield from self._read_binary_rows(file, input_format)
            return
        encoding = "utf-8-sig" if codecs.lookup(self._encoding).name == "utf-8" else self._encoding
        is_array = json_rows.is_single_array(self._leading_text)
        try:
            with contextlib.closing(io.TextIOWrapper(self._open_stream(), encoding)) as file:
                yield from self._read_text_rows(file, input_format, is_array)
        except UnicodeError as error:
            raise InvalidInput(
                f"{self.name} is not entirely valid {self._encoding} ({error}); pass --encoding"
            ) from None

    def _read_binary_rows(self, file: IO[bytes], input_format: str) -> Iterator[dict[str, Any]]:
        reader_options = self._reader_options
        if input_format == "parquet":
            return json_rows.read_parquet(self.name, file)
        if input_format == "xlsx":
            return xlsx_rows.read_xlsx_rows(
                self.name, file, reader_options.text_column, reader_options.sheet
            )
        # One byte over the limit is sufficient to produce the size error for this row.
        data = file.read(min(os.fstat(file.fileno()).st_size, MAX_DOCUMENT_BYTES + 1))
        return iter([create_document_row(self._path.name, data, reader_options)])

    def _read_text_rows(
        self, file: IO[str], input_format: str, is_array: bool
    ) -> Iterator[dict[str, Any]]:
        reader_options = self._reader_options
        text_column = self._reader_options.text_column
        if input_format == "jsonl":
            return json_rows.read_json_lines(file, text_column)
        if input_format == "json":
            return json_rows.read_json(self.name, file, text_column, is_array)
        if input_format == "lines":
            return ({text_column: line.removesuffix("\n")} for line in file)
        if input_format == "text":
            return iter([{"id": self._path.name, text_column: file.read()}])
        delimiter = reader_options.delimiter or ("\t" if input_format == "tsv" else None)
        return tables.read_csv(self.name, file, text_column, delimiter, reader_options.quotes)


class CompositeSource:
    """Several inputs of one run. The ID of each document is its path as the user passed it."""

    is_repeatable = True

    def __init__(
        self, paths: Mapping[str, Path], reader_options: ReaderOptions, output_path: Path | None
    ) -> None:
        self.name = f"{next(iter(paths))} and {len(paths) - 1} more"
        self._paths = paths
        self._reader_options = reader_options
        self._row_sources: dict[str, FileSource | DirectorySource] = {}
        for name, path in paths.items():
            if not os.path.lexists(path):
                raise InvalidInput(f"{name} does not exist")
            is_table = path.suffix.lower() in (*_FORMAT_BY_SUFFIX, ".xlsx", ".parquet")
            if path.is_dir():
                self._row_sources[name] = DirectorySource(path, reader_options, output_path)
            elif reader_options.format != "text" and (is_table or reader_options.format):
                self._row_sources[name] = FileSource(str(path), reader_options)

    def contains_path(self, path: Path) -> bool:
        is_input_path = any(
            path.resolve() == input_path.resolve() for input_path in self._paths.values()
        )
        return is_input_path or any(
            source.contains_path(path) for source in self._row_sources.values()
        )

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, path in self._paths.items():
            source = self._row_sources.get(name)
            content_digest = (
                source.compute_fingerprint()
                if source
                else document_reader.DocumentFile(name, path).digest
            )
            digest.update(os.fsencode(name) + b"\0" + content_digest.encode())
        return digest.hexdigest()

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        for name, path in self._paths.items():
            source = self._row_sources.get(name)
            if source is None:
                yield create_document_row(name, path, self._reader_options)
                continue
            for row in source.iter_rows():
                if isinstance(
                    row.get(self._reader_options.text_column), document_reader.DocumentFile
                ):
                    row["id"] = Path(name, row["id"]).as_posix() if path.is_dir() else name
                yield row


type InputSource = FileSource | DirectorySource | CompositeSource


def open_source(
    paths: Mapping[str, Path],
    reader_options: ReaderOptions,
    is_repeatable: bool = True,
    output_path: Path | None = None,
) -> InputSource:
    """Create the source for `paths`, which maps each user-supplied name to its current path."""
    if len(paths) > 1:
        return CompositeSource(paths, reader_options, output_path)
    ((name, path),) = paths.items()
    if name != "-" and path.is_dir():
        return DirectorySource(path, reader_options, output_path)
    return FileSource(name if name == "-" else str(path), reader_options, is_repeatable)
