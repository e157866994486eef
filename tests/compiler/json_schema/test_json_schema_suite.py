"""The official JSON Schema Test Suite, which `make setup` installs."""

import json
import sys
from pathlib import Path

import pytest

import constrain
from support.scripted_model import can_parse, is_allowed_by_mask

SUITE_DIRECTORY = Path(sys.prefix) / "json-schema-test-suite"
URI_BY_DRAFT = {
    "draft4": "http://json-schema.org/draft-04/schema#",
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}
# The suite treats `format` as an annotation, but this library enforces it.
EXCLUDED_FILE_STEMS = ("format", "refRemote", "vocabulary")
REMOTE_SCHEMA_HOST = "localhost:1234"

pytestmark = pytest.mark.slow


def iterate_test_groups():
    for draft, uri in URI_BY_DRAFT.items():
        for path in sorted((SUITE_DIRECTORY / draft).glob("*.json")):
            if path.stem in EXCLUDED_FILE_STEMS:
                continue
            for index, group in enumerate(json.loads(path.read_text(encoding="utf-8"))):
                schema = group["schema"]
                if isinstance(schema, dict):
                    schema = {"$schema": uri} | schema
                yield pytest.param(schema, group["tests"], id=f"{draft}/{path.stem}/{index}")


TEST_GROUPS = list(iterate_test_groups())


def test_suite_is_installed():
    assert len(TEST_GROUPS) > 600, "run `make setup`"


@pytest.mark.filterwarnings("ignore:.*asserts nothing")
@pytest.mark.parametrize(("schema", "tests"), TEST_GROUPS)
def test_mask_and_validator_match_official_suite(schema, tests):
    try:
        constraint = constrain.json_schema(schema, extra_keys=True, key_order="any")
    except constrain.InvalidConstraint as error:
        if "no value fits" in str(error):
            assert not any(test["valid"] for test in tests)
        else:
            assert REMOTE_SCHEMA_HOST in json.dumps(schema) and "$ref" in str(error)
        return
    for test in tests:
        text = json.dumps(test["data"], ensure_ascii=False)
        assert can_parse(constraint, text) == test["valid"], text
        # The mask allows an integer only without a fraction. See docs/json-schema.md.
        is_integer_with_fraction = text == "1.0" and test["valid"]
        assert is_integer_with_fraction or is_allowed_by_mask(constraint, text) == test["valid"], (
            text
        )
