"""Schema generators that match Pydantic's validation, much of which its default schemas omit."""

import datetime
import json
import zoneinfo
from decimal import Decimal
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from constrain.compiler.json_schema.parser import formats, pydantic_patterns
from constrain.compiler.json_schema.parser.annotations import OwnWords
from constrain.compiler.json_schema.parser.dialects import (
    COMPOSED_VALUE_KEYWORD,
    NUMERIC_STRING_KEYWORD,
    PYTHON_VALIDATOR_KEYWORD,
)

_KEYWORD_BY_BOUND = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
}


class BaselineSchemaGenerator(GenerateJsonSchema):
    """Generates Pydantic's schema without defaults that are not valid JSON, such as infinity."""

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().default_schema(schema)
        try:
            json.dumps(json_schema.get("default"), allow_nan=False)
        except ValueError:
            del json_schema["default"]
        return json_schema

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        # If `BaseModel` is the first base class, its schema hook shadows the hook of `OwnWords`.
        annotation = {COMPOSED_VALUE_KEYWORD: True} if issubclass(schema["cls"], OwnWords) else {}
        return super().model_schema(schema) | annotation


class LenientSchemaGenerator(BaselineSchemaGenerator):
    """Generates a schema that accepts every value that Pydantic accepts."""

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        """Convert escapes such as `\\w`, which are Unicode in Pydantic but ASCII in JSON Schema."""
        json_schema = super().str_schema(schema)
        if "pattern" in json_schema:
            flags = getattr(schema["pattern"], "flags", 0)
            json_schema["pattern"] = pydantic_patterns.convert_pattern(
                json_schema["pattern"], flags
            )
        return json_schema

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().dict_schema(schema)
        # Pydantic's propertyNames describes the Python keys, which can be numbers.
        json_schema.pop("propertyNames", None)
        return json_schema


class ExactSchemaGenerator(LenientSchemaGenerator):
    """Generates a schema with Pydantic's implicit constraints, for the token mask to enforce."""

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        max_digits = schema.get("max_digits")
        max_scale = schema.get("decimal_places")
        bounds = {
            _KEYWORD_BY_BOUND[key]: float(schema[key])
            for key in _KEYWORD_BY_BOUND
            if schema.get(key) is not None
        }
        # Without decimal_places, any number of the max_digits digits can be fraction digits.
        scales = (
            range(max_digits + 1) if max_digits is not None and max_scale is None else [max_scale]
        )
        alternatives = []
        for scale in scales:
            number_keywords = dict(bounds)
            divisor = schema.get("multiple_of") or (
                None if scale is None else Decimal(10) ** -scale
            )
            if divisor is not None:
                number_keywords["multipleOf"] = float(divisor)
            if max_digits is not None:
                magnitude_limit = 10 ** (max_digits - scale)
                number_keywords["exclusiveMaximum"] = min(
                    magnitude_limit, number_keywords.get("exclusiveMaximum", magnitude_limit)
                )
                number_keywords["exclusiveMinimum"] = max(
                    -magnitude_limit, number_keywords.get("exclusiveMinimum", -magnitude_limit)
                )
            alternatives += [
                {"type": "number", **number_keywords},
                {"type": "string", NUMERIC_STRING_KEYWORD: number_keywords},
            ]
        return {"anyOf": alternatives}

    def date_schema(self, schema: Any) -> JsonSchemaValue:
        return super().date_schema(schema) | _create_date_bounds(schema, is_date_only=True)

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = _create_temporal_schema("date-time", schema) | _create_date_bounds(
            schema, is_date_only=False
        )
        return _add_python_validators(json_schema, schema, "now_op", *_KEYWORD_BY_BOUND)

    def time_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = _create_temporal_schema("time", schema) | _create_time_bounds(schema)
        return _add_python_validators(json_schema, schema, *_KEYWORD_BY_BOUND)

    def timedelta_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema: JsonSchemaValue = {"type": "string", "pattern": pydantic_patterns.DURATION}
        lower_bounds = (schema[key] for key in ("ge", "gt") if schema.get(key) is not None)
        if any(bound >= datetime.timedelta(0) for bound in lower_bounds):
            json_schema["allOf"] = [{"pattern": "^P"}]
        return _add_python_validators(json_schema, schema, *_KEYWORD_BY_BOUND)

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().url_schema(schema)
        # Pydantic accepts and percent-encodes characters that the "uri" format rejects.
        del json_schema["format"]
        is_host_required = bool(schema.get("host_required"))
        return json_schema | {
            "pattern": pydantic_patterns.create_url_pattern(
                schema.get("allowed_schemes"), is_host_required
            )
        }

    def multi_host_url_schema(self, schema: Any) -> JsonSchemaValue:
        pattern = pydantic_patterns.create_url_pattern(
            schema.get("allowed_schemes"), is_host_required=True, allow_multiple_hosts=True
        )
        return super().multi_host_url_schema(schema) | {"pattern": pattern}

    def complex_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": "string", "pattern": pydantic_patterns.COMPLEX}

    def bytes_schema(self, schema: Any) -> JsonSchemaValue:
        # maxLength counts characters, but Pydantic's max_length counts bytes.
        return _add_python_validators(super().bytes_schema(schema), schema, "max_length")

    def json_schema(self, schema: Any) -> JsonSchemaValue:
        return super().json_schema(schema) | {PYTHON_VALIDATOR_KEYWORD: ["Json"]}

    def uuid_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().uuid_schema(schema)
        if schema.get("version"):
            json_schema["pattern"] = pydantic_patterns.create_uuid_pattern(schema["version"])
        return json_schema

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().tagged_union_schema(schema)
        if "discriminator" in json_schema:
            # The tag is required even if it has a default, because it selects the class.
            json_schema |= {
                "type": "object",
                "required": [json_schema["discriminator"]["propertyName"]],
            }
        return json_schema

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().dict_schema(schema)
        if "keys_schema" in schema:
            # Pydantic's patternProperties would allow keys that do not match the pattern.
            for value_schema in json_schema.pop("patternProperties", {}).values():
                json_schema["additionalProperties"] = value_schema
            key_schema = self.generate_inner(schema["keys_schema"])
            json_schema["propertyNames"] = self._convert_to_key_schema(key_schema)
        return json_schema

    def _convert_to_key_schema(self, schema: JsonSchemaValue) -> JsonSchemaValue:
        """Return a schema for the values of `schema` serialized as JSON object keys."""
        schema = self.resolve_ref_schema(schema)
        enum_values = [schema["const"]] if "const" in schema else schema.get("enum")
        if enum_values is not None:
            return {
                "enum": [
                    value if isinstance(value, str) else json.dumps(value) for value in enum_values
                ]
            }
        if "anyOf" in schema:
            return {"anyOf": [self._convert_to_key_schema(branch) for branch in schema["anyOf"]]}
        if schema.get("type") == "boolean":
            return {"enum": ["true", "false"]}
        if schema.get("type") not in ("integer", "number"):
            return schema
        number_keywords = {
            key: schema[key] for key in (*_KEYWORD_BY_BOUND.values(), "multipleOf") if key in schema
        }
        key_schema = {NUMERIC_STRING_KEYWORD: number_keywords}
        if schema["type"] == "integer":
            return key_schema | {"pattern": "^(0|-?[1-9][0-9]{0,17})$"}
        return key_schema

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().generate_inner(schema)
        if json_schema.get("format") in _NETWORK_FORMATS:
            names = _NETWORK_FORMATS[json_schema["format"]]
            return {"type": "string", "anyOf": [{"format": name} for name in names]}
        if any(
            branch.get("format") == "fraction" for branch in json_schema.get("anyOf", [json_schema])
        ):
            return json_schema | {"pattern": pydantic_patterns.FRACTION}
        function = schema.get("function")
        if isinstance(function, dict) and schema["type"].startswith("function-"):
            json_schema = _apply_builtin_validator(json_schema, function["function"])
            name = getattr(function["function"], "__name__", "validator")
            return {
                **json_schema,
                PYTHON_VALIDATOR_KEYWORD: [
                    *json_schema.get(PYTHON_VALIDATOR_KEYWORD, ()),
                    f"{name}()",
                ],
            }
        return json_schema


_NETWORK_FORMATS = {
    "ipvanyaddress": ["ipv4", "ipv6"],
    "ipv4interface": [formats.IPV4_INTERFACE],
    "ipv6interface": [formats.IPV6_INTERFACE],
    "ipvanyinterface": [formats.IPV4_INTERFACE, formats.IPV6_INTERFACE],
    "ipv4network": [formats.IPV4_NETWORK],
    "ipv6network": [formats.IPV6_NETWORK],
    "ipvanynetwork": [formats.IPV4_NETWORK, formats.IPV6_NETWORK],
}


_EXCLUDE_RESERVED_DOMAINS = {"not": {"pattern": pydantic_patterns.RESERVED_DOMAIN}}
_CONSTRAINT_BY_FORMAT: dict[str, JsonSchemaValue] = {
    "base64": {"pattern": pydantic_patterns.BASE64},
    "base64url": {"pattern": pydantic_patterns.BASE64_URL},
}
_CONSTRAINT_BY_CLASS_NAME: dict[str, JsonSchemaValue] = {
    "EmailStr": {"pattern": pydantic_patterns.EMAIL, **_EXCLUDE_RESERVED_DOMAINS},
    "NameEmail": {"pattern": pydantic_patterns.NAME_AND_EMAIL, **_EXCLUDE_RESERVED_DOMAINS},
    "PaymentCardNumber": {"pattern": pydantic_patterns.CARD_NUMBER},
    "ByteSize": {"pattern": pydantic_patterns.BYTE_SIZE},
}


def _apply_builtin_validator(json_schema: JsonSchemaValue, validator: Any) -> JsonSchemaValue:
    """Add the keywords that are equivalent to `validator`, if it validates a Pydantic type."""
    if not getattr(validator, "__module__", "").startswith("pydantic."):
        return json_schema
    class_name = getattr(validator, "__qualname__", "").partition(".")[0]
    constraint = _CONSTRAINT_BY_CLASS_NAME.get(class_name) or _CONSTRAINT_BY_FORMAT.get(
        json_schema.get("format", "")
    )
    if json_schema.get("format") == "zoneinfo":
        constraint = {"enum": sorted(zoneinfo.available_timezones())}
    if constraint is None:
        return json_schema
    schema_without_format = {key: value for key, value in json_schema.items() if key != "format"}
    return schema_without_format | {"allOf": [*json_schema.get("allOf", ()), constraint]}


def _create_temporal_schema(name: str, schema: Any) -> JsonSchemaValue:
    """Return a schema for the format `name`, its `-local` variant or both, by `tz_constraint`."""
    timezone_constraint = schema.get("tz_constraint")
    if timezone_constraint is None:
        return {"type": "string", "anyOf": [{"format": name}, {"format": f"{name}-local"}]}
    return {"type": "string", "format": f"{name}-local" if timezone_constraint == "naive" else name}


def _add_python_validators(
    json_schema: JsonSchemaValue, schema: Any, *keys: str
) -> JsonSchemaValue:
    """Record the constraints in `keys` that only Pydantic fully enforces, for `explain`."""
    names = [f"{key}={schema[key]}" for key in keys if schema.get(key) is not None]
    return json_schema | {PYTHON_VALIDATOR_KEYWORD: names} if names else json_schema


def _create_date_bounds(schema: Any, is_date_only: bool) -> JsonSchemaValue:
    """Return a `pattern` keyword for the date bounds in `schema`, or {} if it has none.

    Unless `is_date_only`, a bound has a time of day, and a time zone widens it by one day.
    """
    lower_dates = [datetime.date.min]
    upper_dates = [datetime.date.max]
    bounds = {
        key: schema[key] for key in _KEYWORD_BY_BOUND if isinstance(schema.get(key), datetime.date)
    }
    if now_op := schema.get("now_op"):
        now = datetime.date.today() if is_date_only else datetime.datetime.now().astimezone()
        bounds["lt" if now_op == "past" else "gt"] = now
    for key, bound in bounds.items():
        inward_days = -1 if getattr(bound, "tzinfo", None) else 0
        if is_date_only and key in ("gt", "lt"):
            inward_days = 1
        is_lower = key in ("ge", "gt")
        ordinal = bound.toordinal() + (inward_days if is_lower else -inward_days)
        day = datetime.date.fromordinal(min(max(ordinal, 1), datetime.date.max.toordinal()))
        (lower_dates if is_lower else upper_dates).append(day)
    if len(lower_dates) == len(upper_dates) == 1:
        return {}
    return {
        "pattern": pydantic_patterns.create_range_pattern(
            max(lower_dates).isoformat(), min(upper_dates).isoformat()
        )
    }


def _create_time_bounds(schema: Any) -> JsonSchemaValue:
    """Return a `pattern` keyword for the time bounds in `schema`, at a precision of one second.

    Return {} if there are no bounds, or if one has a time zone, which only Pydantic enforces.
    """
    bounds = {
        key: schema[key] for key in _KEYWORD_BY_BOUND if isinstance(schema.get(key), datetime.time)
    }
    if not bounds or any(bound.tzinfo for bound in bounds.values()):
        return {}
    min_time = bounds.get("ge") or bounds.get("gt") or datetime.time.min
    max_time = bounds.get("le") or bounds.get("lt") or datetime.time.max
    if max_time == bounds.get("lt") and max_time > datetime.time.min:
        max_datetime = datetime.datetime.combine(datetime.date.max, max_time)
        max_time = (max_datetime - datetime.timedelta(microseconds=1)).time()
    return {
        "pattern": pydantic_patterns.create_range_pattern(
            f"{min_time:%H:%M:%S}", f"{max_time:%H:%M:%S}"
        )
    }
