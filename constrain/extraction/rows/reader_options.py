"""Options for reading an input source."""

import codecs
from dataclasses import dataclass

from constrain import InvalidInput

INPUT_FORMATS = ("csv", "tsv", "jsonl", "json", "xlsx", "parquet", "text", "lines")


@dataclass(frozen=True)
class ReaderOptions:
    """The format options of an input. An option that is None is detected from the file."""

    column: str | None = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quotes: bool = True
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *INPUT_FORMATS):
            raise InvalidInput(
                f"format must be one of {', '.join(INPUT_FORMATS)}, not {self.format!r}"
            )
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InvalidInput(f"--encoding {self.encoding} is not a known encoding") from None

    @property
    def text_column(self) -> str:
        return self.column or "text"
