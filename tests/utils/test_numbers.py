"""Tests of the number parser that the engine and extraction share."""

import contextlib
import random
from decimal import Decimal

import babel.numbers
import pytest

from constrain.utils.numbers import find_numbers, parse_number, parse_numeral


@pytest.mark.parametrize(
    ("numeral", "expected_values"),
    [
        ("1.234,56", {",": "1234.56"}),
        ("1,234", {".": "1234", ",": "1.234"}),
        ("0,125", {",": "0.125"}),
        ("12,34,567.5", {".": "1234567.5"}),
        ("١٢,٥", {",": "12.5"}),
        ("6.022e23", {".": "6.022e23"}),
        ("1 ½", {"/": "1.5"}),
        ("1/0", {}),
        ("30.09.2022", {}),
        ("", {}),
    ],
)
def test_parse_numeral_returns_each_interpretation(numeral, expected_values):
    assert parse_numeral(numeral) == {key: Decimal(text) for key, text in expected_values.items()}


@pytest.mark.parametrize(
    ("text", "expected_value"),
    [("1,234", "1234"), ("1.234", "1.234"), ("001,234", "1234"), ("−1,5e3", "-1500"), (".5", ".5")],
)
def test_parse_number_selects_conventional_interpretation(text, expected_value):
    assert parse_number(text) == Decimal(expected_value)


@pytest.mark.parametrize("text", ["", "-", "1 2", "030 123 456", "4/5", "3.11.7", "1.", "5 kg"])
def test_parse_number_rejects_other_text(text):
    assert parse_number(text) is None


def test_find_numbers_splits_only_invalid_numerals():
    numbers = find_numbers("v3.11.7 costs -1.234,56 or A-1 200")
    assert [str(number.value) for number in numbers] == [
        "3",
        "11",
        "7",
        "-1234.56",
        "1",
        "1200",
        "200",
    ]


@pytest.mark.parametrize("locale", ["en", "en_IN", "de", "fr", "sv"])
def test_locale_formatted_number_round_trips(locale):
    rng = random.Random(locale)
    for _ in range(200):
        value = Decimal(rng.choice([1, -1]) * rng.randrange(1, 10 ** rng.randrange(1, 14))) / 100
        pattern = "#,##,##0.00" if locale == "en_IN" else "#,##0.00"
        text = babel.numbers.format_decimal(value, pattern, locale)
        assert parse_number(text) == value, text
        assert value in [number.value for number in find_numbers(f"Total: {text}.")], text


def test_parse_numeral_matches_babel_on_random_digit_groups():
    rng = random.Random(0)
    for _ in range(1000):
        groups = [
            "".join(rng.choices("00123456789", k=rng.choice([1, 2, 3, 3, 3, 4])))
            for _ in range(rng.randrange(2, 5))
        ]
        numeral = groups[0] + "".join(rng.choice(".,") + group for group in groups[1:])
        expected_values = {}
        for locale, decimal_separator in (("en", "."), ("en_IN", "."), ("de", ",")):
            with contextlib.suppress(babel.numbers.NumberFormatError):
                value = babel.numbers.parse_decimal(numeral, locale, strict=True)
                expected_values[decimal_separator] = value
        assert parse_numeral(numeral) == expected_values, numeral
