"""Size limits for extraction inputs."""

MAX_TEXT_CHARACTERS = 8_000_000
MAX_PAGES = 10_000
MAX_DOCUMENT_BYTES = 100 << 20
"""The limit on a document's file size, and on the unpacked size of an Office document."""
MAX_WORKBOOK_BYTES = 1 << 30
"""The limit on the unpacked size of an xlsx file that is read as a table."""
