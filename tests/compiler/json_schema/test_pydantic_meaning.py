"""Tests that the mask accepts Pydantic's serialized values, and rejects its invalid values."""

import base64
import datetime as dt
import enum
import ipaddress
import json
import math
import random
import re
import uuid
from fractions import Fraction
from typing import Annotated, Literal, NewType, TypeAliasType
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import Field

import constrain
from support.scripted_model import can_parse, generate_random_output, is_allowed_by_mask


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Card(pydantic.BaseModel):
    method: Literal["card"] = "card"


class Cash(pydantic.BaseModel):
    method: Literal["cash"] = "cash"
    limit: float = math.inf


def generate_naive_datetime(rng):
    return dt.datetime(1990, 1, 1) + dt.timedelta(seconds=rng.uniform(0, 2e9))


def generate_aware_datetime(rng):
    return generate_naive_datetime(rng).replace(
        tzinfo=dt.timezone(dt.timedelta(minutes=30 * rng.randint(-9, 9)))
    )


def create_network_generator(network_class, bit_count):
    return lambda rng: network_class(
        (rng.getrandbits(bit_count), rng.randint(0, bit_count)), strict=False
    )


def generate_url(rng):
    host = rng.choice(["example.org", "a-b.c_d.io:8080", "10.0.0.1", "[::1]", "me:pw@localhost"])
    return f"{rng.choice(['http', 'https'])}://{host}{rng.choice(['', '/a%20b?c=d#e', '/é'])}"


def get_relative_date(day_offset):
    return dt.date.today() + dt.timedelta(day_offset)


DECADE_2020S_BOUNDS = Field(ge=dt.date(2020, 1, 1), lt=dt.date(2030, 1, 1))
# Each case has a type, a generator of valid values, and JSON values that Pydantic rejects.
TYPE_CASES = [
    (
        dt.datetime,
        lambda rng: rng.choice([generate_naive_datetime, generate_aware_datetime])(rng),
        ["2025-03"],
    ),
    (pydantic.AwareDatetime, generate_aware_datetime, ["2025-03-14T09:30:00"]),
    (pydantic.NaiveDatetime, generate_naive_datetime, ["2025-03-14T09:30:00Z"]),
    (
        dt.time,
        lambda rng: rng.choice([generate_naive_datetime, generate_aware_datetime])(rng).timetz(),
        ["25:00:00"],
    ),
    (dt.timedelta, lambda rng: dt.timedelta(seconds=rng.uniform(-1e8, 1e8)), ["soon", "P"]),
    (
        Annotated[dt.date, DECADE_2020S_BOUNDS],
        lambda rng: dt.date(2020, 1, 1) + dt.timedelta(rng.choice([0, 3652, rng.randrange(3652)])),
        ["2019-12-31", "2030-01-01"],
    ),
    (
        Annotated[str, Field(pattern=r"^[\w ]+\b$")],
        lambda rng: rng.choice(["José Müller", "北京", "a_1"]),
        ["a-b", "é "],
    ),
    (Annotated[str, Field(pattern=re.compile("^ab$", re.I))], lambda _: "Ab", ["ac"]),
    (
        pydantic.HttpUrl,
        generate_url,
        ["example.org:shop", "ftp://a.b", "http://", "http://a:99999"],
    ),
    (
        pydantic.AnyUrl,
        lambda rng: rng.choice([generate_url(rng), "mailto:a@b.c", "file:///a"]),
        ["a b", "http:"],
    ),
    (
        pydantic.UUID4,
        lambda rng: uuid.UUID(int=rng.getrandbits(128), version=4),
        [str(uuid.UUID(int=1))],
    ),
    (
        ipaddress.IPv4Network,
        create_network_generator(ipaddress.IPv4Network, 32),
        ["10.0.0.1/8", "a"],
    ),
    (ipaddress.IPv6Network, create_network_generator(ipaddress.IPv6Network, 128), ["::1/8"]),
    (ipaddress.IPv4Interface, lambda rng: f"10.0.0.1/{rng.randint(0, 32)}", ["10.0.0.1/33"]),
    (pydantic.IPvAnyAddress, lambda rng: rng.choice(["::1", "10.0.0.1"]), ["10.0.0"]),
    (
        pydantic.WebsocketUrl,
        lambda rng: generate_url(rng).replace("http", "ws"),
        ["http://a.b", "ws://"],
    ),
    (pydantic.FileUrl, lambda _: "file:///a/b", ["file://me@a/b", "file://a:80/b"]),
    (pydantic.PostgresDsn, lambda _: "postgres://me@a:1,b:2/c", ["postgres:///c"]),
    (
        pydantic.PastDate,
        lambda rng: get_relative_date(-rng.choice([2, 900])),
        [str(get_relative_date(2))],
    ),
    (
        pydantic.FutureDate,
        lambda rng: get_relative_date(rng.choice([2, 900])),
        [str(get_relative_date(0))],
    ),
    (pydantic.PastDatetime, lambda _: "2001-02-03T04:05:06Z", [f"{get_relative_date(3)}T00:00:00"]),
    (
        pydantic.FutureDatetime,
        lambda _: "3001-02-03T04:05:06",
        [f"{get_relative_date(-3)}T00:00:00"],
    ),
    (
        Annotated[dt.time, Field(ge=dt.time(9), lt=dt.time(17))],
        lambda rng: rng.choice(["09:00:00", "16:59:59.5"]),
        ["08:59:59", "17:00:00"],
    ),
    (Annotated[dt.timedelta, Field(ge=dt.timedelta(0))], lambda _: "PT1H", ["-PT1H"]),
    (
        pydantic.EmailStr,
        lambda rng: rng.choice(["a.b+c@d-e.org", "zoë@münchen.de"]),
        ["a@b", "a@b.test", '"a"@b.org', "a@[10.0.0.1]", "a@b.1"],
    ),
    (pydantic.NameEmail, lambda _: "Ann Lee <ann@b.org>", ["Ann", "Ann <ann@b>"]),
    (pydantic.Base64Bytes, lambda rng: base64.b64encode(rng.randbytes(7)), ["abc"]),
    (pydantic.ByteSize, lambda rng: rng.choice([7, "1.5 MiB"]), ["3 apples"]),
    (Fraction, lambda rng: Fraction(rng.randint(-9, 9), 7), ["half"]),
    (complex, lambda rng: complex(rng.randint(-9, 9), 2.5), ["i"]),
    (ZoneInfo, lambda _: "Europe/Oslo", ["Europe/Atlantis"]),
    (dict[Size, int], lambda rng: {rng.choice(list(Size)): 1}, [{"3": 1}]),
    (dict[bool, int], lambda rng: {rng.random() < 0.5: 1}, [{"maybe": 1}]),
    (dict[float, int], lambda rng: {rng.randint(-99, 99) / 4: 1}, [{"a": 1}]),
    (dict[pydantic.PositiveInt, int], lambda rng: {rng.randint(1, 99): 1}, [{"0": 1}]),
    (dict[dt.date, int], lambda rng: {generate_naive_datetime(rng).date(): 1}, [{"a": 1}]),
    (dict[Annotated[str, Field(pattern="^a")], int], lambda _: {"ab": 1}, [{"b": 1}, {"a": "x"}]),
    (
        Annotated[Card | Cash, Field(discriminator="method")],
        lambda rng: rng.choice([Card(), Cash(limit=2)]),
        [{}, {"limit": 2}],
    ),
    (TypeAliasType("Scores", list[int]), lambda rng: [rng.randint(0, 9)], [["a"]]),
    (NewType("Count", int), lambda rng: rng.randint(0, 9), ["a"]),
]


@pytest.mark.parametrize(("annotation", "generate_value", "invalid_values"), TYPE_CASES)
@pytest.mark.slow
def test_mask_matches_pydantic_validation(
    annotation, generate_value, invalid_values, ignore_early_close
):
    adapter = pydantic.TypeAdapter(annotation)
    constraint = constrain.json_schema(annotation)
    rng = random.Random(0)
    for _ in range(6):
        value = adapter.validate_python(generate_value(rng))
        text = json.dumps(adapter.dump_python(value, mode="json"), ensure_ascii=False)
        assert is_allowed_by_mask(constraint, text) and constraint.parse(text) == value, text
    for data in invalid_values:
        text = json.dumps(data, ensure_ascii=False)
        with pytest.raises(pydantic.ValidationError):
            adapter.validate_json(text)
        assert not is_allowed_by_mask(constraint, text) and not can_parse(constraint, text), text
    for seed in range(2):
        output = generate_random_output(constraint, seed, max_tokens=60)
        assert output.value == adapter.validate_json(output.text)


def test_explain_reports_pydantic_only_bound():
    rows = constrain.json_schema(Annotated[dt.time, Field(le=dt.time(12))]).explain()
    assert ("le=12:00:00", "checked afterwards") in [(row.keyword, row.enforcement) for row in rows]


def test_past_date_mask_tracks_current_date(monkeypatch):
    constraint = constrain.json_schema(pydantic.PastDate)
    next_week = json.dumps(str(get_relative_date(7)))
    assert not is_allowed_by_mask(constraint, next_week)

    next_month = get_relative_date(30)

    class FutureCalendarDate(dt.date):
        today = staticmethod(lambda: next_month)

    monkeypatch.setattr(dt, "date", FutureCalendarDate)
    assert is_allowed_by_mask(constraint, next_week)
