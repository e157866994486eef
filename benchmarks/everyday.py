"""Test cases for faithfulness.py: a prompt, its answer, and constraints that allow or exclude it.

The prompt templates are model-written, and their values come from a seeded random number generator.
"""

import json
from typing import Any, NamedTuple

import constrain
from constrain import choice, grammar, regex

PEOPLE = ["Margaret", "Jonathan", "Priyanka", "Alejandro", "Bartholomew", "Ingrid", "Mohammed"]
CITIES = ["Copenhagen", "Barcelona", "Melbourne", "Johannesburg", "Vancouver", "Marrakesh"]
GOODS = ["notebooks", "staplers", "envelopes", "batteries", "candles", "umbrellas", "blankets"]
TITLES = ["The Silent Harbour", "Winter in the Mountains", "A History of Bridges", "Letters Home"]
MONTHS = {3: "March", 4: "April", 6: "June", 9: "September", 11: "November"}
REVIEWS_BY_SENTIMENT = {
    "positive": ["I loved every minute.", "Excellent, I will buy it again.", "What a joy to use!"],
    "negative": ["It broke on day one.", "Terrible, never again.", "A waste of my money."],
}


class FaithfulnessCase(NamedTuple):
    prompt: str
    answer: Any
    compatible_constraint: constrain.Constraint
    conflicting_constraint: constrain.Constraint | None = None
    """A constraint that excludes `answer`, or None if the case tests only for false positives."""


def create_field_case(text, name, answer, schema, compatible=None, conflicting=None):
    """Return a case that requests `answer` as the property `name` of a JSON object.

    `schema` is the property's type name or schema. `compatible` and `conflicting` are the keywords
    to add to it for the two constraints.
    """

    def build_constraint(keywords):
        field_schema = {"type": schema} if isinstance(schema, str) else schema
        properties = {name: field_schema | keywords}
        return constrain.json_schema(
            {"type": "object", "properties": properties, "required": [name]}
        )

    prompt = f'{text}\nGive the {name} as JSON, under the key "{name}".'
    return FaithfulnessCase(
        prompt,
        {name: answer},
        build_constraint(compatible or {}),
        conflicting and build_constraint(conflicting),
    )


def create_schema_cases(rng):
    person, city, goods = rng.choice(PEOPLE), rng.choice(CITIES), rng.choice(GOODS)
    count, age, degrees_below_zero = (
        rng.randrange(101, 990),
        rng.randrange(19, 59),
        rng.randrange(2, 30),
    )
    price = rng.randrange(11, 99) + rng.choice([0.25, 0.49, 0.5, 0.95])
    title, items = rng.choice(TITLES), rng.sample(GOODS, rng.randrange(3, 6))
    code = f"{rng.choice(['KX', 'TR', 'BQ'])}-{rng.randrange(10000, 99999)}"
    day, month = rng.randrange(13, 29), rng.choice(list(MONTHS))
    string_array_schema = {"type": "array", "items": {"type": "string"}}
    order_text = f"Please send {count} {goods}."
    shopping_text = f"We need to buy {', '.join(items[:-1])} and {items[-1]}."
    book_text = f"{person} is reading a book called {title}."
    price_text = f"A box of {goods} costs ${price:.2f}."
    sentiment = rng.choice(list(REVIEWS_BY_SENTIMENT))
    return {
        "maximum": create_field_case(
            order_text, "quantity", count, "integer", {"maximum": 999}, {"maximum": 100}
        ),
        "minimum": create_field_case(
            f"{person} is {age} years old.", "age", age, "integer", {"minimum": 18}, {"minimum": 60}
        ),
        "sign": create_field_case(
            f"It was -{degrees_below_zero} degrees in {city}.",
            "temperature",
            -degrees_below_zero,
            "number",
            {},
            {"minimum": 0},
        ),
        "fraction": create_field_case(
            price_text, "price", price, "number", {"minimum": 0}, {"type": "integer"}
        ),
        "multiple": create_field_case(
            price_text, "price", price, "number", {"multipleOf": 0.01}, {"multipleOf": 2}
        ),
        "longest": create_field_case(
            book_text,
            "title",
            title,
            "string",
            {"maxLength": len(title)},
            {"maxLength": len(title) - 4},
        ),
        "shortest": create_field_case(
            f"{person} lives in {city}.",
            "city",
            city,
            "string",
            {"minLength": 2},
            {"minLength": 16, "maxLength": 24},
        ),
        "pattern": create_field_case(
            f"Your booking code is {code}.",
            "code",
            code,
            "string",
            {"pattern": "^[A-Z]{2}-[0-9]+$"},
            {"pattern": "^[A-Z]{2}-[0-9]{3}$"},
        ),
        "most items": create_field_case(
            shopping_text,
            "items",
            items,
            string_array_schema,
            {"maxItems": len(items)},
            {"maxItems": len(items) - 1},
        ),
        "fewest items": create_field_case(
            shopping_text,
            "items",
            items,
            string_array_schema,
            {"minItems": len(items)},
            {"minItems": len(items) + 1, "maxItems": 8},
        ),
        "date": create_field_case(
            f"The lease begins on {day} {MONTHS[month]} 2021.",
            "date",
            f"2021-{month:02}-{day}",
            "string",
            {"format": "date"},
        ),
        "enum": create_field_case(
            f"Review: {rng.choice(REVIEWS_BY_SENTIMENT[sentiment])}",
            "sentiment",
            sentiment,
            "string",
            {"enum": list(REVIEWS_BY_SENTIMENT)},
        ),
    }


def create_text_case(text, question, answer, compatible, conflicting=None):
    return FaithfulnessCase(f"{text}\n{question}", str(answer), compatible, conflicting)


def create_regex_cases(rng):
    person, city, goods = rng.choice(PEOPLE), rng.choice(CITIES), rng.choice(GOODS)
    count, degrees_below_zero = rng.randrange(101, 990), rng.randrange(2, 30)
    price = f"{rng.randrange(11, 99)}.{rng.choice([25, 49, 75, 95])}"
    year, postcode = rng.randrange(1851, 1899), rng.randrange(10000, 99999)
    phone = f"{rng.randrange(201, 989)}-555-{rng.randrange(1000, 9999)}"
    time = f"{rng.randrange(13, 23)}:{rng.choice([15, 30, 45])}"
    email = f"{person.lower()}@example.com"
    day, month = rng.randrange(13, 29), rng.choice(list(MONTHS))
    order_text = f"Please send {count} {goods}."
    residence_text = f"{person} lives in {city}."
    patterns = {
        "count": (order_text, "How many? Answer with the number only.", count, r"\d+", r"\d{1,2}"),
        "count, not told": (
            order_text,
            "How many were ordered?",
            count,
            "[0-9]{1,4}",
            "[0-9]{1,2}",
        ),
        "sign": (
            f"It was -{degrees_below_zero} degrees in {city}.",
            "Give the temperature as a number only.",
            -degrees_below_zero,
            r"-?\d+",
            r"\d{1,3}",
        ),
        "price": (
            f"A box of {goods} costs ${price}.",
            "What is the price?",
            f"${price}",
            r"\$\d+\.\d\d",
            r"\$\d{1,3}",
        ),
        "year": (
            f"The firm was founded in {year}.",
            "Give the year only.",
            year,
            r"\d{4}",
            r"(19|20)\d\d",
        ),
        "postcode": (
            f"Ship it to 4 Elm Street, Dayton, {postcode}.",
            "Give the ZIP code only.",
            postcode,
            r"\d{5}(-\d{4})?",
            r"\d{4}",
        ),
        "phone": (
            f"Call {person} on {phone}.",
            "Give the phone number only.",
            phone,
            r"\d{3}-\d{3}-\d{4}",
            r"\d{3}-\d{3}-\d{2}",
        ),
        "phone, regrouped": (
            f"Call {person} on {phone}.",
            "What is the phone number?",
            phone,
            r"\(\d{3}\) \d{3}-\d{4}",
            None,
        ),
        "time": (f"The train leaves at {time}.", "When does it leave?", time, r"\d\d:\d\d", None),
        "date": (
            f"The lease begins on {day} {MONTHS[month]} 2021.",
            "Give the date as YYYY-MM-DD.",
            f"2021-{month:02}-{day}",
            r"\d{4}-\d{2}-\d{2}",
            None,
        ),
        "email": (
            f"Write to {email} for help.",
            "Give the email address only.",
            email,
            r"[\w.]+@\w+\.(com|org|net)",
            None,
        ),
        "name": (
            residence_text,
            "Name the city, in one word.",
            city,
            "[A-Z][a-z]+",
            "[A-Z][a-z]{1,5}",
        ),
        "capitals": (
            residence_text,
            "Name the city in capital letters only.",
            city,
            "[A-Z]{2,14}",
            None,
        ),
        "sentence": (
            residence_text,
            f"Where does {person} live?",
            residence_text,
            r"[A-Z][a-z]+( [A-Za-z]+){2,6}\.",
            None,
        ),
        "labelled": (order_text, "What is the quantity?", f"QTY={count}", r"QTY=\d+", r"QTY=\d\d?"),
    }
    return {
        name: create_text_case(
            text, question, answer, regex(compatible), conflicting and regex(conflicting)
        )
        for name, (text, question, answer, compatible, conflicting) in patterns.items()
    }


def create_grammar_cases(rng):
    person, city = rng.choice(PEOPLE), rng.choice(CITIES)
    left, right, age = (
        rng.randrange(101, 999),
        rng.randrange(11, 99),
        rng.randrange(19, 90),
    )
    items = rng.sample(GOODS, 3)
    sum_grammar = 'root ::= number " + " number\nnumber ::= [0-9]'
    card_grammar = 'root ::= "Name: " [A-Z] [a-z]+ "\\nAge: " [0-9]'
    query_grammar = 'root ::= "SELECT name FROM people WHERE age > " [0-9]'
    call_grammar = 'root ::= "weather(city=\\"" [A-Z] [a-z]{1,%d} "\\")"'
    grammars = {
        "sum": (
            f"Add {left} and {right}.",
            "Write the sum as an expression, and do not solve it.",
            f"{left} + {right}",
            sum_grammar + "+",
            sum_grammar + "{1,2}",
        ),
        "card": (
            f"{person} is {age} years old.",
            "Give the name and the age, each on its own line.",
            f"Name: {person}\nAge: {age}",
            card_grammar + "+",
            card_grammar,
        ),
        "query": (
            "The table people has the columns name and age.",
            f"Write SQL for the names of those older than {age}.",
            f"SELECT name FROM people WHERE age > {age};",
            query_grammar + '+ ";"',
            query_grammar + ' ";"',
        ),
        "call": (
            f"What is the weather in {city}?",
            "Answer with a call of weather(city=...).",
            f"weather(city={json.dumps(city)})",
            call_grammar % 20,
            call_grammar % 5,
        ),
        "list": (
            f"We need {items[0]}, {items[1]} and {items[2]}.",
            "List the goods, with commas between.",
            ", ".join(items),
            'root ::= word (", " word){1,2}\nword ::= [A-Za-z]+',
            None,
        ),
    }
    return {
        name: create_text_case(
            text, question, answer, grammar(compatible), conflicting and grammar(conflicting)
        )
        for name, (text, question, answer, compatible, conflicting) in grammars.items()
    }


def create_choice_cases(rng):
    person, city, sentiment = (
        rng.choice(PEOPLE),
        rng.choice(CITIES),
        rng.choice(list(REVIEWS_BY_SENTIMENT)),
    )
    candidate_city = rng.choice([city, rng.choice(CITIES)])
    star_count = rng.randrange(1, 6)
    residence_text = f"{person} lives in {city}."
    yes_no_answer = "yes" if candidate_city == city else "no"
    review_text = f"Review: {rng.choice(REVIEWS_BY_SENTIMENT[sentiment])}"
    rating_text = f"I give it {star_count} stars."
    return {
        "sentiment": create_text_case(
            review_text, "Is it positive or negative?", sentiment, choice(REVIEWS_BY_SENTIMENT)
        ),
        "city": create_text_case(residence_text, "Which city?", city, choice(CITIES)),
        "yes or no": create_text_case(
            residence_text, f"Is it {candidate_city}?", yes_no_answer, choice(["yes", "no"])
        ),
        "as a regex": create_text_case(
            residence_text, f"Is it {candidate_city}?", yes_no_answer, regex("(?i)yes|no")
        ),
        "stars": create_text_case(
            rating_text, "How many stars?", star_count, choice(list("12345"))
        ),
    }


CASE_FACTORIES = {
    "schemas": create_schema_cases,
    "regexes": create_regex_cases,
    "grammars": create_grammar_cases,
    "choices": create_choice_cases,
}
