"""Tests that ISO EBNF, W3C EBNF and Lark have their standard semantics, and ABNF is rejected."""

import itertools

import lark
import pytest

import constrain
from support.scripted_model import (
    CHAT_MESSAGES,
    can_parse,
    create_fixed_reply_model,
    is_allowed_by_mask,
)


@pytest.mark.parametrize(
    ("source", "valid_texts", "invalid_texts"),
    [
        ('answer = "yes" | "no" .', ["yes", "no"], ["no!"]),
        ('a = b b.\nb = "x" | "y".', ["xy"], ["xy!", "x!y!"]),
        ('<a> ::= "x" <any>\n<any> ::= .', ["x!"], ["x"]),
        ('pair = 2 * two digits ;\ntwo digits = "0", ("1" | "2") ;', ["0102"], ["01"]),
        ('v = letter - "b" ;\nletter = "a" | "b" | "c" ;', ["a", "c"], ["b"]),
        ("Pair ::= Word #x20 Word\nWord ::= [a-z]+", ["a b"], ["ab"]),
        ("Char ::= [#x41-#x43]", ["B"], ["#", "x"]),
        ("Cell ::= '(' (Char - ')')* ')'\nChar ::= [#x20-#x7E]", ["(a b)"], ["(a)b)"]),
        ('Name ::= Word - "if"\nWord ::= [a-z]+', ["i", "iff"], ["if"]),
        ('root ::= "a" .  #x marks the spot', ["a!"], ["a"]),
        ('root ::= my-rule\nmy-rule ::= "a - b"', ["a - b"], ["a"]),
    ],
)
def test_ebnf_mask_accepts_only_valid_texts(source, valid_texts, invalid_texts):
    constraint = constrain.grammar(source)
    assert [
        text for text in valid_texts + invalid_texts if is_allowed_by_mask(constraint, text)
    ] == valid_texts


@pytest.mark.parametrize(
    ("source", "message", "line", "column"),
    [
        ('item = "a"\nlist = item *("," item)', "ABNF", 2, 13),
        ('number = 1*digit\ndigit = "1"', "ABNF", 1, 10),
        ('answer = "yes" / "no"', "ABNF", 1, 16),
        ("digit = %x30-39", "ABNF", 1, 9),
        ('a = "x", ? any letter ? ;', "special sequence", 1, 10),
        ('a = "(", a, ")" | "x" ;\nb = a - "x" ;', "recursive", 2, 7),
        ('a = b .\nb = "x"', "terminate every rule", 1, 7),
    ],
)
def test_unsupported_syntax_error_has_reason_and_position(source, message, line, column):
    with pytest.raises(constrain.InvalidConstraint, match=message) as error_info:
        constrain.grammar(source)
    assert (error_info.value.line, error_info.value.column) == (line, column)


@pytest.mark.parametrize(
    "source",
    [
        'start: "a" item "1"\nitem.2: /b+/ | "a"',
        'start: "a" NAME\nNAME: /b+/\n%import common.WS\n%ignore WS',
        '?start: pair+ -> many\n  | "1"~2..3  // comment\n\npair: ["A"i] ("a".."b") " "',
        "start: INT _SEP WORD\n%import common (INT, WORD)\n%import common.WS_INLINE -> _SEP",
        'start: NAME NAME\nNAME.1: /[ab]+/\n%ignore " "',
    ],
)
def test_lark_grammar_matches_lark_library(source):
    constraint = constrain.grammar(source)
    reference_parser = lark.Lark(source, lexer="basic" if "NAME NAME" in source else "dynamic")

    def is_valid(text):
        try:
            reference_parser.parse(text)
        except lark.LarkError:
            return False
        return True

    texts = [
        "".join(chars) for length in range(5) for chars in itertools.product("ab1 ", repeat=length)
    ]
    # The last grammar is passed to llguidance as text, which rejects trailing ignored text.
    texts = [text for text in texts if "NAME NAME" not in source or not text.endswith(" ")]
    expected_texts = list(filter(is_valid, texts))
    assert (
        expected_texts and [text for text in texts if can_parse(constraint, text)] == expected_texts
    )


def test_lark_grammar_rejects_excessive_minimum_length():
    with pytest.raises(constrain.InvalidConstraint, match="shortest output"):
        constrain.grammar("start: /a{1000000000}/")


def test_branch_remains_allowed_when_completion_search_fails():
    # Because of the lazy rule, this grammar is passed to llguidance as text.
    constraint = constrain.grammar('start: "x" | "q" long\nlong[lazy]: /[a-z]{450}!/')
    text = "q" * 451 + "!"
    assert (
        constrain.generate(
            create_fixed_reply_model(text), constraint, CHAT_MESSAGES, temperature=0
        ).text
        == text
    )


@pytest.mark.parametrize("rule_head", ["root ::= ", "start: "])
def test_group_nesting_limit_is_inclusive(rule_head):
    assert is_allowed_by_mask(constrain.grammar(rule_head + '("a" ' * 200 + ")?" * 200), "aaa")
    with pytest.raises(constrain.InvalidConstraint, match="nested more than 200"):
        constrain.grammar(rule_head + '("a" ' * 201 + ")?" * 201)
