import json
import random

import jsonschema
import pytest

import constrain
from support.scripted_model import can_parse, generate_random_output, is_allowed_by_mask

KEYS = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, -3, 6, 2.5, "", "a", "ab", "ba", "é\n"]


def generate_random_value(rng, depth=2):
    random_draw = rng.random()
    if not depth or random_draw < 0.45:
        return rng.choice(SCALARS)
    if random_draw < 0.7:
        return [generate_random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return {
        key: generate_random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(0, 3))
    }


def generate_random_schema(rng, depth=2):
    def generate_subschema():
        return generate_random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    types = ["object", "array", "string", "integer", "number", "boolean", "null"]
    assertion_factories = [
        lambda: {"type": rng.choice(types)},
        lambda: {"type": rng.sample(types, 2)},
        lambda: {"enum": [generate_random_value(rng, 1) for _ in range(3)]},
        lambda: {rng.choice(["minimum", "exclusiveMaximum"]): rng.choice([0, 1, 2.5])},
        lambda: {"multipleOf": rng.choice([2, 3, 0.5])},
        lambda: {
            rng.choice(["min", "max"]) + rng.choice(["Length", "Items", "Properties"]): rng.randint(
                0, 2
            )
        },
        lambda: {"pattern": rng.choice(["^a", "b", "^(?!a)"])},
        lambda: {"required": rng.sample(KEYS, 1)},
        lambda: {"uniqueItems": True},
        lambda: {"dependentRequired": {"a": ["b"]}},
    ]
    applicator_factories = [
        lambda: {
            rng.choice(["allOf", "anyOf", "oneOf", "prefixItems"]): [
                generate_subschema(),
                generate_subschema(),
            ]
        },
        lambda: {
            rng.choice(
                ["not", "items", "contains", "propertyNames", "additionalProperties"]
            ): generate_subschema()
        },
        lambda: {rng.choice(["unevaluatedItems", "unevaluatedProperties"]): generate_subschema()},
        lambda: {
            rng.choice(["properties", "patternProperties", "dependentSchemas"]): {
                "a": generate_subschema(),
                "b": generate_subschema(),
            }
        },
        lambda: {
            "if": generate_subschema(),
            "then": generate_subschema(),
            "else": generate_subschema(),
        },
    ]
    factories = assertion_factories + applicator_factories * 4 if depth else assertion_factories
    return {
        keyword: value
        for _ in range(rng.randint(1, 3))
        for keyword, value in rng.choice(factories)().items()
    }


@pytest.mark.parametrize("seed", range(200))
@pytest.mark.slow
def test_random_schema_mask_matches_jsonschema(seed, ignore_early_close):
    rng = random.Random(seed)
    schema, values = generate_random_schema(rng), [generate_random_value(rng) for _ in range(25)]
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    schema_with_draft = {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
    try:
        constraint = constrain.json_schema(schema_with_draft, extra_keys=True, key_order="any")
    except constrain.InvalidConstraint:
        assert not any(map(is_valid, values)), schema
        return
    for value in values:
        text = json.dumps(value, ensure_ascii=False)
        assert is_allowed_by_mask(constraint, text) == is_valid(value), (schema, text)
    try:
        output = generate_random_output(constraint, seed, max_tokens=40)
    except constrain.GenerationFailed:
        return
    assert is_valid(json.loads(output.text)), (schema, output.text)


TWO_PROPERTY_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "array"}},
}


@pytest.mark.parametrize(
    ("options", "valid_texts", "invalid_texts"),
    [
        ({}, ['{"a": 1, "b": [1, 2]}'], ['{"a":1}', '{"b": [], "a": 1}', '{"c": 1}', ' {"a": 1}']),
        ({"whitespace": "compact"}, ['{"a":1,"b":[1,2]}'], ['{"a": 1}']),
        ({"whitespace": "flexible"}, ['{\n  "a" : 1\n}', '{"a":1}'], ["{" + " " * 200 + "}"]),
        ({"key_order": "any"}, ['{"b": [], "a": 1}'], ['{"a": 1, "a": 1}']),
        (
            {"extra_keys": True},
            ['{"c": 1, "a": 1, "d": 2}'],
            ['{"c": 1, "c": 2}', '{"c": 1, "\\u0063": 2}'],
        ),
        ({}, ['{"a": 123456789012}'], ['{"a": ' + "1" * 400 + "}"]),
    ],
)
def test_mask_enforces_layout_options(options, valid_texts, invalid_texts):
    constraint = constrain.json_schema(TWO_PROPERTY_SCHEMA, **options)
    assert [
        text for text in valid_texts + invalid_texts if is_allowed_by_mask(constraint, text)
    ] == valid_texts


@pytest.mark.parametrize(
    ("format_name", "valid_value", "invalid_value"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("date", "2000-02-29", "2024-02-30"),
        ("date-time", "2024-01-31T23:59:59.5+01:00", "2024-04-31T10:00:00Z"),
        ("time", "08:30:00Z", "24:00:00Z"),
        ("duration", "P1Y2M3DT4H", "PT"),
        ("email", "a.b@example.org", "a..b@example.org"),
        ("idn-email", "é@example.org", "é"),
        ("hostname", "a-b.example", "-a.example"),
        ("idn-hostname", "bücher.example", "a..b"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
        ("ipv6", "::ffff:1.2.3.4", "1::2::3"),
        ("uri", "https://example.org/a?b#c", "/relative"),
        ("uri-reference", "/relative", "a b"),
        ("iri", "https://example.org/é", "é"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("json-pointer", "/a~1b", "/a~2"),
        ("relative-json-pointer", "1/a", "/a"),
        ("uri-template", "/a/{b}", "/a/{b"),
        ("regex", "a(b)+", "a(b"),
    ],
)
def test_mask_and_validator_enforce_format(format_name, valid_value, invalid_value):
    constraint = constrain.json_schema({"type": "string", "format": format_name})
    for text, is_valid in ((f'"{valid_value}"', True), (f'"{invalid_value}"', False)):
        assert is_allowed_by_mask(constraint, text) == can_parse(constraint, text) == is_valid


def test_draft_4_supports_boolean_exclusive_minimum():
    schema = {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "minimum": 1,
        "exclusiveMinimum": True,
    }
    assert [text for text in ("1", "1.5") if is_allowed_by_mask(schema, text)] == ["1.5"]


def test_dynamic_ref_resolves_to_outermost_anchor():
    list_schema = {
        "$id": "list",
        "items": {"$dynamicRef": "#item"},
        "$defs": {"x": {"$dynamicAnchor": "item"}},
    }
    outer_anchor = {"$dynamicAnchor": "item", "type": "string"}
    schema = {
        "$id": "https://example.org/root",
        "$ref": "list",
        "$defs": {"list": list_schema, "own": outer_anchor},
    }
    assert [text for text in ('["a"]', "[1]") if is_allowed_by_mask(schema, text)] == ['["a"]']


def test_ref_resolves_metaschemas_and_sibling_files(tmp_path):
    (tmp_path / "size.yaml").write_text("enum: [yes, no]")
    metaschema_uri = "http://json-schema.org/draft-07/schema#/definitions/nonNegativeInteger"
    (tmp_path / "main.json").write_text(
        json.dumps({"anyOf": [{"$ref": "size.yaml"}, {"$ref": metaschema_uri}]})
    )
    constraint = constrain.json_schema(tmp_path / "main.json")
    assert [
        text for text in ('"yes"', "3", "-3", "true") if is_allowed_by_mask(constraint, text)
    ] == [
        '"yes"',
        "3",
    ]


@pytest.mark.parametrize("ref", ["https://example.invalid/s.json", "../outside.json"])
def test_ref_rejects_remote_uri_and_parent_directory(tmp_path, ref):
    (tmp_path / "outside.json").write_text("{}")
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "s.json").write_text(json.dumps({"$ref": ref}))
    with pytest.raises(constrain.InvalidConstraint, match="cannot resolve"):
        constrain.json_schema(tmp_path / "in" / "s.json")


def test_explain_reports_enforcement_per_keyword():
    schema = {"type": "array", "uniqueItems": True, "items": {"type": "string", "format": "colour"}}
    assert {
        (row.pointer, row.keyword): row.enforcement
        for row in constrain.json_schema(schema).explain()
    } == {
        ("", "type"): "masked",
        ("", "items"): "masked",
        ("", "uniqueItems"): "checked while decoding",
        ("/items", "type"): "masked",
        ("/items", "format"): "annotation",
    }


def create_tagged_schema(tag):
    return {"type": "object", "properties": {"tag": {"const": tag}}, "required": ["tag"]}


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [create_tagged_schema("a"), create_tagged_schema("b")]},
        {**TWO_PROPERTY_SCHEMA, "dependentRequired": {"a": ["b"]}},
        {**TWO_PROPERTY_SCHEMA, "if": {"required": ["a"]}, "then": {"required": ["b"]}},
        {"type": "string", "not": {"enum": ["a"]}},
        {"not": {"type": "null"}},
    ],
)
def test_normalizable_applicators_need_no_residual_check(schema):
    assert {row.enforcement for row in constrain.json_schema(schema).explain()} == {"masked"}


@pytest.mark.parametrize(
    ("schema", "pointer", "message"),
    [
        (
            {
                "type": "object",
                "required": ["age"],
                "properties": {"age": {"type": "integer", "minimum": 18, "maximum": 10}},
            },
            "/properties/age",
            "minimum 18 is above maximum 10",
        ),
        ({"properties": {"a": {"type": "text"}}}, "/properties/a/type", "must be"),
        ({"items": {"pattern": "("}}, "/items/pattern", "not a regex"),
        ({"$ref": "#/$defs/missing"}, "/$ref", "cannot resolve"),
        ({"$ref": "#"}, "", "cycle"),
        (
            {"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}},
            "",
            "no value fits",
        ),
        ({"$schema": "https://example.org/mine"}, "/$schema", "not a supported draft"),
    ],
)
def test_invalid_schema_error_has_pointer(schema, pointer, message):
    with pytest.raises(constrain.InvalidConstraint, match=message) as error_info:
        constrain.json_schema(schema)
    assert error_info.value.pointer == pointer


def create_nested_schema(depth):
    schema = {"type": "null"}
    for _ in range(depth - 1):
        schema = {"type": "array", "items": schema, "minItems": 1}
    return schema


def test_json_schema_rejects_excessive_size_and_depth():
    assert is_allowed_by_mask(create_nested_schema(200), "[" * 199 + "null" + "]" * 199)
    with pytest.raises(constrain.InvalidConstraint, match="nested more than 200"):
        constrain.json_schema(create_nested_schema(202))
    with pytest.raises(constrain.InvalidConstraint, match="nested more than 200"):
        constrain.json_schema("[" * 100_000)
    with pytest.raises(constrain.InvalidConstraint, match="larger than 8 MB"):
        constrain.json_schema({"description": "a" * (9 << 20)})


def test_json_schema_rejects_exponential_reference_expansion():
    definitions = {
        f"d{index}": {"allOf": [{"$ref": f"#/$defs/d{index + 1}"}] * 2} for index in range(60)
    }
    with pytest.raises(constrain.InvalidConstraint, match="expands to more than"):
        constrain.json_schema({"$ref": "#/$defs/d0", "$defs": {**definitions, "d60": {}}})


def test_exponential_any_of_product_is_enforced():
    schema = {
        "type": "object",
        "allOf": [
            {"anyOf": [{"required": [f"a{index}"]}, {"required": [f"b{index}"]}]}
            for index in range(30)
        ],
    }
    assert not is_allowed_by_mask(constrain.json_schema(schema, extra_keys=True), '{"a0": 1}')


@pytest.mark.slow
def test_mask_supports_thousands_of_optional_keys():
    schema = {
        "type": "object",
        "properties": {f"k{index}": {"type": "null"} for index in range(3000)},
    }
    assert is_allowed_by_mask(schema, '{"k7": null, "k2999": null}')


def test_constraint_is_unaffected_by_schema_mutation():
    schema = {"enum": ["a"]}
    constraint = constrain.json_schema(schema)
    schema["enum"].append("b")
    assert not can_parse(constraint, '"b"') and can_parse(schema, '"b"')
