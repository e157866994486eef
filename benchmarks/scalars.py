"""Measures the accuracy of `@returns` for scalar numbers, booleans and strings.

python benchmarks/scalars.py [--models M ...]
"""

import argparse

import pydantic

import constrain

# Model-written and model-labelled pairs of a prompt and its expected value.
QUESTIONS = [
    ("Extract the age: Ada is 36 years old.", 36),
    ("Extract the year: The firm was founded in 1987.", 1987),
    ("How many apples? Tom bought 14 apples and 3 pears.", 14),
    ("Which platform? The train to York leaves from platform 9.", 9),
    ("How many legs does a spider have?", 8),
    ("How many days are in a week?", 7),
    ("What is 12 plus 5?", 17),
    ("Give the room number: Meet me in room 412 at noon.", 412),
    ("How many guests? We need a table for 6 on Friday.", 6),
    ("What is the temperature? It was -7 degrees in Oslo.", -7),
    ("How many pages? The report has 230 pages and 12 tables.", 230),
    ("In which year did the Second World War end?", 1945),
    ("Extract the weight: The parcel weighs 2.5 kg.", 2.5),
    ("What is the price? The book costs $19.99.", 19.99),
    ("Give the height in metres: She is 1.68 m tall.", 1.68),
    ("What is the rate? The bank pays 3.25% interest.", 3.25),
    ("What is half of 5?", 2.5),
    ("How far is it in km? The walk is 7.4 km long.", 7.4),
    ("What was the time in seconds? He ran it in 9.58 s.", 9.58),
    ("What is the rating? Guests rate the hotel 4.6 out of 5.", 4.6),
    ("Give the dose in mg: Take 0.5 mg twice a day.", 0.5),
    ("What is the total? Subtotal 40.00, tax 3.20, total 43.20.", 43.2),
    ("What is the fever? The child has 38.9 degrees.", 38.9),
    ("How many litres? The bottle holds 1.5 litres.", 1.5),
    ("Is ice cold?", True),
    ("Is Paris the capital of Spain?", False),
    ("Is this review positive? I loved every minute of it.", True),
    ("Is this review positive? It broke on the first day.", False),
    ("Is 10 greater than 3?", True),
    ("Can pigs fly?", False),
    ("Does this text mention a dog? My cat sleeps all day.", False),
    ("Does this text mention a dog? Our dog barks at night.", True),
    ("Is this in English? Guten Morgen, wie geht es dir?", False),
    ("Is the order paid? Payment was received in full.", True),
    ("Is a whale a mammal?", True),
    ("Is the shop open? We are closed until May.", False),
    ("Extract the city: I have just moved to Lima.", "Lima"),
    ("What is the capital of Italy?", "Rome"),
    ("Extract the first name: Dear Maria, thank you for writing.", "Maria"),
    ("What colour is the car? She drives a green car.", "green"),
    ("Extract the mail address: Write to bob@example.com today.", "bob@example.com"),
    ("On which day is the meeting? We meet on Tuesday at nine.", "Tuesday"),
    ("Which animal is mentioned? A fox ran across the road.", "fox"),
    ("What is the opposite of hot?", "cold"),
    ("Extract the order's code: Your order AB-1234 has shipped.", "AB-1234"),
    ("Which language is this? Bonjour tout le monde.", "French"),
    ("Extract the country: The parcel comes from Japan.", "Japan"),
    ("Which planet do we live on?", "Earth"),
]


def generate_with_return_type(llm, return_type, question):
    return constrain.returns(llm, return_type, temperature=0, max_tokens=60)(lambda: question)()


def generate_in_value_field(llm, return_type, question):
    return generate_with_return_type(
        llm, pydantic.create_model("Answer", value=(return_type, ...)), question
    ).value


def generate_in_answer_field(llm, return_type, question):
    return generate_with_return_type(
        llm, pydantic.create_model("Reply", answer=(return_type, ...)), question
    ).answer


def generate_unwrapped(llm, return_type, question):
    return generate_with_return_type(llm, constrain.json_schema(return_type), question)


def is_correct(method, llm, question, expected):
    try:
        actual = method(llm, type(expected), question)
    except constrain.InvalidOutput, constrain.OutOfTokens:
        return False
    return (
        actual.casefold() == expected.casefold()
        if isinstance(expected, str)
        else actual == expected
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    models = ["ibm-granite/granite-4.0-350m", constrain.DEFAULT_MODEL]
    parser.add_argument("--models", nargs="+", default=models)
    for model_name in parser.parse_args().models:
        llm = constrain.load(model_name)
        for method in (
            generate_with_return_type,
            generate_in_value_field,
            generate_in_answer_field,
            generate_unwrapped,
        ):
            correct_count = sum(is_correct(method, llm, *case) for case in QUESTIONS)
            print(
                f"{model_name} {method.__name__}: {correct_count} of {len(QUESTIONS)}", flush=True
            )


if __name__ == "__main__":
    main()
