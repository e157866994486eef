"""Rendering of the review page as one HTML document with inline CSS and JavaScript."""

import base64
import hashlib
import importlib.resources
import json
import string
from typing import Any

from constrain.extraction.review.review import ReviewService

_SCRIPT_NAMES = ("elements.js", "connection.js", "source.js", "form.js", "page.js")


def _read_asset(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _render_html(data: Any, csp_sources: str) -> str:
    """Return the page with `data` embedded. `csp_sources` restricts its requests and images."""
    script = "\n".join(map(_read_asset, _SCRIPT_NAMES))
    return string.Template(_read_asset("page.html")).substitute(
        style=_read_asset("page.css"),
        script=script,
        csp_sources=csp_sources,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Escaping "<" prevents a document's text from closing the script element.
        data=json.dumps(data).replace("<", "\\u003c"),
    )


def render_server_page() -> str:
    return _render_html(None, "'self'")


def render_standalone_page(review: ReviewService) -> str:
    """Return a read-only page that embeds all records and their texts."""
    records = [record | {"pageCount": 0} for record in review.iterate_records()]
    return _render_html({"recordList": review.list_records(), "records": records}, "'none'")
