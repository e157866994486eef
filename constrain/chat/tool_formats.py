"""The tool call formats of the supported model families.

To support a new family, add an entry to `TOOL_CALL_FORMATS`. The format is detected from the output
of the model's chat template.
"""

from typing import Any

from constrain.matchers.argument_formats.argument_format import ArgumentFormat
from constrain.matchers.segments.formats import ToolCallFormat

_JSON_CALL_HEAD = '{"name": "$name", "arguments": '
_OPTIONAL_ID_TAILS = ("}", ', "id": "$id"}')

DEFAULT_CALL_FORMAT = ToolCallFormat("json", (), (_JSON_CALL_HEAD,), ("}",), is_tag_optional=True)
"""The fallback for a model with an unsupported format. The prompt describes it to the model."""


def _create_per_call_tag_format(name: str, tag: str, *heads: str, **options: Any) -> ToolCallFormat:
    """Create a format in which `tag` precedes each call and nothing encloses the call list."""
    return ToolCallFormat(name, (tag,), heads, separator=tag, **options)


def _create_json_list_format(name: str, tag: str, closing: str) -> ToolCallFormat:
    return ToolCallFormat(
        name,
        (tag,),
        (_JSON_CALL_HEAD,),
        _OPTIONAL_ID_TAILS,
        separator=", ",
        opening="[",
        closing=closing,
    )


def _create_element_argument_format(member_template: str, terminator: str) -> ArgumentFormat:
    """Create a format in which each argument is an element with a raw string or a typed value."""
    return ArgumentFormat(
        member_templates=(member_template,),
        raw_member_templates=(member_template,),
        terminator=terminator,
    )


def _create_function_xml_format(tag: str, line_break: str) -> ToolCallFormat:
    member_template = f"<parameter=$key>{line_break}$value{line_break}</parameter>\n"
    argument_format = _create_element_argument_format(member_template, f"</function>\n</{tag}>")
    return _create_per_call_tag_format(
        "function-xml", f"<{tag}>", "\n<function=$name>\n", argument_format=argument_format
    )


def _create_arg_pair_template(after_key: str, after_value: str, tag_template: str = "{}") -> str:
    key_tag, value_tag = tag_template.format("arg_key"), tag_template.format("arg_value")
    return f"<{key_tag}>$key</{key_tag}>{after_key}<{value_tag}>$value</{value_tag}>{after_value}"


def _create_arg_pairs_format(
    head: str, member_template: str, terminator: str = "</tool_call>"
) -> ToolCallFormat:
    return _create_per_call_tag_format(
        "arg-pairs",
        "<tool_call>",
        head,
        argument_format=_create_element_argument_format(member_template, terminator),
    )


def _create_arg_pairs_list_format(tag_template: str, after_name: str) -> ToolCallFormat:
    list_tag, call_tag = tag_template.format("tool_calls"), tag_template.format("tool_call")
    return ToolCallFormat(
        "arg-pairs",
        (f"<{list_tag}>",),
        (f"<{call_tag}>$name{after_name}\n",),
        argument_format=_create_element_argument_format(
            _create_arg_pair_template("\n", "\n", tag_template), f"</{call_tag}>"
        ),
        opening="\n",
        separator="\n",
        closing=f"\n</{list_tag}>",
    )


def _create_invoke_xml_format(
    name: str, list_tag: str, invoke_tag: str, argument_format: ArgumentFormat
) -> ToolCallFormat:
    return ToolCallFormat(
        name,
        (f"<{list_tag}>",),
        (f'<{invoke_tag} name="$name">\n',),
        argument_format=argument_format,
        opening="\n",
        separator="\n",
        closing=f"\n</{list_tag}>",
    )


def _create_dsml_format(list_tag: str) -> ToolCallFormat:
    member_template = '<｜DSML｜parameter name="$key" string="{}">$value</｜DSML｜parameter>\n'
    argument_format = ArgumentFormat(
        (member_template.format("false"),), "</｜DSML｜invoke>", (member_template.format("true"),)
    )
    return _create_invoke_xml_format(
        "dsml", f"｜DSML｜{list_tag}", "｜DSML｜invoke", argument_format
    )


def _create_deepseek_format(head: str, tail: str) -> ToolCallFormat:
    return ToolCallFormat(
        "deepseek",
        ("<｜tool▁calls▁begin｜>",),
        (f"<｜tool▁call▁begin｜>{head}",),
        (f"{tail}<｜tool▁call▁end｜>",),
        closing="<｜tool▁calls▁end｜>",
    )


_KIMI_K3_MEMBER = '<|open|>argument key="$key" type="{}"<|sep|>$value<|close|>argument<|sep|>'
_KIMI_K3_TYPES = ("number", "integer", "boolean", "null", "array", "object")
_HARMONY_TYPES = (" <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " json", "")
_INKLING_HEAD = '$name<|content_invoke_tool_json|>{"name":"$name","args":{'
_MINICPM_MEMBER = '<param name="$key">$value</param>'

LFM_CALL_FORMAT = ToolCallFormat(
    "pythonic",
    ("<|tool_call_start|>",),
    ("$name(",),
    argument_format=ArgumentFormat(("$key=$value",), ")", separator=", "),
    opening="[",
    separator=", ",
    closing="]<|tool_call_end|>",
)

TOOL_CALL_FORMATS = (
    # JSON arguments
    _create_per_call_tag_format(
        "hermes",
        "<tool_call>",
        f"\n{_JSON_CALL_HEAD}",
        tails=("}\n</tool_call>",),
        end_tag="</tool_call>",
    ),
    ToolCallFormat(
        "llama3",
        ("<|python_tag|>",),
        (
            '{"name": "$name", "parameters": ',
            '{"type": "function", "name": "$name", "parameters": ',
        ),
        ("}",),
        is_tag_optional=True,
    ),
    _create_per_call_tag_format(
        "mistral", "[TOOL_CALLS]", "$name[ARGS]", "$name[CALL_ID]$id[ARGS]"
    ),
    _create_json_list_format("mistral", "[TOOL_CALLS]", "]"),
    ToolCallFormat(
        "harmony",
        ("<|channel|>commentary to=functions.", "to=functions."),
        tuple(
            f"$name{channel}{content_type}<|message|>"
            for channel in ("", "<|channel|>commentary")
            for content_type in _HARMONY_TYPES
        ),
        separator="<|end|><|start|>assistant to=functions.",
        preamble_markers=("<|channel|>commentary<|message|>", "<|end|><|start|>assistant"),
    ),
    _create_deepseek_format("function<｜tool▁sep｜>$name\n```json\n", "\n```"),
    _create_deepseek_format("$name<｜tool▁sep｜>", ""),
    ToolCallFormat(
        "kimi-k2",
        ("<|tool_calls_section_begin|>",),
        ("<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",),
        ("<|tool_call_end|>",),
        closing="<|tool_calls_section_end|>",
    ),
    ToolCallFormat(
        "cohere",
        ("<|START_ACTION|>",),
        ('{"tool_call_id": "$id", "tool_name": "$name", "parameters": ',),
        ("}",),
        opening="[\n    ",
        separator=",\n    ",
        closing="\n]<|END_ACTION|>",
    ),
    _create_json_list_format("json-list", "<|tool_call|>", "]"),
    _create_json_list_format("json-list", "<tool_calls>", "]</tool_calls>"),
    _create_json_list_format("json-list", "<TOOLCALL>", "]</TOOLCALL>"),
    _create_json_list_format("json-list", "<|tools_prefix|>", "]<|tools_suffix|>")._replace(
        heads=('{"$name": ',), tails=("}",)
    ),
    ToolCallFormat(
        "json-lines",
        ("<tool_calls>",),
        (_JSON_CALL_HEAD,),
        ("}",),
        opening="\n",
        closing="\n</tool_calls>",
    ),
    ToolCallFormat("gigachat", ("<|function_call|>",), (_JSON_CALL_HEAD,), ("}",), separator=None),
    ToolCallFormat(
        "gigachat",
        ("<|message_sep|>\n\nfunction call<|role_sep|>\n",),
        (_JSON_CALL_HEAD,),
        ("}",),
        separator=None,
    ),
    _create_per_call_tag_format("functionary", "<function=", "$name>", tails=("</function>",)),
    _create_per_call_tag_format("functionary", ">>>", "$name\n", is_tag_optional=True),
    ToolCallFormat(
        "solar",
        ("<|tool_calls|>",),
        ("<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>",),
        ("<|tool_call:end|>",),
    ),
    # One element per argument
    _create_function_xml_format("tool_call", line_break="\n"),
    _create_function_xml_format("seed:tool_call", line_break=""),
    _create_arg_pairs_format("$name", _create_arg_pair_template("", "")),
    _create_arg_pairs_format("$name\n", _create_arg_pair_template("\n", "\n")),
    _create_arg_pairs_format("$name\n", _create_arg_pair_template("\n", ""), "\n</tool_call>"),
    _create_arg_pairs_list_format("ifm|{}", after_name=""),
    _create_arg_pairs_list_format("{}:opensource", after_name="<tool_sep:opensource>"),
    _create_dsml_format("function_calls"),
    _create_dsml_format("tool_calls"),
    _create_invoke_xml_format(
        "invoke-xml",
        "minimax:tool_call",
        "invoke",
        _create_element_argument_format('<parameter name="$key">$value</parameter>\n', "</invoke>"),
    ),
    ToolCallFormat(
        "invoke-xml",
        (),
        ('to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">\n',),
        argument_format=_create_element_argument_format(
            '<atem:parameter name="$key">$value</atem:parameter>\n',
            "</atem:invoke>\n</atem:function_calls>",
        ),
        separator="<|eom|><|start|>assistant ",
        is_tag_optional=True,
    ),
    _create_per_call_tag_format(
        "function-xml",
        '<function name="',
        '$name">',
        argument_format=ArgumentFormat(
            (_MINICPM_MEMBER,),
            "</function>",
            (_MINICPM_MEMBER.replace("$value", "<![CDATA[$value]]>"), _MINICPM_MEMBER),
        ),
    ),
    ToolCallFormat(
        "kimi-k3",
        ("<|open|>tools<|sep|>",),
        ('<|open|>call tool="$name" index="$id"<|sep|>',),
        argument_format=ArgumentFormat(
            tuple(map(_KIMI_K3_MEMBER.format, _KIMI_K3_TYPES)),
            "<|close|>call<|sep|>",
            (_KIMI_K3_MEMBER.format("string"),),
        ),
        closing="<|close|>tools<|sep|>",
    ),
    # Comma-separated arguments
    LFM_CALL_FORMAT,
    LFM_CALL_FORMAT._replace(tags=("<|python_start|>",), closing="]", is_tag_optional=True),
    _create_per_call_tag_format(
        "gemma4",
        "<|tool_call>",
        "call:$name{",
        argument_format=ArgumentFormat(
            ("$key:$value",), "}<tool_call|>", separator=",", raw_quote='<|"|>'
        ),
    ),
    ToolCallFormat(
        "cohere",
        ("Action:\n```json\n", "Action: ```json\n"),
        ('{\n        "tool_name": "$name",\n        "parameters": {\n            ',),
        argument_format=ArgumentFormat(
            ('"$key": $value',), "\n        }\n    }", separator=",\n            "
        ),
        opening="[\n    ",
        separator=",\n    ",
        closing="\n]```",
    ),
    ToolCallFormat(
        "inkling",
        (),
        (_INKLING_HEAD, f"<|message_model|>{_INKLING_HEAD}"),
        argument_format=ArgumentFormat(('"$key":$value',), "}}<|end_message|>", separator=","),
        is_tag_optional=True,
    ),
)
