"""Reports how each keyword of a schema is enforced, and why a schema is unsatisfiable."""

import math

from constrain.compiler.json_schema.codegen.compiler import CompiledSchema, SchemaNode
from constrain.compiler.json_schema.normalize import keywords
from constrain.compiler.json_schema.normalize.ir import FALSE_TERM
from constrain.compiler.json_schema.parser import dialects
from constrain.compiler.json_schema.parser.document import Subschema
from constrain.errors import InvalidConstraint
from constrain.results import Enforcement, ExplanationRow

_STRUCTURAL_KEYWORDS = ("$schema", "$id", "$defs", "definitions", dialects.NUMERIC_STRING_KEYWORD)
# Each key is enforced by the same mechanism as its primary keyword.
_PRIMARY_KEYWORDS = {
    "then": "if",
    "else": "if",
    "minContains": "contains",
    "maxContains": "contains",
    "additionalProperties": "patternProperties",
}


def explain_keywords(schema: CompiledSchema) -> list[ExplanationRow]:
    """Return the enforcement of each keyword in `schema`."""
    residual_checks = set(schema.residual_checks)
    # A residual check covers all subschemas under its keyword. The exception is oneOf, whose
    # branches are masked even if their mutual exclusion is not.
    worklist = [subschema for subschema, keyword in residual_checks if not keyword]
    for subschema, keyword in residual_checks:
        if keyword != "oneOf":
            covered_keywords = [
                key for key in subschema.keywords if keyword in (key, _PRIMARY_KEYWORDS.get(key))
            ]
            worklist += [child for key in covered_keywords for child in subschema.get_children(key)]
    unmasked_subschemas: set[Subschema] = set()
    for subschema in worklist:
        if subschema not in unmasked_subschemas:
            unmasked_subschemas.add(subschema)
            worklist += [
                child for keyword in subschema.keywords for child in subschema.get_children(keyword)
            ]
    rows: dict[tuple[str, str], Enforcement] = {}
    for subschema in schema.validator.document.subschemas:
        for keyword in subschema.contents if isinstance(subschema.contents, dict) else ():
            if keyword == dialects.PYTHON_VALIDATOR_KEYWORD:
                validator_names = subschema.contents[keyword]
                rows |= {
                    (subschema.pointer, name): Enforcement.CHECKED_AFTERWARDS
                    for name in validator_names
                }
            elif keyword not in subschema.keywords:
                if keyword not in _STRUCTURAL_KEYWORDS:
                    rows[subschema.pointer, keyword] = Enforcement.ANNOTATION
            elif (
                subschema in unmasked_subschemas
                or {(subschema, keyword), (subschema, _PRIMARY_KEYWORDS.get(keyword))}
                & residual_checks
            ):
                rows[subschema.pointer, keyword] = Enforcement.CHECKED_WHILE_DECODING
            elif keyword not in _STRUCTURAL_KEYWORDS:
                rows.setdefault((subschema.pointer, keyword), Enforcement.MASKED)
    return [
        ExplanationRow(pointer, keyword, enforcement)
        for (pointer, keyword), enforcement in rows.items()
    ]


def create_unsatisfiable_error(schema: CompiledSchema) -> InvalidConstraint:
    """Return an error that points to the deepest required subschema that is unsatisfiable."""
    node = schema.root
    visited = {schema.root}
    while True:
        child = _find_unsatisfiable_child(schema, node)
        if child is None or child in visited:
            break
        node = child
        visited.add(node)
    subschema = (
        schema.validator.document.root if node.terms == (FALSE_TERM,) else node.terms[0].subschema
    )
    reason = "the recursion has no base case" if child else _describe_contradiction(subschema)
    return InvalidConstraint(f"{reason}, so no value fits", pointer=subschema.pointer)


def _find_unsatisfiable_child(schema: CompiledSchema, node: SchemaNode) -> SchemaNode | None:
    """Return the node of a required property or item of `node` that is unsatisfiable, or None."""
    for alternative in node.alternatives:
        required_indexes = (
            range(min(alternative.min_size, 100)) if alternative.kind == "array" else ()
        )
        for key in (*alternative.required_keys, *required_indexes):
            child = schema.find_node(alternative.get_member_terms(key))
            if child and child.terms != (FALSE_TERM,) and not schema.is_satisfiable(child):
                return child
    return None


def _describe_contradiction(subschema: Subschema) -> str:
    keyword_values = subschema.keywords
    min_keywords = [
        "minimum",
        "exclusiveMinimum",
        *(f"min{suffix}" for suffix in keywords.SIZE_KEYWORD_SUFFIXES.values()),
    ]
    for min_keyword in min_keywords:
        is_numeric = min_keyword.lower().endswith("minimum")
        for max_keyword in (
            ("maximum", "exclusiveMaximum") if is_numeric else (min_keyword.replace("min", "max"),)
        ):
            bounds = [keyword_values.get(min_keyword), keyword_values.get(max_keyword)]
            if (
                all(type(bound) in (int, float) for bound in bounds)
                and keyword_values[min_keyword] > keyword_values[max_keyword]
            ):
                return (
                    f"{min_keyword} {keyword_values[min_keyword]} is above "
                    f"{max_keyword} {keyword_values[max_keyword]}"
                )
    if (
        keyword_values.get("additionalProperties")
        and keyword_values["additionalProperties"].contents is False
    ):
        for key in keyword_values.get("required", ()):
            if (
                key not in keyword_values.get("properties", ())
                and "patternProperties" not in keyword_values
            ):
                return f"{key!r} is required, but additionalProperties forbids it"
    if len(keyword_values.get("required", ())) > keyword_values.get("maxProperties", math.inf):
        return (
            f"{len(keyword_values['required'])} keys are required, but maxProperties allows fewer"
        )
    if not keyword_values:
        return "the schema is false"
    if keyword_values.get("enum") == []:
        return "the enum is empty"
    return f"the keywords {', '.join(keyword_values)} contradict each other"
