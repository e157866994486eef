import itertools
import json
import random
import re

import llama_cpp
import numpy as np
import pytest

import constrain
from support.mock_server import MockOpenAIServer
from support.scripted_model import can_parse, generate_random_output, is_allowed_by_mask

TEXTS = ["".join(chars) for length in range(5) for chars in itertools.product("abc", repeat=length)]


def concatenate_languages(languages):
    """Return the concatenations of one text from each language, up to four characters long."""
    texts = {""}
    for language in languages:
        texts = {left + right for left in texts for right in language if len(left + right) <= 4}
    return texts


def generate_random_grammar(rng, allow_left_recursion=True):
    """Return random rules as GBNF, as classic BNF, and as one derivation function per rule."""
    names = ["root", "one", "two"]

    def generate_item(is_leftmost, depth):
        random_draw = rng.random()
        if random_draw < 0.3 and (allow_left_recursion or not is_leftmost):
            name = rng.choice(names)
            return name, f"<{name}>", lambda texts_by_rule: texts_by_rule[name]
        if random_draw < 0.55 or (is_leftmost and not allow_left_recursion):
            text = rng.choice(["a", "b", "c", "ab", "aa", "bc"])
            return f'"{text}"', f"'{text}'", lambda _: {text}
        if random_draw < 0.7 or not depth:
            character_class, matching_chars = rng.choice(
                [("[ab]", "ab"), ("[b-c]", "bc"), ("[^a]", "bc")]
            )
            return character_class, character_class, lambda _: set(matching_chars)
        quantifier, min_count, max_count = rng.choice(
            [("*", 0, 4), ("+", 1, 4), ("?", 0, 1), ("{1,2}", 1, 2)]
        )
        gbnf, bnf, derive_item_texts = generate_alternation(depth - 1)

        def derive_repeated_texts(texts_by_rule):
            item_texts = derive_item_texts(texts_by_rule)
            return concatenate_languages(
                [item_texts] * min_count + [item_texts | {""}] * (max_count - min_count)
            )

        return f"({gbnf}){quantifier}", f"({bnf}){quantifier}", derive_repeated_texts

    def generate_alternation(depth=1):
        lengths = [rng.randint(1, 3) for _ in range(rng.randint(1, 2))]
        alternatives = [
            [generate_item(index == 0, depth) for index in range(length)] for length in lengths
        ]
        sources = [
            " | ".join(
                " ".join(element[syntax_index] for element in alternative)
                for alternative in alternatives
            )
            for syntax_index in (0, 1)
        ]
        return *sources, lambda texts_by_rule: set().union(
            *(
                concatenate_languages(element[2](texts_by_rule) for element in alternative)
                for alternative in alternatives
            )
        )

    bodies = {name: generate_alternation() for name in names}
    gbnf = "".join(f"{name} ::= {body[0]}\n" for name, body in bodies.items())
    bnf = "".join(f"<{name}> ::= {body[1]}\n" for name, body in bodies.items())
    return gbnf, bnf, {name: body[2] for name, body in bodies.items()}


def derive_texts(rules):
    """Return the derivable texts of up to four characters, by fixed-point iteration on `rules`."""
    texts_by_rule = {name: set() for name in rules}
    while (
        next_texts_by_rule := {
            name: derive_rule(texts_by_rule) for name, derive_rule in rules.items()
        }
    ) != texts_by_rule:
        texts_by_rule = next_texts_by_rule
    return texts_by_rule["root"]


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_random_grammar_matches_brute_force_derivation(seed):
    rng = random.Random(seed)
    gbnf, bnf, rules = generate_random_grammar(rng)
    expected_texts = sorted(derive_texts(rules), key=TEXTS.index)
    for source in (gbnf, bnf):
        try:
            constraint = constrain.grammar(source)
        except constrain.InvalidConstraint as error:
            assert "no text matches" in str(error) and not expected_texts, source
            continue
        assert [text for text in TEXTS if can_parse(constraint, text)] == expected_texts, source
        for text in expected_texts[:4] + rng.sample(TEXTS, 6):
            assert is_allowed_by_mask(constraint, text) == (text in expected_texts), (source, text)


def is_accepted_by_llama_cpp(llama, gbnf, text):
    sampler = llama_cpp.llama_sampler_init_grammar(llama._model.vocab, gbnf.encode(), b"root")
    assert sampler
    try:
        token_ids = [llama.tokenize(char.encode(), add_bos=False)[0] for char in text]
        for token in [*token_ids, llama.token_eos()]:
            data = (llama_cpp.llama_token_data * 1)(llama_cpp.llama_token_data(token, 0, 0))
            candidates = llama_cpp.llama_token_data_array(data, 1, -1, False)
            llama_cpp.llama_sampler_apply(sampler, candidates)
            if data[0].logit == -np.inf:
                return False
            llama_cpp.llama_sampler_accept(sampler, token)
        return True
    finally:
        llama_cpp.llama_sampler_free(sampler)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_random_grammar_matches_llama_cpp(seed, llama):
    gbnf = generate_random_grammar(random.Random(seed), allow_left_recursion=False)[0]
    expected_texts = [text for text in TEXTS if is_accepted_by_llama_cpp(llama, gbnf, text)]
    try:
        constraint = constrain.grammar(gbnf)
    except constrain.InvalidConstraint:
        assert not expected_texts, gbnf
    else:
        assert [text for text in TEXTS if can_parse(constraint, text)] == expected_texts, gbnf


ARITHMETIC = r"""
root  ::= (expr "=" ws term "\n")+
expr  ::= term ([-+*/] term)*
term  ::= ident | num | "(" ws expr ")" ws
ident ::= [a-z] [a-z0-9_]* ws
num   ::= [0-9]+ ws
ws    ::= [ \t\n]*
"""
EBNF = """
(* a signed number *)
number = [ "-" ], digit, { digit } ;
digit = "0" ... "9" ;
"""
LEFT_RECURSIVE = '<sum> ::= <sum> "+" <n> | <n>\n<n> ::= "1" | "(" <sum> ")"'
LARK = 'start: "[" WORD ("," WORD)* "]"\nWORD: /[a-z]+/'
EXAMPLES = [
    (ARITHMETIC, ["1+2=3\n", "(a1 )*2= b\n\n"], ["1+2=3", "1+=3\n"]),
    ("root ::= n n\nn ::= [0-9]+", ["1234", "12"], ["1"]),
    ('root ::= "<" .{1,2} ">"', ["<\n>", "<>>", "<日本>"], ["<>", "<abc>"]),
    (r'root ::= [ぁ-ん]+ [^\u3041-\u3093] "\x21"', ["あいカ!"], ["あい!", "カ!"]),
    (EBNF, ["-12", "7"], ["-", "1-"]),
    (LEFT_RECURSIVE, ["1+(1+1)+1"], ["1+", "(1"]),
    (LARK, ["[a,bc]"], ["[]", "[a,]"]),
]


@pytest.mark.parametrize(("source", "valid_texts", "invalid_texts"), EXAMPLES)
def test_grammar_mask_accepts_only_valid_texts(
    source, valid_texts, invalid_texts, ignore_early_close
):
    constraint = constrain.grammar(source)
    assert [
        text for text in valid_texts + invalid_texts if is_allowed_by_mask(constraint, text)
    ] == valid_texts
    for seed in range(4):
        assert can_parse(constraint, generate_random_output(constraint, seed, max_tokens=20).text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_grammar_file_accepts_bom_utf16_and_crlf(tmp_path, encoding):
    path = tmp_path / "g.gbnf"
    path.write_bytes('# note\r\nroot ::= "é"\r\n  | "b"\r\n'.encode(encoding))
    assert constrain.grammar(path).parse("é") == "é"


@pytest.mark.parametrize(
    ("source", "message", "line", "column"),
    [
        ('root ::= "a"\n  other', "other is not defined", 2, 3),
        ('root ::= ("a"', "end of the grammar", 1, 11),
        ("root ::= [z-a]", "not a range", 1, 10),
        ('root ::= "a"{3,2}', "minimum above", 1, 13),
        ('root ::= "a"\nroot ::= "b"', "defined twice", 2, 1),
        ('root ::= "a" root', "no text matches", 1, None),
    ],
)
def test_invalid_grammar_error_has_line_and_column(source, message, line, column):
    with pytest.raises(constrain.InvalidConstraint, match=message) as error_info:
        constrain.grammar(source)
    assert (error_info.value.line, error_info.value.column) == (line, column)


@pytest.mark.parametrize("seed", range(20))
def test_mutated_grammar_compiles_or_raises_invalid_constraint(seed):
    rng = random.Random(seed)
    for _ in range(25):
        chars = list(rng.choice(EXAMPLES)[0])
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(chars))
            chars[index : index + rng.randint(0, 2)] = rng.choice("()[]{}|\"'\\*<>:=#,0\n\0é\ud800")
        try:
            constraint = constrain.grammar("".join(chars))
        except constrain.InvalidConstraint as error:
            assert str(error)
        else:
            parser = constraint.parser()
            assert parser.can_end() or parser.get_allowed_characters()


def test_grammar_rejects_excessive_size_and_depth():
    with pytest.raises(constrain.InvalidConstraint, match="larger than 1 MB"):
        constrain.grammar('root ::= "' + "a" * 2**20 + '"')
    with pytest.raises(constrain.InvalidConstraint, match="nested more than 200"):
        constrain.grammar("root ::= " + "(" * 5000 + '"a"' + ")" * 5000)


@pytest.mark.slow
def test_grammar_enforces_long_rule_chain():
    rules = "".join(f'r{index} ::= "a" r{index + 1} | "b"\n' for index in range(5000))
    constraint = constrain.grammar(f'root ::= r0\n{rules}r5000 ::= "c"')
    assert is_allowed_by_mask(constraint, "aaab") and not is_allowed_by_mask(constraint, "aaac")


def test_exponential_rules_compile_without_expansion():
    rules = "".join(f"r{index} ::= r{index + 1} r{index + 1}\n" for index in range(60))
    constraint = constrain.grammar(f'root ::= "b" | r0\n{rules}r60 ::= "a"')
    assert is_allowed_by_mask(constraint, "b") and not is_allowed_by_mask(constraint, "aa")
    with pytest.raises(constrain.InvalidConstraint, match="shortest output has over"):
        constrain.grammar(f'root ::= r0\n{rules}r60 ::= "a"')


def capture_server_grammar(constraint):
    server = MockOpenAIServer("llamacpp", finish_reason="length")
    with pytest.raises(constrain.OutOfTokens):
        constrain.generate(server.client, constraint, "Go.", on_spoiled="keep")
    return server.request_bodies[0]["grammar"]


@pytest.fixture(scope="module")
def gbnf_validator(tiny_file):
    llm = constrain.load(tiny_file)

    def is_valid_gbnf(gbnf):
        sampler = llama_cpp.llama_sampler_init_grammar(llm._model.vocab, gbnf.encode(), b"root")
        if sampler:
            llama_cpp.llama_sampler_free(sampler)
        return bool(sampler)

    assert not is_valid_gbnf('root ::= root "a" | "a"')
    return is_valid_gbnf


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_gbnf_serialization_preserves_random_grammar_language(gbnf_validator, seed):
    gbnf, _, rules = generate_random_grammar(random.Random(seed))
    expected_texts = sorted(derive_texts(rules), key=TEXTS.index)
    if not expected_texts:
        gbnf, expected_texts = 'root ::= (root? "")*', [""]
    sent_gbnf = capture_server_grammar(constrain.grammar(gbnf))
    assert gbnf_validator(sent_gbnf), gbnf
    parsed_constraint = constrain.grammar(sent_gbnf)
    assert [text for text in TEXTS if can_parse(parsed_constraint, text)] == expected_texts, gbnf


@pytest.mark.parametrize(
    "pattern", ["(?=.*a)(?=.*b)[a-c]{2,3}", "(?!ab)[a-c]*", "(a?b?)*c", r"[^a]\b", "(?i)AB|C"]
)
def test_gbnf_serialization_preserves_regex_language(gbnf_validator, pattern):
    sent_gbnf = capture_server_grammar(constrain.regex(pattern))
    assert gbnf_validator(sent_gbnf)
    parsed_constraint = constrain.grammar(sent_gbnf)
    assert [text for text in TEXTS if can_parse(parsed_constraint, text)] == [
        text for text in TEXTS if re.fullmatch(pattern, text)
    ]


@pytest.mark.parametrize("key_count", [3, 12])
def test_gbnf_serialization_allows_any_key_order(gbnf_validator, key_count):
    keys = [f"k{number}" for number in range(key_count)]
    schema = {"type": "object", "properties": {key: {"const": 1} for key in keys}, "required": keys}
    object_constraint = constrain.json_schema(schema, key_order="any")
    sent_gbnf = capture_server_grammar(constrain.template("{value}", value=object_constraint))
    assert gbnf_validator(sent_gbnf)
    assert can_parse(constrain.grammar(sent_gbnf), json.dumps(dict.fromkeys(reversed(keys), 1)))
