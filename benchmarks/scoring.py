"""Scoring functions that compare a generated value with its label.

A fact is a non-null scalar value. Comparisons ignore case, whitespace, punctuation and list order.
"""

import itertools


def normalize_value(value):
    return "".join(filter(str.isalnum, str(value).casefold()))


def is_nested(value):
    return isinstance(value, dict | list)


def deduplicate_items(values):
    """Return the non-null `values`, without duplicate scalars.

    Duplicate objects and lists are retained, because a receipt can list the same item twice.
    """
    containers = list(filter(is_nested, values))
    scalars = [value for value in values if value is not None and not is_nested(value)]
    return containers + list({normalize_value(value): value for value in scalars}.values())


def count_facts(value):
    if not is_nested(value):
        return 0 if value is None else 1
    members = value.values() if isinstance(value, dict) else deduplicate_items(value)
    return sum(count_facts(member) for member in members)


def count_matches(value, label):
    """Return the number of facts that `value` and `label` have in common."""
    match value, label:
        case dict(), dict():
            return sum(count_matches(value.get(key), label[key]) for key in label)
        case list(), list():
            return count_item_matches(deduplicate_items(value), deduplicate_items(label))
        case int() | float(), int() | float():
            return int(value == label)
        case str() | int() | float(), str() | int() | float():
            return int(normalize_value(value) == normalize_value(label))
    return 0


def count_item_matches(items, labels):
    """Return the number of matching facts in a greedy one-to-one pairing of items and labels."""
    pairs = itertools.product(range(len(items)), range(len(labels)))
    matches = {(row, column): count_matches(items[row], labels[column]) for row, column in pairs}
    total = 0
    while matches:
        best_pair = max(matches, key=lambda pair: (matches[pair], pair))
        total += matches[best_pair]
        matches = {
            pair: count
            for pair, count in matches.items()
            if pair[0] != best_pair[0] and pair[1] != best_pair[1]
        }
    return total


def compute_fact_f1(values, labels):
    """Return the micro-averaged F1 score over all facts. A failed record's value is None."""
    match_count = sum(map(count_matches, values, labels, strict=True))
    fact_count = sum(count_facts(value) for value in [*values, *labels])
    return 2 * match_count / fact_count


def is_correct(value, label):
    return count_facts(value) == count_matches(value, label) == count_facts(label)


def is_accepted_argument(value, label):
    """Return True if `label` accepts the tool argument `value`.

    The label of an object lists the accepted values of each key, including "" if it is optional.
    """
    match value, label:
        case dict(), dict():
            missing_keys = label.keys() - value.keys()
            return all("" in label[key] for key in missing_keys) and all(
                any(
                    is_accepted_argument(value[key], accepted_value)
                    for accepted_value in label.get(key, ())
                )
                for key in value
            )
        case list(), list():
            return len(value) == len(label) and all(
                map(is_accepted_argument, value, label, strict=True)
            )
        case str(), str():
            return normalize_value(value) == normalize_value(label)
    return value == label


def are_calls_correct(calls, labels):
    """Return True if `calls`, a list of (name, arguments) pairs, matches `labels` in any order."""
    if not calls or not labels:
        return not calls and not labels
    (name, arguments), *remaining_calls = calls
    return any(
        name == label["name"]
        and is_accepted_argument(arguments, label["arguments"])
        and are_calls_correct(remaining_calls, labels[:index] + labels[index + 1 :])
        for index, label in enumerate(labels)
    )
