"""File type detection and dispatch to the readers. No link is fetched and no code is executed."""

import functools
import hashlib
import io
import os
from pathlib import Path, PurePath
from typing import Any

import filetype

from constrain import ConstrainError, InvalidInput
from constrain.errors import import_optional_module
from constrain.extraction.documents import archives, images, mail, rtf, text_decoding
from constrain.extraction.documents.document import Document
from constrain.extraction.limits import MAX_DOCUMENT_BYTES

FILE_TYPE_BY_SUFFIX = {
    **{
        f".{file_type}": file_type
        for file_type in ("pdf", "docx", "pptx", "odt", "rtf", "eml", "msg")
    },
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    ".mht": "eml",
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp"), "image"),
}
_FILE_TYPE_BY_SIGNATURE = {
    **dict.fromkeys(("png", "apng", "jpg", "tif", "webp"), "image"),
    "pdf": "pdf",
    "rtf": "rtf",
}
_UNSUPPORTED_TYPE_MESSAGES = {
    **dict.fromkeys(("heic", "avif"), "an image in an unsupported format; save it as JPEG"),
    **dict.fromkeys(("gz", "7z", "rar", "xz"), "an archive; unpack it"),
}
_ZIP_SIGNATURE = b"PK\x03\x04"
_COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_MAX_ATTACHMENT_DEPTH = 5


def detect_file_type(source_name: str, leading_bytes: bytes) -> str | None:
    """Return the document type from the file's signature or suffix.

    Returns None for plain text, tables and zip archives without a document suffix. Raises
    `InvalidInput` for an unsupported format.
    """
    signature = filetype.guess_extension(leading_bytes)
    type_from_suffix = FILE_TYPE_BY_SUFFIX.get(PurePath(source_name).suffix.lower())
    if signature in _UNSUPPORTED_TYPE_MESSAGES:
        raise InvalidInput(f"{source_name} is {_UNSUPPORTED_TYPE_MESSAGES[signature]}")
    if leading_bytes.startswith(_COMPOUND_FILE_SIGNATURE) and type_from_suffix != "msg":
        raise InvalidInput(
            f"{source_name} is an old or encrypted Office file; save it as DOCX or xlsx"
        )
    if signature in ("bmp", "gif") and b"\0" in leading_bytes:
        # These signatures are two or three letters, which a text file can also start with.
        return "image"
    return _FILE_TYPE_BY_SIGNATURE.get(signature) or type_from_suffix


def detect_archive_type(member_names: list[str]) -> str | None:
    """Return the Office file type that `member_names` indicates, or None for any other archive."""
    if archives.find_docx_main_part(member_names):
        return "docx"
    type_by_part_name = {
        "ppt/presentation.xml": "pptx",
        "xl/workbook.xml": "xlsx",
        "content.xml": "odt",
    }
    return next(
        (
            file_type
            for part_name, file_type in type_by_part_name.items()
            if part_name in member_names
        ),
        None,
    )


class DocumentFile:
    """A lazily loaded document, so that a run can skip it without parsing it."""

    def __init__(
        self,
        name: str,
        source: Path | bytes,
        encoding: str | None = None,
        is_plain_text: bool = False,
    ) -> None:
        self.name = name
        self._source = source
        self._encoding = encoding
        self._is_plain_text = is_plain_text

    @functools.cached_property
    def _data(self) -> bytes:
        """The file's bytes, cached so that the digest and the text come from the same version."""
        if isinstance(self._source, bytes):
            return self._source
        if not self._source.is_file():
            raise InvalidInput(f"{self.name} is missing, a broken link, or not a regular file")
        _validate_file_size(self.name, self._source.stat().st_size)
        try:
            return self._source.read_bytes()
        except OSError as error:
            raise InvalidInput(f"{self.name} cannot be opened: {error.strerror}") from None

    @functools.cached_property
    def digest(self) -> str:
        try:
            return hashlib.sha256(self._data).hexdigest()
        except InvalidInput as error:
            # The row records this error, and is processed again when the digest changes.
            return hashlib.sha256(str(error).encode(errors="replace")).hexdigest()

    def copy_unloaded(self) -> DocumentFile:
        """Return a copy without the cached file content."""
        return DocumentFile(self.name, self._source, self._encoding, self._is_plain_text)

    def read_text(self) -> Document:
        """Parse the file and return its text. Raises `InvalidInput` if it is unreadable."""
        data = self._data
        # Release the bytes, because many rows can be queued for the model at the same time.
        self.digest = hashlib.sha256(data).hexdigest()
        del self._data
        if self._is_plain_text:
            return Document(text_decoding.decode_text(self.name, data, self._encoding))
        return _DocumentReader(depth=0).read_bytes(self.name, data, self._encoding)

    @property
    def has_pages(self) -> bool:
        try:
            return not self._is_plain_text and detect_file_type(self.name, self._data) in (
                "pdf",
                "image",
            )
        except InvalidInput:
            return False

    def render_page(self, page_number: int) -> Any:
        """Render page `page_number` (1-based) of a PDF or an image as a Pillow image."""
        is_pdf = detect_file_type(self.name, self._data) == "pdf"
        reader = _import_reader("pdf") if is_pdf else images
        return reader.render_page(self.name, self._data, page_number)


def read_document(path: str | os.PathLike[str], *, encoding: str | None = None) -> Document:
    """Return the text of a file, exactly as `constrain extract` passes it to the model.

    Args:
        path: A PDF, an image, an Office file, an HTML page, an email or a plain text file.
        encoding: The encoding of plain text or HTML, if not UTF-8, UTF-16 or Windows-1252.
    """
    return DocumentFile(os.fspath(path), Path(path), encoding).read_text()


def _import_reader(module_name: str) -> Any:
    return import_optional_module(f"constrain.extraction.documents.{module_name}", "documents")


def _validate_file_size(source_name: str, byte_count: int) -> None:
    if byte_count > MAX_DOCUMENT_BYTES:
        raise InvalidInput(
            f"{source_name} is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MB"
        )


class _DocumentReader:
    """A reader for any supported file type. `depth` is the attachment nesting level."""

    def __init__(self, depth: int) -> None:
        self._depth = depth

    def read_bytes(self, source_name: str, data: bytes, encoding: str | None) -> Document:
        """Parse `data` as a document. Any failure raises a `ConstrainError` with the cause."""
        _validate_file_size(source_name, len(data))
        if self._depth > _MAX_ATTACHMENT_DEPTH:
            raise InvalidInput(
                f"{source_name} exceeds the attachment nesting limit of {_MAX_ATTACHMENT_DEPTH} "
                "levels"
            )
        if data.startswith(b"PAR1"):
            raise InvalidInput(f"{source_name} is a Parquet table; pass it as a separate input")
        file_type = detect_file_type(source_name, data)
        member_names = []
        if data.startswith(_ZIP_SIGNATURE):
            member_names = archives.list_archive_members(
                source_name, io.BytesIO(data), MAX_DOCUMENT_BYTES
            )
            if (file_type := detect_archive_type(member_names)) is None:
                raise InvalidInput(f"{source_name} is an archive; unpack it")
        try:
            document = self._dispatch_by_type(file_type, source_name, data, encoding, member_names)
        except ConstrainError:
            raise
        except Exception as error:
            # The parsing libraries raise arbitrary exception types for a damaged file.
            raise InvalidInput(
                f"{source_name} is damaged, or is not a valid {file_type} file: {error}"
            ) from error
        if document.unread and not document.strip():
            raise InvalidInput(
                f"{source_name} has no readable text: {'; '.join(document.unread[:3])}"
            )
        return document

    def _dispatch_by_type(
        self,
        file_type: str | None,
        source_name: str,
        data: bytes,
        encoding: str | None,
        member_names: list[str],
    ) -> Document:
        embedded_reader = _DocumentReader(self._depth + 1)
        document: Document
        match file_type:
            case "pdf":
                document = _import_reader("pdf").read_pdf(source_name, data)
            case "image":
                document = images.read_image(source_name, data)
            case "docx":
                document = _import_reader("docx").read_docx(
                    data, archives.find_docx_main_part(member_names), embedded_reader
                )
            case "html":
                html = _import_reader("html")
                document = html.read_html(
                    html.decode_html(source_name, data, encoding), embedded_reader.read_image
                )
            case "eml":
                document = mail.read_eml(source_name, data, embedded_reader)
            case "msg":
                document = mail.read_msg(data, embedded_reader)
            case "xlsx":
                document = _import_reader("xlsx").read_workbook(data, embedded_reader)
            case "pptx":
                document = _import_reader("pptx").read_pptx(data, embedded_reader)
            case "odt":
                document = _import_reader("open_document").read_odt(data, embedded_reader)
            case "rtf":
                document = rtf.read_rtf(data, embedded_reader)
            case _:
                document = Document(text_decoding.decode_text(source_name, data, encoding))
        return document

    def read_part(self, part_name: str, data: bytes, encoding: str | None = None) -> Document:
        """Read an attachment or embedded file, reporting a failure in `Document.unread`."""
        try:
            return self.read_bytes(part_name, data, encoding)
        except ConstrainError as error:
            return Document("", [f"an embedded part was not read: {error}"])

    def read_image(self, image_name: str, data: bytes) -> Document:
        return images.read_embedded_image(image_name, data)
