"""Tests for conversion between constraints and lm-format-enforcer parsers."""

import json
import re

import pytest
from lmformatenforcer import (
    CharacterLevelParser,
    JsonSchemaParser,
    RegexParser,
    SequenceParser,
    StringParser,
    TokenEnforcer,
    TokenEnforcerTokenizerData,
    UnionParser,
)

import constrain
from support.scripted_model import (
    CHAT_MESSAGES,
    VOCABULARY,
    create_fixed_reply_model,
    generate_random_output,
    is_allowed_by_mask,
    is_allowed_by_parser,
)

PERSON_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
}


class CountdownParser(CharacterLevelParser):
    def __init__(self, remaining_count):
        super().__init__()
        self.remaining_count = remaining_count

    def add_character(self, new_character):
        return CountdownParser(self.remaining_count - 1)

    def get_allowed_characters(self):
        return f"{self.remaining_count}🚀" if self.remaining_count else ""

    def can_end(self):
        return not self.remaining_count


@pytest.mark.parametrize(
    ("parser", "pattern"),
    [
        (StringParser("日本語 🐙"), "日本語 🐙"),
        (RegexParser("(yes|no)[0-9]{2}"), "(yes|no)[0-9]{2}"),
        (UnionParser([StringParser("ab"), StringParser("abc")]), "abc?"),
        (SequenceParser([RegexParser("a{1,2}"), StringParser("ab")]), "a{2,3}b"),
        (CountdownParser(3), "[3🚀][2🚀][1🚀]"),
    ],
)
def test_parser_constrains_generation(parser, pattern):
    for seed in range(6):
        assert re.fullmatch(pattern, generate_random_output(parser, seed).text)


def test_json_parser_allows_non_ascii_strings():
    text = '{"name": "日本🐙", "ok": true}'
    assert (
        constrain.generate(
            create_fixed_reply_model(text),
            JsonSchemaParser(PERSON_SCHEMA),
            CHAT_MESSAGES,
            temperature=0,
        ).text
        == text
    )
    assert json.loads(
        generate_random_output(JsonSchemaParser(PERSON_SCHEMA), 0, 200).text
    ).keys() == {
        "name",
        "ok",
    }


def test_parser_exception_propagates():
    class FailingParser(CountdownParser):
        def add_character(self, new_character):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        generate_random_output(FailingParser(2), 0)


def test_parser_without_completion_suffix_raises_at_max_tokens():
    with pytest.raises(constrain.GenerationFailed, match="max_tokens ran out") as exc_info:
        constrain.generate(
            create_fixed_reply_model("987654321"),
            CountdownParser(9),
            CHAT_MESSAGES,
            max_tokens=3,
            temperature=0,
        )
    assert exc_info.value.text == "987"


def test_constraint_parsers_compose_in_union_and_sequence():
    nested_parser = constrain.grammar('<p> ::= "(" <p> ")" | "x"').parser()
    union_parser = UnionParser(
        [constrain.choice(["yes", "né"]).parser(), constrain.json_schema(PERSON_SCHEMA).parser()]
    )
    sequence_parser = SequenceParser(
        [nested_parser, StringParser("="), union_parser, constrain.regex("!+").parser()]
    )
    texts = ["((x))=né!", 'x={"name": "a", "ok": false}!!', "(x=yes!", "x=yes", "x={}!"]
    assert [text for text in texts if is_allowed_by_parser(sequence_parser, text)] == texts[:2]
    assert [text for text in texts if is_allowed_by_mask(sequence_parser, text)] == texts[:2]


def test_parser_states_are_immutable():
    initial_parser = constrain.choice(["ab", "cd"]).parser()
    assert initial_parser.add_character("a").get_allowed_characters() == "b"
    assert initial_parser.add_character("c").get_allowed_characters() == "d"
    assert initial_parser.get_allowed_characters() == "ac"


def test_grammar_parser_works_with_token_enforcer():
    pieces = {
        token: piece.decode() for piece, token in VOCABULARY.token_of.items() if piece.isascii()
    }
    tokenizer_data = TokenEnforcerTokenizerData(
        [(token, text, False) for token, text in pieces.items()],
        lambda tokens: "".join(pieces[token] for token in tokens),
        VOCABULARY.end_tokens[0],
        False,
        len(VOCABULARY),
    )
    enforcer = TokenEnforcer(tokenizer_data, constrain.grammar('root ::= "ab" root | "c"').parser())
    allowed_tokens = enforcer.get_allowed_tokens([0]).allowed_tokens
    assert {pieces[token] for token in allowed_tokens} == {"a", "ab", "abc", "c"}
