"""Rejects a restated or rewritten statement that has lost, gained or changed a clause."""

import re

from constrain.constraints.base import Constraint
from constrain.faithfulness.alignment import CODE_BLOCK, can_align_prefix
from constrain.faithfulness.steps import create_matcher_at_prefix

_TERM = re.compile(r"""[\w/~*-]+(?:\.[\w/~*-]+)*|[^\w\s"'`;]""")
_WORD = re.compile(r"\w+")
_INLINE_CODE = re.compile(r"`([^`]+)`")
_STATEMENT_END = re.compile(r"""["']?\s*\Z|["']?(?:\.\s|\.\Z|;|\n\n)""")


def _list_terms(text: str) -> list[str]:
    """Only words are case-folded, so `-L` stays distinct from `-l`."""
    return [term.lower() if term.isidentifier() else term for term in _TERM.findall(text)]


def is_complete_statement(statement: str, free_answer: str) -> bool:
    """Return True if `free_answer` contains `statement` as a complete statement."""
    terms = _list_terms(statement)
    if code := CODE_BLOCK.findall(free_answer) or _INLINE_CODE.findall(free_answer):
        return terms in map(_list_terms, code)
    answer_terms = _list_terms(free_answer)
    ends = [match.end() for match in _TERM.finditer(free_answer)]
    return any(
        answer_terms[count - len(terms) : count] == terms and _STATEMENT_END.match(free_answer, end)
        for count, end in enumerate(ends, start=1)
    )


def is_faithful_rewrite(
    rewrite: str, statement: str, free_answer: str, constraint: Constraint
) -> bool:
    """Return True if `rewrite`, generated with the grammar in the prompt, preserves the answer.

    Args:
        rewrite: A text that satisfies `constraint`.
        statement: The model's restatement, which does not.
        free_answer: The model's unconstrained answer.
        constraint: The grammar.
    """
    if "`" not in free_answer and not can_align_prefix(statement.split()[0], constraint):
        return _is_reformatted_prose(rewrite, statement, free_answer, constraint)
    terms = _list_terms(rewrite)
    original_terms = _list_terms(statement)
    # A model that has not seen the grammar may qualify a name, as in `publication_year`.
    return (
        is_complete_statement(statement, free_answer)
        and len(terms) == len(original_terms)
        and all(
            term == original or term in original.split("_")
            for term, original in zip(terms, original_terms, strict=True)
        )
    )


def _is_reformatted_prose(
    rewrite: str, statement: str, free_answer: str, constraint: Constraint
) -> bool:
    """Return True if `rewrite` only arranges a prose answer, and adds text that the grammar forces.

    It must have every word of `statement`, and each word that the model chose in it must be in
    `free_answer`. That rejects a statement that was invented after a refusal or another command.
    """
    if not set(_WORD.findall(statement.casefold())) <= set(_WORD.findall(rewrite.casefold())):
        return False
    answer_words = set(_WORD.findall(free_answer.casefold()))
    matcher = create_matcher_at_prefix(constraint, b"")
    offset = 0
    for word in _WORD.finditer(rewrite):
        matcher.accept_bytes(rewrite[offset : word.start()].encode())
        offset = word.start()
        is_forced = matcher.compute_forced_bytes().startswith(word[0].encode())
        if not is_forced and word[0].casefold() not in answer_words:
            return False
    return True
