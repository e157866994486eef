"""Parsing of tools from functions, classes, and OpenAI, Anthropic or MCP definitions."""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import docstring_parser
import pydantic

from constrain.compiler.json_schema.parser import loader
from constrain.compiler.json_schema.parser.conventions import transform_subschemas
from constrain.constraints.base import MAX_CACHED_CONSTRAINTS, Constraint
from constrain.constraints.json_schema import json_schema
from constrain.errors import InvalidConstraint
from constrain.utils.annotations import get_parameter_types, get_signature

_TOOL_NAME_PATTERN = re.compile(r"[\w.:/-]+")
_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")
_KEYWORD_PARAMETER_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class ToolDefinition(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON Schema of the arguments, as the prompt shows it."""
    arguments_constraint: Constraint[Any]
    is_function: bool = False

    @property
    def openai_definition(self) -> dict[str, Any]:
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
        }
        return {"type": "function", "function": function}


def parse_tool_definition(definition: Any) -> ToolDefinition:
    """Parse a function, class or mapping. Raise `InvalidConstraint` if it is not a valid tool."""
    if isinstance(definition, pydantic.BaseModel):
        # For example, an instance of the MCP client's tool class.
        definition = definition.model_dump(by_alias=True, exclude_none=True)
    if isinstance(definition, Mapping):
        definition = definition.get("function", definition)
        name = definition.get("name") if isinstance(definition, Mapping) else None
        parse_definition: Callable[[str, Any], ToolDefinition] = _parse_mapping_tool
    elif callable(definition):
        name = getattr(definition, "__name__", None)
        parse_definition = (
            _parse_class_tool if isinstance(definition, type) else _parse_function_tool
        )
    else:
        raise InvalidConstraint(
            "a tool must be a function, a Pydantic model or a definition mapping, not "
            f"{definition!r:.80}"
        )
    if not isinstance(name, str) or not _TOOL_NAME_PATTERN.fullmatch(name):
        raise InvalidConstraint(
            "a tool requires a name that consists of letters, digits and _ - . : /, but "
            f"{definition!r:.80} has none"
        )
    try:
        return parse_definition(name, definition)
    except InvalidConstraint as error:
        error.args = (f"the tool {name}: {error}",)
        raise


def _create_arguments_constraint(schema: object) -> Constraint[Any]:
    # Models generate arguments in the order of the user's request, and a fixed order would prevent
    # them from adding a skipped one.
    return json_schema(schema, key_order="any")


def _parse_mapping_tool(name: str, definition: Mapping[str, Any]) -> ToolDefinition:
    schemas = [definition[key] for key in _SCHEMA_KEYS if definition.get(key) is not None]
    if not schemas and definition.get("type", "function") != "function":
        raise InvalidConstraint(
            f"the definition has type={definition['type']!r} and no parameters; only function "
            "tools are supported"
        )
    if not schemas and "properties" in definition:
        raise InvalidConstraint(
            "the definition has a top-level 'properties' key; move the schema to 'parameters'"
        )
    parameters = (schemas[0] if schemas else None) or {"properties": {}}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise InvalidConstraint("'parameters' must be the JSON Schema of an object")
    # Chat templates and request bodies serialize only dict, not every Mapping.
    parameters = {"type": "object", **json.loads(loader.serialize_schema(parameters))}
    description = str(definition.get("description") or "")
    return ToolDefinition(name, description, parameters, _create_arguments_constraint(parameters))


def _parse_class_tool(name: str, tool_class: type) -> ToolDefinition:
    is_record = issubclass(tool_class, pydantic.BaseModel | dict) or dataclasses.is_dataclass(
        tool_class
    )
    if not is_record:
        raise InvalidConstraint("a tool class must be a Pydantic model, a dataclass or a TypedDict")
    arguments_constraint = _create_arguments_constraint(tool_class)
    view = arguments_constraint.view
    assert view is not None
    root = view.target or view
    if root.types != ["object"]:
        raise InvalidConstraint("the arguments must be an object, not a list or a scalar")
    parameters = transform_subschemas(
        {**root.keywords, **arguments_constraint.schema}, _remove_title
    )
    parameters.pop("$ref", None)
    return ToolDefinition(name, parameters.pop("description", ""), parameters, arguments_constraint)


def _remove_title(schema: dict[str, Any]) -> dict[str, Any]:
    """Return `schema` without its title, which Pydantic only derives from the name."""
    return {key: value for key, value in schema.items() if key != "title"}


def _parse_function_tool(name: str, function: Callable[..., Any]) -> ToolDefinition:
    tool = _parse_class_tool(name, _create_arguments_model(function))
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    properties = tool.parameters["properties"]
    for parameter in docstring.params:
        if parameter.arg_name in properties and parameter.description:
            properties[parameter.arg_name].setdefault("description", parameter.description)
    return tool._replace(description=(docstring.description or "").strip(), is_function=True)


def extract_keyword_arguments(arguments: pydantic.BaseModel) -> dict[str, Any]:
    """Return the keyword arguments for a tool function from its validated `arguments` model."""
    fields = type(arguments).model_fields
    return {str(fields[name].alias): value for name, value in arguments}


@functools.lru_cache(MAX_CACHED_CONSTRAINTS)
def _create_arguments_model(function: Callable[..., Any]) -> type[pydantic.BaseModel]:
    """Create a Pydantic model with one field per parameter of `function`."""
    try:
        parameters = get_signature(function).parameters.values()
        hints = get_parameter_types(function)
    except (NameError, TypeError, ValueError) as error:
        raise InvalidConstraint(f"the function signature cannot be inspected: {error}") from error

    fields: dict[str, Any] = {}
    for index, parameter in enumerate(parameters):
        if parameter.kind not in _KEYWORD_PARAMETER_KINDS:
            parameter_kind = parameter.kind.description
            raise InvalidConstraint(
                f"parameter {parameter.name} is {parameter_kind}, but tool arguments are passed "
                "by keyword"
            )
        if parameter.name not in hints:
            raise InvalidConstraint(f"parameter {parameter.name} has no type annotation")
        default = ... if parameter.default is parameter.empty else parameter.default
        # An alias allows parameter names that Pydantic reserves.
        fields[f"field_{index}"] = (
            _add_field_alias(hints[parameter.name], parameter.name),
            default,
        )
    try:
        return pydantic.create_model(function.__name__, **fields)
    except pydantic.PydanticUserError as error:
        reason = error.message.partition(". ")[0]
        raise InvalidConstraint(f"a parameter has no JSON Schema: {reason}") from error


def _add_field_alias(hint: Any, name: str) -> Any:
    """Annotate `hint` with the alias `name`, and use its string metadata as the description."""
    descriptions = [
        metadata for metadata in getattr(hint, "__metadata__", ()) if isinstance(metadata, str)
    ]
    if descriptions:
        return Annotated[hint, pydantic.Field(alias=name, description=" ".join(descriptions))]
    return Annotated[hint, pydantic.Field(alias=name)]
