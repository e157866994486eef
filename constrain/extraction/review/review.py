"""The queries and edit operations of the review page, independent of HTTP."""

import json
import threading
import unicodedata
from collections.abc import Iterator
from typing import Any, Literal

import pydantic
import regex

from constrain import InvalidInput, InvalidOption
from constrain.compiler.json_schema.outline import format_json
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.pipeline.annotated_value import AnnotatedValue
from constrain.extraction.review import corrected_records, forms, values
from constrain.extraction.review.reviewed_output import ReviewedOutput, ReviewInputs
from constrain.extraction.runs import stored_output
from constrain.extraction.runs.corrections import CorrectionStage
from constrain.extraction.runs.digests import compute_value_digest
from constrain.utils.json_lexer import JsonPath

_STATE_ORDER = ("recheck", "error", "doubtful", "edited", "ok", "empty", "aside", "checked")
_RECORD_KEY_ADAPTER = pydantic.TypeAdapter(tuple[str, int, str | None])
_COMBINING_MARK_PATTERN = regex.compile(r"\p{M}")


class RecordPendingError(Exception):
    """A run is rewriting the output and has not reached the requested record yet."""


class EditRequest(pydantic.BaseModel):
    """One edit from the review page, which also queues these keys in the browser's storage."""

    name: str
    """The idempotency key. A request that is sent twice is applied once."""
    key: str
    """The key of the record, as returned by `ReviewService.list_records`."""
    action: Literal["type", "select", "put", "add", "remove", "insert", "check"]
    path: list[str | pydantic.NonNegativeInt] = []
    item: str | None = None
    """The digest of the list item that contains `path`, as last rendered by the page."""
    text: str = ""
    """The typed or selected text, or JSON for the actions "put" and "insert"."""
    stage: CorrectionStage | None = None
    """The stage to set, for example on undo. None derives it from the action."""


def normalize_search_text(text: str) -> str:
    """Return `text` in lowercase, without accents and with collapsed whitespace."""
    unaccented_text = (
        text
        if text.isascii()
        else _COMBINING_MARK_PATTERN.sub("", unicodedata.normalize("NFKD", text))
    )
    return " ".join(unaccented_text.lower().split())


class ReviewService:
    """Thread-safe access to the records and corrections of one output."""

    def __init__(self, review_inputs: ReviewInputs) -> None:
        self._review_inputs = review_inputs
        self._lock = threading.RLock()
        self._preloaded_output: ReviewedOutput | None = None
        """The output for which `preload_texts` last completed."""
        self._next_item_digests: dict[tuple[str, str], str] = {}
        """The digest of a list item after an edit, by record key and digest before the edit."""
        self._set_output(ReviewedOutput(review_inputs))
        if (
            not any(self._output.rows)
            and self._output.records
            and not stored_output.read_run_metadata(review_inputs.output_path)
        ):
            raise InvalidOption(
                f"{review_inputs.output_path} has no state file that names its input; pass --input"
            )

    def _set_output(self, output: ReviewedOutput) -> None:
        if output.constraint is None:
            raise InvalidOption(
                f"{self._review_inputs.output_path} has no stored schema; pass --schema"
            )
        self._output = output
        self._constraint: JsonConstraint = output.constraint
        self._record_keys = [
            format_json([*key, identity.text_digest])
            for key, identity in zip(output.record_keys, output.identities, strict=True)
        ]
        self._index_by_key = {key: index for index, key in enumerate(self._record_keys)}
        self._search_text_cache: dict[int, str] = {}
        self._state_cache: dict[int, str] = {}
        # Edits do not update the order, so that the list is stable during a review.
        self._display_order = sorted(range(len(self._record_keys)), key=self._get_sort_key)

    def _get_sort_key(self, index: int) -> tuple[int, float]:
        confidences = (self._output.records[index].get("confidence") or {}).values()
        return _STATE_ORDER.index(self._get_state(index)), min(confidences, default=1)

    def refresh_output(self) -> ReviewedOutput:
        """Return the output, after reloading any changes from another run or another server."""
        with self._lock:
            if self._output.has_new_records:
                self._set_output(ReviewedOutput(self._review_inputs))
            elif self._output.has_new_corrections:
                self._output.reload_corrections()
                self._search_text_cache.clear()
                self._state_cache.clear()
            return self._output

    def preload_texts(self, stop_event: threading.Event | None = None) -> None:
        """Load all texts into the search cache, stopping early if `stop_event` is set.

        The lock is not held while a document is read, because that can be slow.
        """
        output = self._output
        for index in self._display_order:
            if stop_event is not None and stop_event.is_set():
                return
            output.get_text(index)
            with self._lock:
                if output is self._output:
                    self._search_text_cache.pop(index, None)
                    self._get_search_text(index)
        self._preloaded_output = output

    def _get_state(self, index: int) -> str:
        """Return the review state of the record at `index`, which is one of `_STATE_ORDER`."""
        if index not in self._state_cache:
            correction_match = self._output.correction_matches.get(index)
            state = str(self._output.records[index]["status"])
            if correction_match is not None:
                is_checked = correction_match.correction.stage == "ok"
                state = {"ok": "checked", "aside": "aside"}.get(
                    correction_match.correction.stage, "edited"
                )
                validation_errors = is_checked and self._constraint.collect_validation_errors(
                    self._get_current_value(index)
                )
                state = "recheck" if correction_match.is_stale or validation_errors else state
            self._state_cache[index] = state if state in _STATE_ORDER else "doubtful"
        return self._state_cache[index]

    def _get_current_value(self, index: int) -> Any:
        correction_match = self._output.correction_matches.get(index)
        if correction_match is None or correction_match.is_stale:
            return values.get_initial_value(self._output.records[index], self._constraint.view)
        record = self._output.records[index]
        return values.get_corrected_value(
            record, correction_match.correction, self._constraint.view
        )

    def _get_search_text(self, index: int) -> str:
        if index not in self._search_text_cache:
            scalar_texts = [
                str(scalar.content)
                for _, scalar in AnnotatedValue.from_value(
                    self._get_current_value(index)
                ).iterate_scalars()
            ]
            text = self._output.get_text(index, allow_document_read=False) or ""
            self._search_text_cache[index] = normalize_search_text(
                " \0 ".join([self._output.record_keys[index][0], *scalar_texts, text])
            )
        return self._search_text_cache[index]

    def list_records(self, query: str = "") -> dict[str, Any]:
        """Return a `[key, label, state]` row for each record that matches `query`, and totals."""
        if query and self.refresh_output() is not self._preloaded_output:
            self.preload_texts()
        with self._lock:
            output = self.refresh_output()
            normalized_query = normalize_search_text(query)
            matching_indexes = [
                index
                for index in self._display_order
                if not normalized_query or normalized_query in self._get_search_text(index)
            ]
            return {
                "name": self._review_inputs.output_path.name,
                "version": output.version,
                "rows": [
                    [self._record_keys[index], output.record_keys[index][0], self._get_state(index)]
                    for index in matching_indexes
                ],
                "totalCount": len(self._display_order),
                "checkedCount": sum(
                    self._get_state(index) == "checked" for index in output.correction_matches
                ),
                "unmatchedIds": [str(correction.id) for correction in output.unmatched_corrections],
            }

    def _resolve_key(self, key: str) -> int:
        """Return the current index of the record with `key`.

        Raises `InvalidInput` if its text has changed, and `RecordPendingError` if it is missing.
        """
        self.refresh_output()
        if key in self._index_by_key:
            return self._index_by_key[key]
        record_id, _, digest = _RECORD_KEY_ADAPTER.validate_json(key)
        # A later run may have assigned a different id to the same text.
        for index, identity in enumerate(self._output.identities):
            if digest is not None and identity.text_digest == digest:
                return index
        if any(identity.id == record_id for identity in self._output.identities):
            raise InvalidInput(
                f"record {record_id} was extracted again from another text; reopen it from the list"
            )
        raise RecordPendingError(
            "This record is not in the output yet. Its edits are queued until a run writes it."
        )

    def get_record(self, key: str) -> dict[str, Any]:
        with self._lock:
            index = self._resolve_key(key)
            output = self._output
        text = output.get_text(index)
        with self._lock:
            return self._serialize_record(self._resolve_key(key), text) | {"key": key}

    def iterate_records(self) -> Iterator[dict[str, Any]]:
        self.preload_texts()
        for index in self._display_order:
            yield self._serialize_record(index, self._output.get_text(index)) | {
                "searchText": self._get_search_text(index)
            }

    def _serialize_record(self, index: int, text: str | None) -> dict[str, Any]:
        """Return the page's JSON representation of the record at `index` with source `text`."""
        record = self._output.records[index]
        correction_match = self._output.correction_matches.get(index)
        value = self._get_current_value(index)
        notices = [record.get("error")]
        state = self._get_state(index)
        if correction_match is not None and not correction_match.is_stale:
            record = corrected_records.replace_record_value(
                record, value, is_checked=state == "checked"
            )
        form = forms.ReviewForm(
            record | {"value": value}, self._constraint.collect_validation_errors(value), text
        )
        fields = form.build_fields(self._constraint.view)
        if correction_match is not None and correction_match.is_stale:
            notices.append("The text has changed since this record was corrected.")
            previous_json = format_json(
                values.get_corrected_value(
                    record, correction_match.correction, self._constraint.view
                )
            )
            fields["alternatives"].append(
                {"label": f"the previous correction {previous_json}", "json": previous_json}
            )
        elif state == "recheck":
            notices.append("The schema has changed, and this correction no longer matches it.")
        if text is None:
            notices.append(
                "The source text has changed or is missing. If it was moved, pass --input."
            )
        row = self._output.rows[index]
        # A document without a text failed to load, so its pages cannot be rendered either.
        has_pages = text and row is not None and row.file and row.file.copy_unloaded().has_pages
        return {
            "key": self._record_keys[index],
            "label": self._output.record_keys[index][0],
            "state": state,
            "notice": " ".join(filter(None, notices)),
            "text": text or record.get("raw_text") or "",
            "pageCount": max((text or "").count("\f"), 1) if has_pages else 0,
            "fields": fields,
            "version": self._output.version,
        }

    def render_page(self, key: str, page_number: int) -> Any:
        with self._lock:
            index = self._resolve_key(key)
            row = self._output.get_unchanged_row(index)
        if row is None or row.file is None or not row.file.has_pages:
            raise InvalidInput(
                f"cannot render page {page_number}: the record has no paginated document"
            )
        return row.file.render_page(page_number)

    def apply_edit(self, edit: EditRequest) -> dict[str, Any]:
        """Apply `edit`, and return the updated record and the inverse edit.

        The inverse is None if `edit` is a duplicate, or an approval of an invalid value.
        """
        with self._lock:
            index = self._resolve_key(edit.key)
            inverse_edit = (
                None if edit.name in self._output.applied_edit_ids else self._save_edit(index, edit)
            )
            record = self._serialize_record(index, self._output.get_text(index)) | {"key": edit.key}
            return {"record": record, "undo": inverse_edit}

    def _resolve_edit_path(self, edit: EditRequest, value: Any) -> JsonPath:
        """Return `edit.path`, adjusted if another tab has moved its list item within `value`."""
        path = tuple(edit.path)
        item_path = forms.find_list_item_path(path)
        if item_path is None or edit.item is None:
            return path
        item_digests = [
            compute_value_digest(sibling)
            for sibling in values.get_value_at_path(value, item_path[:-1]) or ()
        ]
        digest: str | None = edit.item
        visited_digests = set()
        while digest is not None and digest not in item_digests and digest not in visited_digests:
            visited_digests.add(digest)
            digest = self._next_item_digests.get((edit.key, digest))
        if (
            digest is None
            or digest not in item_digests
            or item_digests[int(item_path[-1]) :][:1] == [digest]
        ):
            return path
        return (*item_path[:-1], item_digests.index(digest), *path[len(item_path) :])

    def _save_edit(self, index: int, edit: EditRequest) -> dict[str, Any] | None:
        """Save `edit` as a correction and return its inverse, or return None if it is rejected."""
        view = self._constraint.view
        old_value = self._get_current_value(index)
        path = edited_path = self._resolve_edit_path(edit, old_value)
        text = self._output.get_text(index) or ""
        correction_match = self._output.correction_matches.get(index)
        has_correction = correction_match is not None and not correction_match.is_stale
        previous_stage = (
            correction_match.correction.stage
            if correction_match and has_correction
            else "withdrawn"
        )
        field_value = values.get_value_at_path(old_value, path)
        match edit.action:
            case "type":
                field_value = forms.parse_typed_text(edit.text, view.at(path), text)
            case "select":
                field_value = forms.parse_selected_text(edit.text, view.at(path), text)
            case "put":
                field_value = json.loads(edit.text)
            case "add" if (field_view := view.at(path)) and field_view.kind == "array":
                field_value = [*(field_value or ()), values.create_empty_value(view.at((*path, 0)))]
            case "add":
                field_value = values.create_empty_value(view.at(path))
            case "remove" | "insert":
                path = path[:-1]
                item_index = int(edited_path[-1])
                field_value = list(values.get_value_at_path(old_value, path) or ())
                if edit.action == "insert":
                    field_value.insert(item_index, json.loads(edit.text))
                else:
                    del field_value[item_index : item_index + 1]
        value = (
            old_value
            if edit.action == "check"
            else values.replace_value_at_path(old_value, path, field_value, view)
        )

        is_valid = not self._constraint.collect_validation_errors(value)
        if edit.action == "check" and edit.stage is None and not is_valid:
            return None
        stage = edit.stage or (
            "ok" if edit.action == "check" or previous_stage == "ok" else "draft"
        )
        initial_value = values.get_initial_value(self._output.records[index], view)
        if (stage == "ok" and not is_valid) or (stage == "withdrawn" and value != initial_value):
            stage = "draft"
        self._output.save_correction(index, value, stage, edit.name)
        self._search_text_cache.pop(index, None)
        self._state_cache.pop(index, None)
        if item_path := forms.find_list_item_path(path):
            old_digest, new_digest = (
                compute_value_digest(values.get_value_at_path(root_value, item_path))
                for root_value in (old_value, value)
            )
            self._next_item_digests[edit.key, old_digest] = new_digest
        inverse_edit = _create_inverse_edit(edit.action, edited_path, old_value, value)
        return inverse_edit | {"key": edit.key, "stage": previous_stage}


def _create_inverse_edit(
    action: str, path: JsonPath, old_value: Any, new_value: Any
) -> dict[str, Any]:
    """Return the edit that reverts `action` at `path`.

    The inverse modifies only `path`, because another tab may edit other fields concurrently.
    """
    if action == "check":
        return {"action": "check"}
    old_field_value = values.get_value_at_path(old_value, path)
    if action == "remove":
        return {"action": "insert", "path": path, "text": format_json(old_field_value)}
    inverse_edit = {"action": "put", "text": format_json(old_field_value)}
    if action == "insert":
        inverse_edit = {"action": "remove"}
    elif action == "add" and isinstance(old_field_value, list):
        inverse_edit = {"action": "remove"}
        path = (*path, len(old_field_value))
    item_path = forms.find_list_item_path(path)
    return inverse_edit | {
        "path": path,
        "item": item_path and compute_value_digest(values.get_value_at_path(new_value, item_path)),
    }
