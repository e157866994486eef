"""Merging of the values of a text's chunks into one value, without discarding any."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable

from constrain import SchemaView
from constrain.compiler.json_schema.outline import format_json
from constrain.compiler.json_schema.verbatim import Span
from constrain.extraction.pipeline.annotated_value import AnnotatedValue
from constrain.utils.json_lexer import JsonPath

_BUCKET_CHARACTERS = 64
"""List items are indexed by the buckets of this many characters that their spans overlap."""


def merge_values(chunk_values: list[AnnotatedValue], schema: SchemaView | None) -> AnnotatedValue:
    """Merge `chunk_values`, which are in text order.

    Lists are concatenated, objects are merged by field, and other values are selected by vote.
    """
    # A value that is null because its source text is ambiguous still counts as present.
    present_values = [node for node in chunk_values if node.content is not None or node.source_text]
    if not present_values:
        return AnnotatedValue(None, warnings=_collect_warnings(chunk_values))
    alternatives = schema.ways if schema else []
    has_single_object_type = sum(bool(alternative.properties) for alternative in alternatives) <= 1
    if all(isinstance(node.content, list) for node in present_values):
        merged = _merge_lists(
            present_values,
            has_unique_items=any(
                alternative.keywords.get("uniqueItems") for alternative in alternatives
            ),
        )
    elif has_single_object_type and all(isinstance(node.content, dict) for node in present_values):
        merged = _merge_objects(present_values, schema)
    else:
        return _select_by_vote(present_values)
    retained_probabilities = [
        node.retained_probability
        for node in present_values
        if node.retained_probability is not None
    ]
    return dataclasses.replace(
        merged,
        warnings=_collect_warnings(chunk_values),
        retained_probability=min(retained_probabilities, default=None),
    )


def _collect_warnings(nodes: list[AnnotatedValue]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(warning for node in nodes for warning in node.warnings))


def _merge_objects(objects: list[AnnotatedValue], schema: SchemaView | None) -> AnnotatedValue:
    declared_properties = schema.all_properties if schema else {}
    alternatives = schema.ways if schema else []
    required_names = {
        name for alternative in alternatives for name in alternative.keywords.get("required", ())
    }
    fields = {}
    for name in dict.fromkeys(
        [*declared_properties, *(name for node in objects for name in node.members)]
    ):
        values = [node.members[name] for node in objects if name in node.members]
        if not values:
            continue
        field_schema = schema and schema.at([name])
        merged = merge_values(values, field_schema)
        has_warnings = any(node.warnings for _, node in merged.iterate_nodes())
        is_empty = not (
            isinstance(merged.content, list) or any(merged.iterate_scalars()) or has_warnings
        )
        if field_schema is not None and is_empty:
            if "null" in field_schema.all_types:
                merged = AnnotatedValue(None)
            elif name not in required_names:
                continue
        fields[name] = merged
    return AnnotatedValue(fields)


def _collect_spans(item: AnnotatedValue) -> dict[JsonPath, Span]:
    return {path: node.span for path, node in item.iterate_nodes() if node.span}


def _is_same_location(left: dict[JsonPath, Span], right: dict[JsonPath, Span]) -> bool:
    """Return True if `left` and `right` have common paths, and the spans overlap at each."""
    shared_paths = left.keys() & right.keys()
    overlaps = [
        left[path][0] < right[path][1] and right[path][0] < left[path][1] for path in shared_paths
    ]
    return bool(overlaps) and all(overlaps)


def _get_index_keys(item: AnnotatedValue) -> set[int | str]:
    """Return the keys for duplicate lookup: the buckets of the spans, or else the JSON value."""
    spans = _collect_spans(item).values()
    bucket_ranges = (
        range(start // _BUCKET_CHARACTERS, end // _BUCKET_CHARACTERS + 1) for start, end in spans
    )
    return {bucket for bucket_range in bucket_ranges for bucket in bucket_range} or {
        format_json(item.value)
    }


def _merge_lists(lists: list[AnnotatedValue], has_unique_items: bool) -> AnnotatedValue:
    """Concatenate `lists`, merging the items that overlapping chunks found at the same location."""
    items: list[AnnotatedValue] = []
    indices_by_key: dict[int | str, list[int]] = defaultdict(list)
    for list_node in lists:
        used_indices: set[int] = set()
        for item in list_node.members.values():
            spans = _collect_spans(item)
            candidate_indices = sorted(
                {index for key in _get_index_keys(item) for index in indices_by_key[key]}
                - used_indices
            )
            duplicate_indices = [
                candidate
                for candidate in candidate_indices
                if not spans or _is_same_location(spans, _collect_spans(items[candidate]))
            ]
            index = duplicate_indices[0] if duplicate_indices else len(items)
            used_indices.add(index)
            if duplicate_indices:
                items[index] = _merge_duplicate_items(items[index], item)
                continue
            items.append(item)
            for key in _get_index_keys(item):
                indices_by_key[key].append(index)
    if all(map(_collect_spans, items)):
        items.sort(key=lambda item: max(_collect_spans(item).values()))
    if has_unique_items:
        items = [group[0] for group in _group_nodes(items, lambda node: format_json(node.value))]
    return AnnotatedValue(items)


def _merge_duplicate_items(
    existing_item: AnnotatedValue, new_item: AnnotatedValue
) -> AnnotatedValue:
    """Merge two versions of a list item, either of which a chunk boundary may have truncated."""
    if (
        isinstance(existing_item.content, dict)
        and existing_item.members.keys() != new_item.members.keys()
    ):
        larger_item, smaller_item = sorted(
            [existing_item, new_item], key=lambda node: -len(list(node.iterate_scalars()))
        )
        return dataclasses.replace(
            larger_item, alternatives=(*larger_item.alternatives, smaller_item.value)
        )
    return merge_values([existing_item, new_item], None)


def _group_nodes(
    nodes: Iterable[AnnotatedValue], key: Callable[[AnnotatedValue], str]
) -> list[list[AnnotatedValue]]:
    groups: dict[str, list[AnnotatedValue]] = defaultdict(list)
    for node in nodes:
        groups[key(node)].append(node)
    return list(groups.values())


def _normalize_value(node: AnnotatedValue) -> str:
    """Return a comparison key for `node` that ignores case and whitespace differences."""
    text = node.source_text if node.content is None else format_json(node.value)
    return " ".join(str(text).casefold().split())


def _score_votes(votes: list[AnnotatedValue]) -> tuple[bool, bool, float]:
    # A chunk returns False when it contains no information about the field.
    is_informative = votes[0].content is not False
    is_supported = any(vote.span or not vote.warnings for vote in votes)
    confidences = ([node.confidence or 0.0 for _, node in vote.iterate_nodes()] for vote in votes)
    return is_informative, is_supported, sum(map(max, confidences))


def _select_by_vote(candidates: list[AnnotatedValue]) -> AnnotatedValue:
    """Return the most confident node of the winning value, with the others as alternatives."""
    ranked_groups = sorted(
        _group_nodes(candidates, _normalize_value), key=_score_votes, reverse=True
    )
    best_node, *other_nodes = (
        max(group, key=lambda node: _score_votes([node])) for group in ranked_groups
    )
    if not other_nodes:
        return best_node
    alternative_values = [
        node.source_text if node.content is None else node.value for node in other_nodes
    ]
    warning = (
        "other chunks of the text have different values: "
        f"{', '.join(map(format_json, alternative_values[:3]))}"
    )
    return dataclasses.replace(
        best_node, alternatives=(*best_node.alternatives, *alternative_values)
    ).with_warnings(warning)
