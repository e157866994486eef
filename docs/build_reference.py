"""Print the API reference, built from the docstrings. `make reference` saves it as docs/api.md."""

import re
from pathlib import Path

import griffe

REPOSITORY_ROOT = Path(__file__).parent.parent
PACKAGES = (
    "constrain",
    "constrain.testing",
    "constrain_langchain",
    "constrain_llama_index",
    "constrain_server",
    "constrain_spark",
)
MAX_LINE_LENGTH = 96

# The public members of each exported class, in the order of their rows in the reference.
# A member that is not listed here is internal, even if its name has no leading underscore.
PUBLIC_MEMBERS = {
    "Activation": "constraint results options cursor",
    "Adapter": "name supports unwrap clients vocabulary install host",
    "BlockOptions": """
        tokenizer dialect on_budget on_spoiled answer_first time_limit thinking chat_template_kwargs
    """,
    "Chunk": "text tokens partial reasoning generation tool_calls finish_reason",
    "Classification": "probabilities coverage label",
    "ClassifyOptions": """
        instructions tokenizer system_prompt chat_template chat_template_kwargs cache_salt model
        dialect
    """,
    "Constraint": "after schema view grammar_text parse parse_partial parser explain",
    "Cursor": """
        constraint warned advance timings result vocabulary max_tokens end_tokens may_close tokens
        data ended steered answer text reasoning closing out_of_tokens fork can_end must_end
        restrict allows forced trim
    """,
    "Dispatcher": "llm current hold carry in_thread",
    "Document": "unread places box_of doubts_at",
    "Draft": """
        context slot vocabulary guessed notes guessed_at done allows restrict push add_forced
    """,
    "DraftModel": "min_tokens max_tokens min_confidence check propose",
    "ExtractOptions": """
        instructions confidence doubt_below retries batch_size date_order chunk_tokens passes
    """,
    "Feed": "slot start tokens outputs",
    "FinishReason": """
        NOT_FINISHED MAX_TOKENS EOS_TOKEN CANCELLED TIME_LIMIT STOP_SEQUENCE TOKEN_LIMIT ERROR
    """,
    "FunctionOptions": "retries context",
    "GenerateOptions": "model extra_body cache_salt",
    "Generation": """
        text value finish_reason closed overruled spoils free_answer reasoning tool_calls
        tool_format error prompt input_token_count cached_token_count generated_token_count
        reasoning_token_count forced_token_count drafted_token_count accepted_token_count seed
        producer timings tokens input_tokens message acceptance to_dict to_json
    """,
    "GenerationFailed": "text",
    "Host": """
        context_size check sampler open_session name vocabulary chat_templates tokenize render
    """,
    "InvalidConstraint": "pointer line column",
    "InvalidOutput": "text",
    "LikelyValues": "check propose",
    "LoadOptions": """
        revision filename mmproj n_gpu_layers split_mode main_gpu tensor_split vocab_only use_mmap
        use_mlock kv_overrides seed n_ctx n_batch n_ubatch n_threads n_threads_batch
        rope_scaling_type pooling_type attention_type rope_freq_base rope_freq_scale yarn_ext_factor
        yarn_attn_factor yarn_beta_fast yarn_beta_slow yarn_orig_ctx logits_all embedding
        offload_kqv flash_attn op_offload swa_full no_perf last_n_tokens_size lora_base lora_scale
        lora_path numa chat_format chat_handler draft_model tokenizer type_k type_v spm_infill
        verbose
    """,
    "Options": "has_penalties never_sampled",
    "OutOfRetries": "attempts",
    "OutOfTokens": "generation",
    "PromptLookup": "max_tokens min_match max_match check propose",
    "Record": """
        id status value error raw_text raw_output spans confidence generation overruled pages
        alternatives doubts written boxes to_dict
    """,
    "Sampler": "pick accept",
    "SchemaView": """
        pointer keywords is_boolean types values target properties additional_properties items
        branches ways all_types kind description all_properties at
    """,
    "Session": "slots can_rewind free_cells tokens evaluate truncate copy release",
    "SpoiledValue": "generation spoils overruled",
    "Summary": "rows ok doubtful empty error overruled ran seconds accuracy cut",
    "Token": "id text logprob rank top constrained_logprob bytes",
    "TokenPredictor": "check propose",
    "ToolCall": "id name arguments json_arguments",
    "ToolCallDelta": "index id name arguments",
    "Vocabulary": """
        pieces end_tokens special_tokens added_tokens leading_space token_of derived compiled
        text_of shown matching starting_with special_token_of spell spell_greedily
    """,
    "Answer": "free_answer value",
    "Call": "name arguments",
    "FakeModel": "prompts context_size create_completion create_chat_completion",
    "ChatConstrained": """
        llm temperature max_tokens stop timeout options bind_tools with_structured_output
    """,
    "ConstrainedLLM": "context_window generate_kwargs class_name metadata complete stream_complete",
    "ConstrainedProgram": "prompt output_cls acall stream_call astream_call",
    "Settings": "host port api_key max_body_bytes max_queue batch_size",
    "GGUFExtractor": """
        schema schemaClass instructions dateOrder doubtBelow examples chunkTokens passes setParams
        model server loadOptions samplingOptions constraintOptions batchSize systemPrompt
        chatTemplate formatVersion setInputCol setOutputCol getMetadata
    """,
    "GGUFGenerator": """
        regex grammar useChatTemplate model server loadOptions samplingOptions constraintOptions
        batchSize systemPrompt chatTemplate formatVersion setParams setInputCol setOutputCol
        getMetadata
    """,
}


def format_signature(function, annotation_source):
    """Format the signature of `function` with the type annotations of `annotation_source`."""
    annotations = {
        parameter.name: parameter.annotation for parameter in annotation_source.parameters
    }
    parameters = []
    previous_kind = None
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        kind = parameter.kind
        if kind is kind.keyword_only and previous_kind not in (kind, kind.var_positional):
            parameters.append("*")
        previous_kind = kind
        variadic_prefix = {kind.var_positional: "*", kind.var_keyword: "**"}.get(kind, "")
        declaration = variadic_prefix + parameter.name
        annotation = parameter.annotation
        if not variadic_prefix:
            annotation = annotations.get(parameter.name, annotation)
        if annotation is not None:
            declaration += f": {annotation}"
        if parameter.default is not None and not variadic_prefix:
            declaration += f" = {parameter.default}"
        parameters.append(declaration)
    prefix = f"async {function.name}" if "async" in function.labels else function.name
    suffix = "" if annotation_source.returns is None else f" -> {annotation_source.returns}"
    single_line = f"{prefix}({', '.join(parameters)}){suffix}"
    if len(single_line) <= MAX_LINE_LENGTH:
        return single_line
    parameter_lines = [f"    {declaration}," for declaration in parameters]
    return "\n".join([f"{prefix}(", *parameter_lines, f"){suffix}"])


def format_docstring(definition):
    """Return the docstring of `definition` as a list of Markdown paragraphs."""
    if not definition.docstring:
        return []
    paragraphs = []
    for section in definition.docstring.parse("google", warnings=False):
        if isinstance(section.value, str):
            paragraphs.append(section.value)
        else:
            lines = [
                f"- `{element.name}`: {collapse_whitespace(element.description)}"
                for element in section.value
            ]
            paragraphs.append("\n".join(lines))
    return paragraphs


def collapse_whitespace(text):
    return re.sub(r"\s+", " ", text)


def format_annotation(annotation):
    """Format `annotation`. An option's `Annotated[type, Field(default)]` gives `type = default`."""
    if not str(annotation).startswith("Annotated["):
        return str(annotation)
    value_type, *metadata = annotation.slice.elements
    field = next(element for element in metadata if str(element).startswith("Field("))
    default = str(field.arguments[0])
    return str(value_type) if default.startswith("get_args(") else f"{value_type} = {default}"


def format_member_row(member):
    """Return the Markdown table row for the class member `member`."""
    declaration = member.name
    if member.is_function:
        names = [parameter.name for parameter in member.parameters if parameter.name != "self"]
        declaration += f"({', '.join(names)})"
    elif member.annotation:
        declaration += f": {format_annotation(member.annotation)}"
    docstring = member.docstring.value if member.docstring else ""
    description = collapse_whitespace(docstring.split("Args:")[0]).strip()
    cells = [cell.replace("|", "\\|") for cell in (f"`{declaration}`", description)]
    return f"| {' | '.join(cells)} |"


def find_member(class_definition, member_name):
    """Return the first definition of `member_name` in the MRO of `class_definition`.

    Raises:
        LookupError: Neither the class nor any of its bases defines `member_name`.
    """
    for owner in (class_definition, *class_definition.mro()):
        member = owner.members.get(member_name)
        if member is not None and not member.is_alias:
            return member
    raise LookupError(
        f"PUBLIC_MEMBERS lists {class_definition.name}.{member_name}, which does not exist; "
        "restore the member or remove it from the list"
    )


def format_entry(name, definition, exported_names):
    """Return the Markdown section for `definition`, which a package exports as `name`."""
    paragraphs = [f"### `{name}`"]
    if definition.is_function:
        # The first overload shows how the parameter types determine the return type.
        signature = format_signature(definition, (definition.overloads or [definition])[0])
        paragraphs.append(f"```text\n{signature}\n```")
    elif definition.is_class:
        constructor = definition.members.get("__init__")
        if constructor is not None and constructor.lineno:
            signature = format_signature(constructor, constructor)
            signature = signature.replace("__init__", name).removesuffix(" -> None")
            paragraphs.append(f"```text\n{signature}\n```")
    paragraphs += format_docstring(definition)
    if definition.is_class:
        public_bases = [base.name for base in definition.mro() if base.name in exported_names]
        if public_bases:
            paragraphs.append(f"A kind of `{public_bases[0]}`.")
        rows = [
            format_member_row(find_member(definition, member_name))
            for member_name in PUBLIC_MEMBERS.get(name, "").split()
        ]
        if rows:
            paragraphs.append("\n".join(["| member | |", "|---|---|", *rows]))
    return "\n\n".join(paragraphs)


def build_reference():
    """Return the API reference of `PACKAGES` as Markdown.

    Raises:
        LookupError: `PUBLIC_MEMBERS` lists a class or a member that does not exist.
    """
    loader = griffe.GriffeLoader(search_paths=[REPOSITORY_ROOT, REPOSITORY_ROOT / "integrations"])
    modules = [loader.load(package) for package in PACKAGES]
    exported_names = {name for module in modules for name in module.exports}
    class_names = {name for module in modules for name in module.exports if module[name].is_class}
    if unknown_names := sorted(PUBLIC_MEMBERS.keys() - class_names):
        raise LookupError(
            f"PUBLIC_MEMBERS lists {unknown_names}, which no package exports as classes; "
            "export them or remove them from the list"
        )
    sections = ["# API reference", "Built from the docstrings by `make reference`."]
    for module in modules:
        sections.append(f"## `{module.name}`")
        for name in sorted(module.exports, key=lambda name: (name[0].isupper(), name)):
            if not module[name].is_module:
                sections.append(format_entry(name, module[name].final_target, exported_names))
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(build_reference())
