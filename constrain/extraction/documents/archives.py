"""Helpers for Office files, which are zip archives."""

import re
import zipfile
from typing import IO

from constrain import InvalidInput


def list_archive_members(source_name: str, file: IO[bytes], max_unpacked_bytes: int) -> list[str]:
    """Return the member names of the zip archive `file`.

    Raises `InvalidInput` if the archive is damaged or unpacks to more than `max_unpacked_bytes`.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
        raise InvalidInput(f"{source_name} is damaged: {error}") from None
    # The declared sizes are a safe bound, because zipfile never reads past them.
    unpacked_bytes = sum(member.file_size for member in members)
    if unpacked_bytes > max_unpacked_bytes:
        raise InvalidInput(
            f"{source_name} unpacks to {unpacked_bytes >> 20:,} MB, which exceeds the limit of "
            f"{max_unpacked_bytes >> 20:,} MB"
        )
    return [member.filename for member in members]


def find_docx_main_part(member_names: list[str]) -> str | None:
    """Return the name of the main DOCX part, or None if `member_names` has none."""
    return next(
        (name for name in member_names if re.fullmatch(r"word/document\d*\.xml", name)), None
    )
