import contextlib
import itertools
import pickle
import random
import re

import pytest

import constrain
from support.scripted_model import can_parse, generate_random_output, is_allowed_by_mask

ALPHABET = "ab 1\né"
TEXTS = [
    "".join(chars) for length in range(4) for chars in itertools.product(ALPHABET, repeat=length)
]


def generate_random_pattern(rng, depth=3):
    if depth == 0 or rng.random() < 0.25:
        atoms = ["a", "b", "é", " ", ".", r"\w", r"\d", r"\s", r"\W", "[^a]", "[a-b1]", "A", r"\n"]
        return rng.choice(atoms * 3 + ["^", "$", r"\b", r"\B", r"\Z", "(?<=a)", "(?<!b)", ""])
    left, right = generate_random_pattern(rng, depth - 1), generate_random_pattern(rng, depth - 1)
    quantifier = rng.choice(["*", "+", "?", "{2}", "{1,2}", "*?", "{,2}"])
    candidates = [left + right] * 3 + [f"(?:{left}|{right})", f"(?:{left}){quantifier}"] * 2
    return rng.choice(
        [*candidates, f"(?={left}){right}", f"(?!{left}){right}", f"(?{rng.choice('isma')}:{left})"]
    )


@pytest.mark.slow
def test_majority_of_random_patterns_compile():
    compiled_count = 0
    for seed in range(150):
        with contextlib.suppress(constrain.InvalidConstraint):
            compiled_count += bool(constrain.regex(generate_random_pattern(random.Random(seed))))
    # The other patterns are unsatisfiable, or have an unenforceable assertion in a repeat.
    assert compiled_count >= 110


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.slow
def test_random_pattern_matches_re_fullmatch(seed):
    rng = random.Random(seed)
    pattern = generate_random_pattern(rng)
    expected_texts = [text for text in TEXTS if re.fullmatch(pattern, text)]
    try:
        constraint = constrain.regex(pattern)
    except constrain.InvalidConstraint as error:
        assert "cannot be enforced" in str(error) or not expected_texts, pattern
        return
    assert [text for text in TEXTS if can_parse(constraint, text)] == expected_texts, pattern
    for text in expected_texts[:5] + rng.sample(TEXTS, 10):
        assert is_allowed_by_mask(constraint, text) == (text in expected_texts), (pattern, text)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\d{4}-\d{2}",
        r"(?=.*[A-Z])(?=.*\d)[A-Za-z\d]{8,12}",
        r"(?:(?!end).)*end",
        r"(?i)straße|\bcat\b.{0,5}",
        r"(?x) [a-f]+ \s  # a comment" + "\n [0-9]{3}",
        r"[一-龥]{2,}[😀-😎]",
        r"(a*)*b",
    ],
)
def test_random_logits_generate_full_match(pattern, ignore_early_close):
    for seed in range(5):
        assert re.fullmatch(
            pattern, generate_random_output(constrain.regex(pattern), seed, 30).text
        )


def test_regex_preserves_compiled_pattern_flags():
    assert is_allowed_by_mask(constrain.regex(re.compile("yes", re.IGNORECASE)), "YeS")


@pytest.mark.parametrize(
    ("pattern", "construct_name"),
    [
        (r"(a)\1", "backreference"),
        (r"(?P<x>a)(?P=x)", "backreference"),
        (r"(a)?(?(1)b|c)", "conditional"),
        (r"(?>a+)b", "atomic"),
        (r"a++b", "possessive"),
        (r"..(?<=ab)c", "lookbehind"),
    ],
)
def test_unenforceable_regex_error_names_construct(pattern, construct_name):
    with pytest.raises(constrain.InvalidConstraint, match=construct_name):
        constrain.regex(pattern)


def test_malformed_regex_error_has_line_and_column():
    with pytest.raises(constrain.InvalidConstraint) as error_info:
        constrain.regex("ab[c")
    assert (error_info.value.line, error_info.value.column) == (1, 3)


def test_regex_rejects_unsatisfiable_pattern():
    with pytest.raises(constrain.InvalidConstraint, match="no text matches"):
        constrain.regex("(?=a)b")


@pytest.mark.parametrize(
    ("pattern", "valid_text", "invalid_text"),
    [
        ("(a|b)*a(a|b){40}", "ba" + "b" * 40, "ab" + "b" * 40),
        ("(a{1,1000}){1,1000}", "a" * 30, "a" * 30 + "b"),
        ("(x+x+)+y", "x" * 38 + "y", "x" * 38 + "z"),
    ],
)
def test_regex_enforces_pathological_pattern(pattern, valid_text, invalid_text):
    constraint = constrain.regex(pattern)
    assert is_allowed_by_mask(constraint, valid_text) and not is_allowed_by_mask(
        constraint, invalid_text
    )


def test_regex_rejects_excessive_minimum_length():
    with pytest.raises(constrain.InvalidConstraint, match="shortest output has over"):
        constrain.regex("a{999999999}")


def test_choice_accepts_options_with_common_prefix():
    options = ["sun", "sunny", "a.b", "日本", ""]
    constraint = constrain.choice(options)
    assert all(is_allowed_by_mask(constraint, option) for option in options)
    assert not any(is_allowed_by_mask(constraint, text) for text in ["su", "axb", "sunsun", "日"])


@pytest.mark.parametrize("options", [[], "yes", [1, 2]])
def test_choice_requires_nonempty_string_list(options):
    with pytest.raises(constrain.InvalidConstraint, match="list of one or more strings"):
        constrain.choice(options)


def test_as_constraint_rejects_ambiguous_string():
    with pytest.raises(constrain.InvalidConstraint, match="ambiguous"):
        constrain.as_constraint("a+")


def test_invalid_constraint_round_trips_through_pickle():
    with pytest.raises(constrain.InvalidConstraint) as error_info:
        constrain.regex(r"(a)\1")
    unpickled_error = pickle.loads(pickle.dumps(error_info.value))
    assert (type(unpickled_error), str(unpickled_error), unpickled_error.line) == (
        error_info.type,
        str(error_info.value),
        error_info.value.line,
    )
