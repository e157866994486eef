"""Encoding detection and decoding of text files."""

import warnings

import charset_normalizer
import webencodings

from constrain import InputWarning, InvalidInput

_UNICODE_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_BOMLESS_UTF16_ENCODINGS = ["utf_16_le", "utf_16_be"]
_FALLBACK_ENCODING = "cp1252"
_MAX_MESS_RATIO = 0.5
"""The default threshold of charset_normalizer rejects short texts with a few curly quotes."""


def detect_encoding(source_name: str, data: bytes) -> str:
    """Return the encoding of `data`: a UTF encoding or, with an `InputWarning`, Windows-1252.

    `data` must end at a character boundary. Raises `InvalidInput` if none of the encodings matches.
    """
    # Almost any bytes decode as Chinese in UTF-16, so without a BOM require null bytes.
    unicode_candidates = (
        _UNICODE_ENCODINGS + _BOMLESS_UTF16_ENCODINGS if b"\0" in data else _UNICODE_ENCODINGS
    )
    for candidates in (unicode_candidates, [_FALLBACK_ENCODING]):
        match = charset_normalizer.from_bytes(
            data, cp_isolation=candidates, threshold=_MAX_MESS_RATIO, preemptive_behaviour=False
        ).best()
        if match is not None:
            break
    if match is None or str(match).count("\0") > max(2, len(data) / 100):
        raise InvalidInput(
            f"{source_name} is not text in UTF-8, UTF-16 or Windows-1252; if it is text, specify "
            "its "
            "encoding with --encoding, such as cp1251 or shift_jis"
        )
    if match.encoding == _FALLBACK_ENCODING:
        emit_input_warning(
            f"reading {source_name} as Windows-1252; for another encoding, pass --encoding"
        )
    return match.encoding


def lookup_encoding(label: str | None) -> str | None:
    """Return the codec name for a charset `label`, or None if it is unknown or "us-ascii".

    Labels are interpreted as in browsers: iso-8859-1 means Windows-1252, and gb2312 means GBK.
    """
    web_encoding = webencodings.lookup(label or "")
    if web_encoding is None or label == "us-ascii":
        return None
    return "gb18030" if web_encoding.name == "gbk" else str(web_encoding.codec_info.name)


def decode_text(source_name: str, data: bytes, encoding: str | None) -> str:
    """Decode `data` and normalize its newlines. If `encoding` is None, it is detected."""
    encoding = encoding or detect_encoding(source_name, data)
    try:
        text = data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise InvalidInput(
            f"{source_name} is not valid {encoding} ({error}); pass --encoding"
        ) from None
    return normalize_newlines(text.removeprefix("\ufeff"))


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def emit_input_warning(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=2)
