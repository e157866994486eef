import constrain

TREE_SCHEMA = {
    "type": "object",
    "properties": {
        "size": {"$ref": "#size"},
        "children": {"type": "array", "items": {"$ref": "#"}},
        "note": {"anyOf": [{"type": "string"}, {"const": None}], "description": "Free text"},
    },
    "additionalProperties": False,
    "$defs": {"size": {"$anchor": "size", "enum": ["S", "L"]}},
}


def test_view_resolves_references_and_retains_annotations():
    tree = constrain.json_schema(TREE_SCHEMA).view
    size, children, note = tree.properties.values()
    assert (size.target.pointer, size.target.values) == ("/$defs/size", ["S", "L"])
    assert children.items.target == tree
    assert note.keywords["description"] == "Free text"
    assert [(branch.types, branch.values) for branch in note.branches("anyOf")] == [
        (["string"], None),
        (None, [None]),
    ]
    assert tree.additional_properties.is_boolean


def test_regex_constraint_has_no_view():
    assert constrain.regex("a").view is None
