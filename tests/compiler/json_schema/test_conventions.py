"""Tests of third-party schema conventions, and of schemas that exceed internal limits."""

import builtins
import collections
import json
import pickle
import sys
import types

import pytest

import constrain
from constrain.testing import FakeModel, call
from constrain.utils.limits import MAX_NESTING_DEPTH
from support import scripted_model
from support.scripted_model import (
    CHAT_MESSAGES,
    can_parse,
    create_fixed_reply_model,
    generate_random_output,
    is_allowed_by_mask,
)

CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "place", "strict": True, "schema": CITY_SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY_SCHEMA}},
        {"type": "function", "function": {"name": "go", "parameters": CITY_SCHEMA}},
        {"type": "function", "name": "go", "parameters": CITY_SCHEMA},
        {"name": "go", "description": "Goes", "inputSchema": CITY_SCHEMA},
        {"name": "go", "input_schema": CITY_SCHEMA},
    ],
)
def test_json_schema_unwraps_api_wrappers(wrapper, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(wrapper))
    for source in (wrapper, json.dumps(wrapper), tmp_path / "s.json"):
        assert constrain.json_schema(source).schema == CITY_SCHEMA


def test_schema_with_wrapper_key_is_not_unwrapped():
    schema = {"type": "integer", "schema": CITY_SCHEMA}
    assert constrain.json_schema(schema).schema == schema


def test_example_record_emits_empty_schema_warning():
    with pytest.warns(
        constrain.EmptySchemaWarning, match="'city'.*example record"
    ) as caught_warnings:
        constrain.json_schema({"city": "Leeds", "title": "Home"})
    assert caught_warnings[0].filename == __file__


@pytest.mark.parametrize(
    "item_schema",
    [{"type": "integer"}, {"enum": [3]}, {"$ref": "#/$defs/n"}, {"allOf": [{"const": 3}]}],
)
def test_openapi_nullable_allows_null(item_schema):
    schema = {"items": item_schema | {"nullable": True}, "$defs": {"n": {"type": "integer"}}}
    constraint = constrain.json_schema(schema)
    assert is_allowed_by_mask(constraint, "[3, null]") and can_parse(constraint, "[3, null]")
    assert not is_allowed_by_mask(constraint, '["a"]') and constraint.schema == schema


def test_nullable_in_property_name_or_const_is_not_expanded():
    schema = {"properties": {"nullable": True, "a": {"const": {"nullable": True}}}}
    assert is_allowed_by_mask(schema, '{"nullable": 1, "a": {"nullable": true}}')


@pytest.mark.parametrize(
    "schema",
    [
        {"$schema": "https://example.org/draft/2020-12/mine"},
        {"$schema": "https://example.org/json-schema.org/schema"},
        {"items": {"$schema": "https://example.org/meta"}},
    ],
)
def test_json_schema_rejects_custom_metaschema(schema):
    with pytest.raises(constrain.InvalidConstraint, match="not a supported draft"):
        constrain.json_schema(schema)


def test_unevaluated_properties_supports_unicode_property_pattern():
    schema = {"allOf": [{"patternProperties": {r"^\p{L}+$": True}}], "unevaluatedProperties": False}
    assert can_parse(schema, '{"é": 1}') and not can_parse(schema, '{"1": 1}')


@pytest.mark.slow
def test_any_key_order_supports_more_than_64_required_keys(ignore_early_close):
    keys = [f"k{index}" for index in range(66)]
    schema = {"properties": {key: {"const": 1} for key in keys}, "required": keys, "type": "object"}
    constraint = constrain.json_schema(schema, key_order="any")
    assert is_allowed_by_mask(constraint, json.dumps(dict.fromkeys(keys[::-1], 1)))
    assert not is_allowed_by_mask(constraint, json.dumps(dict.fromkeys(keys[:-1], 1)))
    assert generate_random_output(constraint, 0, max_tokens=700).value.keys() == set(keys)


@pytest.mark.parametrize("key_order", ["declared", "any"])
def test_json_schema_rejects_required_count_above_max_properties(key_order):
    schema = {"type": "object", "required": ["a", "b"], "maxProperties": 1}
    with pytest.raises(constrain.InvalidConstraint, match="maxProperties"):
        constrain.json_schema(schema, key_order=key_order)


@pytest.mark.parametrize("union_keyword", ["oneOf", "anyOf"])
def test_large_const_union_enforces_union_semantics(union_keyword):
    branches = [{"const": f"c{index}", "title": "x"} for index in range(1000)] + [{"const": "c7"}]
    constraint = constrain.json_schema({union_keyword: branches})
    assert is_allowed_by_mask(constraint, '"c999"') and not can_parse(constraint, '"c1000"')
    assert (
        is_allowed_by_mask(constraint, '"c7"')
        == can_parse(constraint, '"c7"')
        == (union_keyword == "anyOf")
    )


def test_unique_items_is_validated_incrementally():
    schema = {"type": "array", "uniqueItems": True}
    items = [{"a": index} for index in range(40)]
    assert (
        constrain.generate(
            create_fixed_reply_model(json.dumps(items)), schema, CHAT_MESSAGES, temperature=0
        ).value
        == items
    )
    assert not is_allowed_by_mask(schema, '[{"a": 1}, 2, {"a": 1.0}]') and is_allowed_by_mask(
        schema, "[1, true]"
    )


def test_json_schema_rejects_yaml_alias_expansion_above_size_limit(tmp_path):
    lines = [
        f"  a{index + 1}: &a{index + 1} {{<<: [*a{index}, *a{index}]}}\n" for index in range(30)
    ]
    (tmp_path / "s.yaml").write_text("$defs:\n  a0: &a0 {type: string}\n" + "".join(lines))
    with pytest.raises(constrain.InvalidConstraint, match="larger than"):
        constrain.json_schema(tmp_path / "s.yaml")


def test_parse_partial_accepts_every_prefix():
    value = {"a": [1, -2.5e3, {"b": 'é🐙"\n'}, [], {}], "c": None, "d": True}
    constraint = constrain.json_schema({})
    for text in (json.dumps(value), json.dumps(value, ensure_ascii=False, indent=1)):
        partial_values = [
            constraint.parse_partial(text[:length]) for length in range(len(text) + 1)
        ]
        assert (partial_values[0], partial_values[-1]) == (None, value)
        assert {"a": [1, -2500.0, {"b": "é"}]} in partial_values and {
            "a": [1, -2]
        } not in partial_values
    assert json.dumps(constraint.parse_partial("[" * 250)) == "[" * 250 + "]" * 250


def test_parse_partial_skips_reasoning():
    constraint = constrain.json_schema(CITY_SCHEMA, after="</think>")
    assert constraint.parse_partial("Let me see") is None
    assert constraint.parse_partial('Hm</think>\n{"city": "Le') == {"city": "Le"}
    with pytest.raises(constrain.InvalidOutput, match="not a prefix of a valid output"):
        constrain.json_schema(CITY_SCHEMA).parse_partial("Let me see")


@pytest.mark.parametrize(
    "constraint",
    [
        constrain.json_schema(CITY_SCHEMA, after="</think>", max_reasoning_tokens=2),
        constrain.json_schema(list[int]),
        constrain.regex("[a-c]{2,5}x?"),
        constrain.grammar('root ::= "(" root ")" | "a"'),
    ],
)
def test_constraint_round_trips_through_pickle(constraint, ignore_early_close):
    unpickled_constraint = pickle.loads(pickle.dumps(constraint))
    original_output, unpickled_output = (
        scripted_model.generate_random_output(candidate, seed=1)
        for candidate in (constraint, unpickled_constraint)
    )
    assert (original_output.reasoning, original_output.value) == (
        unpickled_output.reasoning,
        unpickled_output.value,
    )


MAPPING_TYPES = [types.MappingProxyType, collections.UserDict, collections.ChainMap]
if sys.version_info >= (3, 15):
    MAPPING_TYPES.append(builtins.frozendict)


def convert_dicts(value, mapping_type):
    if not isinstance(value, dict):
        return value
    return mapping_type({key: convert_dicts(item, mapping_type) for key, item in value.items()})


@pytest.mark.parametrize("mapping_type", MAPPING_TYPES)
def test_schema_accepts_nested_mapping_types(mapping_type):
    definition = convert_dicts({"name": "go", "inputSchema": CITY_SCHEMA}, mapping_type)
    assert constrain.as_constraint(definition["inputSchema"]).schema == CITY_SCHEMA
    assert constrain.json_schema(definition).schema == CITY_SCHEMA

    model = FakeModel([call("go", city="Oslo")])
    result = constrain.generate(model, constrain.tools([definition]), CHAT_MESSAGES)
    assert result.tool_calls[0].arguments == {"city": "Oslo"}
    assert json.dumps(CITY_SCHEMA["properties"]) in result.prompt


@pytest.mark.parametrize("mapping_type", MAPPING_TYPES)
@pytest.mark.parametrize("depth", [MAX_NESTING_DEPTH + 1, 10 * MAX_NESTING_DEPTH])
def test_nesting_limit_applies_to_any_mapping(mapping_type, depth):
    schema = mapping_type({})
    for _ in range(depth):
        schema = mapping_type({"items": schema})
    with pytest.raises(constrain.InvalidConstraint, match="nested more than"):
        constrain.json_schema(schema)
