"""Email readers for .eml files and Outlook .msg files."""

import email.policy
import email.utils
from collections.abc import Iterator, Mapping
from email.message import EmailMessage
from typing import Any, Protocol

from constrain import InvalidInput
from constrain.errors import import_optional_module
from constrain.extraction.documents import text_decoding
from constrain.extraction.documents.document import Document, join_documents

_HEADER_NAMES = ("From", "To", "Cc", "Bcc", "Date", "Subject")
_HEADER_BY_RECIPIENT_TYPE = {1: "To", 2: "Cc", 3: "Bcc"}
# MAPI property IDs and values.
_TRANSPORT_HEADERS = 0x007D
_RECIPIENT_TYPE = 0x0C15
_SENDER_NAME = 0x0C1A
_SENDER_SMTP_ADDRESS = 0x5D01
_ATTACH_METHOD = 0x3705
_ATTACH_BY_VALUE = 1


class EmbeddedContentReader(Protocol):
    """A reader for attachments and embedded images. Failures are reported in `Document.unread`."""

    def read_part(self, part_name: str, data: bytes, encoding: str | None = None) -> Document: ...

    def read_image(self, image_name: str, data: bytes) -> Document: ...


def _format_headers(headers: Mapping[str, Any] | EmailMessage) -> str:
    return "\n".join(f"{name}: {headers[name]}" for name in _HEADER_NAMES if headers.get(name))


def _format_attachment(name: str, content: Document) -> Document:
    return join_documents([f"Attachment: {name}" if content.strip() else "", content], "\n")


def _read_html_body(html: str, embedded_reader: EmbeddedContentReader) -> Document:
    document: Document = import_optional_module(
        "constrain.extraction.documents.html", "documents"
    ).read_html(html, embedded_reader.read_image)
    return document


def read_eml(source_name: str, data: bytes, embedded_reader: EmbeddedContentReader) -> Document:
    """Return the headers, body and attachments of a MIME message.

    Raises `InvalidInput` if the message has no headers or is encrypted.
    """
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    message = email.message_from_bytes(data, policy=email.policy.default)
    if not message.keys():
        raise InvalidInput(
            f"{source_name} has no mail headers; to read it as plain text, pass --format text"
        )
    return join_documents(
        [_format_headers(message), *_iterate_part_texts(source_name, message, embedded_reader)]
    )


def _iterate_part_texts(
    source_name: str, part: EmailMessage, embedded_reader: EmbeddedContentReader
) -> Iterator[str]:
    """Yield the text of the MIME `part` and of its subparts."""
    content_type = part.get_content_type()
    charset = text_decoding.lookup_encoding(part.get_content_charset())
    filename = part.get_filename() or content_type
    subparts = [subpart for subpart in part.iter_parts() if isinstance(subpart, EmailMessage)]
    if content_type == "multipart/encrypted" or "pkcs7-mime" in content_type:
        raise InvalidInput(f"{source_name} is encrypted or opaquely signed")
    if any("Boundary" in type(defect).__name__ for defect in part.defects):
        yield Document("", [f"{source_name} is truncated or damaged, so parts may be missing"])
    if content_type == "message/rfc822":
        yield embedded_reader.read_part("attached.eml", part.get_content().as_bytes())
    elif content_type == "multipart/alternative":
        # Email clients display the last alternative that they support. The others may be stubs.
        displayable_parts = [
            subpart for subpart in subparts if subpart.get_content_type() != "text/calendar"
        ]
        versions = (
            join_documents(_iterate_part_texts(source_name, subpart, embedded_reader))
            for subpart in reversed(displayable_parts or subparts)
        )
        yield next((version for version in versions if version or version.unread), "")
    elif part.is_multipart():
        for subpart in subparts:
            yield from _iterate_part_texts(source_name, subpart, embedded_reader)
    elif content_type in ("text/plain", "text/html") and not part.is_attachment():
        body = text_decoding.decode_text(source_name, _decode_payload(part), charset)
        yield (
            _read_html_body(body, embedded_reader) if content_type == "text/html" else body.strip()
        )
    elif part.get_content_maintype() == "image" and not part.is_attachment():
        yield _format_attachment(
            filename, embedded_reader.read_image(filename, _decode_payload(part))
        )
    elif not content_type.endswith("-signature"):
        yield _format_attachment(
            filename, embedded_reader.read_part(filename, _decode_payload(part), charset)
        )


def _decode_payload(part: EmailMessage) -> bytes:
    if encoding := part["Content-Transfer-Encoding"]:
        # If whitespace follows the encoding's name, the email package does not decode the payload.
        part.replace_header("Content-Transfer-Encoding", encoding.cte)
    payload = part.get_payload(decode=True)
    return payload if isinstance(payload, bytes) else b""


def _get_outlook_headers(message: Any) -> dict[str, Any]:
    def get_string_property(property_id: int) -> str:
        return str(message.properties.str_prop_value(property_id) or "")

    # Only the transport headers contain the sender's time zone.
    transport_headers = email.message_from_string(
        get_string_property(_TRANSPORT_HEADERS), policy=email.policy.default
    )
    sender_address = get_string_property(_SENDER_SMTP_ADDRESS)
    headers = {
        "From": transport_headers["From"]
        or (
            f"{get_string_property(_SENDER_NAME)} <{sender_address}>"
            if sender_address
            else message.sender
        ),
        "Date": transport_headers["Date"]
        or (message.sent_date and email.utils.format_datetime(message.sent_date)),
        "Subject": message.subject,
    }
    for recipient in message.recipients:
        header_name = _HEADER_BY_RECIPIENT_TYPE.get(
            recipient.properties.int_prop_value(_RECIPIENT_TYPE), "To"
        )
        headers[header_name] = ", ".join(
            filter(
                None, [headers.get(header_name), f"{recipient.name} <{recipient.email_address}>"]
            )
        )
    return headers


def read_msg(data: bytes, embedded_reader: EmbeddedContentReader) -> Document:
    """Return the headers, body and attachments of an Outlook .msg file."""
    message = import_optional_module("oxmsg", "documents").Message.load(data)
    parts = [_format_headers(_get_outlook_headers(message))]
    if message.html_body:
        parts.append(_read_html_body(message.html_body, embedded_reader))
    elif message.body is None:
        parts.append(Document("", ["the email has no plain text or HTML body"]))
    else:
        parts.append(text_decoding.normalize_newlines(message.body).strip())
    for attachment in message.attachments:
        name = attachment.file_name or "an attachment"
        if attachment.properties.int_prop_value(_ATTACH_METHOD) != _ATTACH_BY_VALUE:
            parts.append(Document("", [f"{name} is an Outlook item or a link, and was not read"]))
            continue
        read_attachment = (
            embedded_reader.read_image
            if (attachment.mime_type or "").startswith("image/")
            else embedded_reader.read_part
        )
        parts.append(_format_attachment(name, read_attachment(name, attachment.file_bytes or b"")))
    return join_documents(parts)
