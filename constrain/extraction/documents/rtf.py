"""RTF reader. The text is that of the document with all tracked changes accepted."""

import contextlib
import itertools
import re
from dataclasses import dataclass, replace

from constrain.extraction.documents import text_formatting
from constrain.extraction.documents.document import Document, join_documents
from constrain.extraction.documents.mail import EmbeddedContentReader
from constrain.extraction.documents.text_decoding import lookup_encoding

_TOKEN = re.compile(
    rb"\\(?P<word>[a-zA-Z]+)(?P<number>-?\d{1,10})? ?|(?P<codes>(?:\\'[0-9a-fA-F]{2}[\r\n]*)+)"
    rb"|\\(?P<symbol>.)|(?P<brace>[{}])|(?P<text>[^\\{}\r\n]+)",
    re.DOTALL,
)
_TEXT_BY_CONTROL_WORD = {
    **dict.fromkeys(("par", "line", "sect", "page", "row", "nestrow", "\n", "\r"), "\n"),
    **dict.fromkeys(("cell", "nestcell"), text_formatting.CELL_DELIMITER),
    "tab": "\t",
    "~": " ",
    "_": "-",
    "emdash": "—",
    "endash": "–",
    "bullet": "•",
    "lquote": "‘",
    "rquote": "’",
    "ldblquote": "“",
    "rdblquote": "”",
    "\\": "\\",
    "{": "{",
    "}": "}",
    "emspace": " ",
    "enspace": " ",
}
_SEPARATE_TEXT_GROUPS = re.compile(r"(header|footer)[lrf]?|footnote|shptxt|dptxbxtext|annotation")
"""Groups whose text is displayed outside the paragraph that contains them."""
_CONTAINER_GROUPS = re.compile(r"shpinst|shppict|do|ud|pntext|listtext|nesttableprops")
_NON_CONTENT_GROUPS = re.compile(
    r"fonttbl|colortbl|stylesheet|info|generator|list\w*table|listpicture|\w+tbl|fldinst|sn|bkmk\w+"
    r"|nonshppict|shprslt|nonesttables|pn\w*|def[cp][ha]p|themedata|colorschememapping|latentstyles"
    r"|datastore|userprops|a?ftnsepc?|a?ftncn|a(tn|trf)\w+|picprop|blipuid|mmathPr|docvar|template"
    r"|wgrffmtfilter|xmlopen|datafield|cs|fchars|lchars|background|flymaincnt\w*|pgdsc\w*|htmltag"
)
_UNSUPPORTED_GROUP_DESCRIPTIONS = {
    "objdata": "an embedded object",
    "formfield": "a form field",
    "moMath": "an equation",
}
_SUPPORTED_IMAGE_TYPES = ("pngblip", "jpegblip")
_CODE_PAGES = {77: "macintosh", 128: "sjis", 129: "euc-kr", 134: "gbk", 136: "big5", 161: "cp1253"}
_CODE_PAGES |= {162: "cp1254", 177: "cp1255", 178: "cp1256", 186: "cp1257", 204: "cp1251"}
_CODE_PAGES |= {163: "cp1258", 222: "dos-874", 238: "cp1250"}
"""The encoding for each font character set (fcharset)."""

type _Run = tuple[tuple[bool, bool], str]
"""A text run as ((is_superscript, is_strikethrough), text)."""


@dataclass
class _Group:
    """The formatting state of one brace-delimited group."""

    runs: list[_Run] | None
    """The list that receives the group's text, or None if the text is not displayed."""
    unsupported_description: str | None = None
    font: int = 0
    fallback_length: int = 1
    is_hidden: bool = False
    is_superscript: bool = False
    is_strikethrough: bool = False


def read_rtf(data: bytes, embedded_reader: EmbeddedContentReader) -> Document:
    reader = _RtfReader()
    position = 0
    while reader.groups and (token := _TOKEN.search(data, position)):
        position = token.end()
        if token["word"] == b"bin":
            byte_count = int(token["number"] or 0)
            reader.write_text(data[position : position + byte_count].hex())
            position += max(byte_count, 0)
        else:
            reader.accept_token(
                token, is_first_in_group=data[token.start() - 1 : token.start()] == b"{"
            )
    skipped_parts = reader.skipped_parts + ["the file is truncated"] * (len(reader.groups) > 1)
    image_texts = []
    for is_readable, runs in reader.images:
        with contextlib.suppress(ValueError):
            image_data = bytes.fromhex(_format_runs(runs))
            image_texts.append(
                embedded_reader.read_image("an embedded image", image_data)
                if is_readable
                else Document("", ["a drawing was not read"])
            )
    return join_documents(
        [*dict.fromkeys(map(_format_runs, reader.parts)), *image_texts, Document("", skipped_parts)]
    )


def _format_runs(runs: list[_Run]) -> str:
    runs_by_style = itertools.groupby(runs, key=lambda run: run[0])
    text = "".join(
        text_formatting.format_text_run("".join(run_text for _, run_text in style_runs), *style)
        for style, style_runs in runs_by_style
    )
    # Characters outside the Basic Multilingual Plane arrive as surrogate pairs.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text_formatting.normalize_whitespace(
        re.sub(r"\s*\| *\n", "\n", re.sub(r"\n+ \| ", " | ", text))
    )


class _RtfReader:
    def __init__(self) -> None:
        self.parts: list[list[_Run]] = [[]]
        self.images: list[tuple[bool, list[_Run]]] = []
        self.groups = [_Group(self.parts[0])]
        self.skipped_parts: list[str] = []
        self._default_encoding = "cp1252"
        self._encoding_by_font: dict[int, str] = {}
        self._is_after_asterisk = False
        self._pending_skip_count = 0
        self._footnote_count = 0

    def accept_token(self, token: re.Match[bytes], is_first_in_group: bool) -> None:
        """Update the parser state with one match of `_TOKEN`."""
        group = self.groups[-1]
        if token["brace"] == b"{":
            self.groups.append(replace(group))
        elif token["brace"]:
            self.groups.pop()
        elif token["word"]:
            control_word = token["word"].decode()
            if is_first_in_group or self._is_after_asterisk:
                self._classify_group(control_word, group)
            self._apply_control_word(control_word, int(token["number"] or 1), self.groups[-1])
        elif token["symbol"]:
            self.write_text(_TEXT_BY_CONTROL_WORD.get(token["symbol"].decode("latin-1"), ""))
        else:
            data = token["text"] or bytes.fromhex(token["codes"].replace(b"\\'", b"").decode())
            skip_count = min(self._pending_skip_count, len(data))
            self._pending_skip_count -= skip_count
            encoding = lookup_encoding(
                self._encoding_by_font.get(group.font, self._default_encoding)
            )
            self.write_text(data[skip_count:].decode(encoding or "cp1252", "replace"))
        self._is_after_asterisk = token["symbol"] == b"*"

    def write_text(self, text: str) -> None:
        group = self.groups[-1]
        if group.unsupported_description and re.search(r"[^\W_]", text):
            self.skipped_parts.append(f"{group.unsupported_description} was not read")
        elif group.runs is not None and not group.is_hidden and not group.unsupported_description:
            group.runs.append(((group.is_superscript, group.is_strikethrough), text))

    def _classify_group(self, control_word: str, group: _Group) -> None:
        """Set the destination of `group` from its first control word."""
        if group.runs is None or _CONTAINER_GROUPS.fullmatch(control_word):
            return
        if _NON_CONTENT_GROUPS.fullmatch(control_word) and (
            self._is_after_asterisk or control_word != "cs"
        ):
            group.runs = None
            group.unsupported_description = None
        elif control_word == "sv":
            # A shape property value, which is a number unless it contains an image.
            group.is_hidden = True
        elif control_word == "pict":
            self.images.append((False, []))
            self.groups[-1] = _Group(self.images[-1][1])
        elif _SEPARATE_TEXT_GROUPS.fullmatch(control_word):
            self.parts.append([])
            self.groups[-1] = _Group(self.parts[-1], font=group.font)
        elif control_word in _UNSUPPORTED_GROUP_DESCRIPTIONS or self._is_after_asterisk:
            group.unsupported_description = _UNSUPPORTED_GROUP_DESCRIPTIONS.get(
                control_word, f"a group of type {control_word!r}"
            )

    def _apply_control_word(self, control_word: str, parameter: int, group: _Group) -> None:
        match control_word:
            case "ansicpg":
                self._default_encoding = {932: "sjis", 936: "gbk", 949: "euc-kr", 950: "big5"}.get(
                    parameter, f"cp{parameter}"
                )
            case "f":
                group.font = parameter
            case "fcharset" if parameter in _CODE_PAGES:
                self._encoding_by_font[group.font] = _CODE_PAGES[parameter]
            case "uc":
                group.fallback_length = parameter
            case "u":
                self.write_text(chr(parameter % 0x10000))
                self._pending_skip_count = group.fallback_length
            case "deleted" | "v":
                group.is_hidden = bool(parameter)
            case "super" | "nosupersub" | "sub" | "up":
                group.is_superscript = control_word == "super" or (
                    control_word == "up" and parameter > 0
                )
            case "strike" | "striked":
                group.is_strikethrough = bool(parameter)
            case "plain":
                group.is_hidden = group.is_superscript = group.is_strikethrough = False
            case "chftn":
                is_inside_note = group.runs is not self.parts[0]
                self._footnote_count += not is_inside_note
                self.write_text(
                    text_formatting.to_superscript(str(self._footnote_count)) + " " * is_inside_note
                )
            case _ if (
                control_word in _SUPPORTED_IMAGE_TYPES
                and self.images
                and self.images[-1][1] is group.runs
            ):
                self.images[-1] = (True, self.images[-1][1])
            case _ if control_word in _TEXT_BY_CONTROL_WORD:
                self.write_text(_TEXT_BY_CONTROL_WORD[control_word])
