"""The arguments of `@returns` and `@constrained`, and the methods of a decorated function."""

import decimal
import enum
import functools
import inspect
import pickle
import typing
from typing import Annotated, Literal

import fastapi
import pytest
from pydantic import BaseModel, Field
from starlette.testclient import TestClient

import constrain
from constrain.testing import FakeModel

YES_NO = constrain.choice(["yes", "no"])


class Ticket(BaseModel):
    queue: Literal["billing", "billing dispute"] | None
    count: int
    amount: decimal.Decimal
    summary: str


class Mood(enum.Enum):
    GLAD = "glad"
    SAD = "sad"


TICKET = Ticket(queue="billing dispute", count=1234, amount="12.50", summary="Charged twice")


@constrain.returns(lambda: FakeModel([7]), int)
def generate_number() -> str:
    return "Which?"


def test_model_factory_is_called_on_each_call():
    models = [FakeModel(["no"]), FakeModel(["yes"])]
    generate_answer = constrain.returns(models.pop, YES_NO)(lambda: "Go.")
    assert len(models) == 2
    assert [generate_answer(), generate_answer()] == ["yes", "no"]
    cached_factory = functools.cache(lambda: FakeModel(["yes", "no"]))
    generate_answer = constrain.returns(cached_factory, YES_NO)(lambda: "Go.")
    assert [generate_answer(), generate_answer()] == ["yes", "no"]


def test_model_independent_errors_raise_at_decoration():
    with pytest.raises(constrain.InvalidOption, match="temperature"):
        constrain.returns(lambda: 1 / 0, YES_NO, temprature=0)
    with pytest.raises(constrain.InvalidOption, match="labels"):
        constrain.returns(FakeModel([]), lambda a, labels: YES_NO)(lambda question: question)


@pytest.mark.parametrize(
    "constraint",
    [
        lambda question, labels: constrain.choice(labels),
        lambda labels: constrain.choice(labels),
        lambda _, ids: constrain.choice(ids),
        lambda *args: constrain.choice(args[1]),
    ],
)
def test_constraint_factory_receives_call_arguments(constraint):
    model = FakeModel(["b", "d", "b"])

    @constrain.returns(model, constraint, retries=0)
    def select_label(question, labels=("a", "b")):
        return question

    assert [select_label("Which?"), select_label(labels=["c", "d"], question="Which?")] == [
        "b",
        "d",
    ]
    assert "c, d" in model.prompts[1]
    with pytest.raises(constrain.InvalidOutput):
        select_label("Which?", ["c", "d"])


def test_verbatim_source_comes_from_call_argument():
    class Quote(BaseModel):
        words: constrain.Verbatim

    model = FakeModel(lambda _: {"words": "at seven"})

    @constrain.returns(
        model, lambda passage: constrain.json_schema(Quote, source=passage), retries=0
    )
    def extract_quote(passage):
        return passage

    assert extract_quote("We open at seven.").words == "at seven"
    with pytest.raises(constrain.InvalidOutput):
        extract_quote("We open at nine.")


async def test_constrained_accepts_model_and_constraint_factories():
    model = FakeModel(lambda _: "b")
    decorate = constrain.constrained(lambda: model, lambda labels: constrain.choice(labels))

    @decorate
    def complete_sync(labels):
        return model("Which?")["choices"][0]["text"]

    @decorate
    async def iterate_completions(labels):
        yield model("Which?")["choices"][0]["text"]

    assert complete_sync(["a", "b"]) == await anext(iterate_completions(["b"])) == "b"
    with pytest.raises(constrain.InvalidOutput):
        complete_sync(["c"])
    with pytest.raises(constrain.InvalidOutput):
        await anext(iterate_completions(["c"]))


@pytest.mark.parametrize(
    ("value_type", "value", "text"),
    [(int, 36, "36"), (float, 2.5, "2.5"), (bool, True, "true"), (str, "a}}b", '"a}}b"')],
)
async def test_scalar_is_wrapped_in_request_and_unwrapped_in_result(value_type, value, text):
    model = FakeModel(lambda _: value)
    generate_sync = constrain.returns(model, value_type)(lambda: "Go.")

    @constrain.returns(model, value_type)
    async def generate_async():
        return "Go."

    assert generate_sync() == await generate_async() == value
    assert '"value":' in model.prompts[0]
    for generation in (generate_sync.generate(), await generate_async.generate()):
        assert (generation.text, generation.value) == (text, value)
    for chunks in (
        list(generate_sync.stream()),
        [chunk async for chunk in generate_async.stream()],
    ):
        assert "".join(chunk.text for chunk in chunks) == text
        assert chunks[-1].partial == chunks[-1].generation.value == value


def test_wrapped_scalar_enforces_bounds():
    generate_answer = constrain.returns(FakeModel(lambda _: 250), Annotated[int, Field(le=100)])(
        lambda: "250"
    )
    with pytest.raises(constrain.SpoiledValue, match="250"):
        generate_answer()


def test_partial_value_omits_incomplete_enum_members_and_numbers():
    chunks = constrain.returns(FakeModel([TICKET]), Ticket)(lambda: "Go.").stream()
    partials = [chunk.partial or {} for chunk in chunks]
    for name, expected in {"queue": "billing dispute", "count": 1234, "amount": "12.50"}.items():
        assert {partial.get(name) for partial in partials} == {None, expected}
    assert len({partial.get("summary") for partial in partials}) > 3
    assert constrain.json_schema(Ticket).parse_partial('{"queue": "bill') == {}


def test_decorated_method_supports_generate_and_stream():
    class Desk:
        name = "front"

        @constrain.returns(model := FakeModel(lambda _: "yes"), YES_NO)
        def answer_question(self, question):
            return f"{self.name}: {question}"

    assert (
        Desk().answer_question("a")
        == Desk().answer_question.generate("b").value
        == Desk.answer_question(Desk(), "c")
        == "yes"
    )
    assert list(Desk().answer_question.stream("d"))[-1].generation.value == "yes"
    assert all(
        f"front: {question}" in prompt
        for question, prompt in zip("abcd", Desk.model.prompts, strict=True)
    )
    assert list(inspect.signature(Desk().answer_question).parameters) == ["question"]


def test_decorated_signature_has_value_type_as_return_annotation():
    assert typing.get_type_hints(generate_number) == {"return": int}
    assert pickle.loads(pickle.dumps(generate_number))() == 7
    generate_mood = constrain.returns(FakeModel([]), constrain.choice(Mood))(lambda: "Go.")
    assert inspect.signature(generate_mood).return_annotation is Mood


def test_fastapi_serves_decorated_function():
    app = fastapi.FastAPI()

    @app.post("/triage")
    @constrain.returns(FakeModel([TICKET]), Ticket)
    async def triage_ticket(text: str) -> str:
        return text

    assert TestClient(app).post("/triage?text=Help").json() == TICKET.model_dump(mode="json")
    assert "Ticket" in app.openapi()["components"]["schemas"]


def test_prompt_includes_class_names_and_after_marker():
    class Refund(BaseModel):
        """Money back."""

        amount: int

    class Complaint(BaseModel):
        text: str

    model = FakeModel([Complaint(text="Late"), "Frozen. VERDICT: yes"])
    assert constrain.returns(model, Refund | Complaint)(lambda: "Go.")() == Complaint(text="Late")
    assert "// Refund; Money back." in model.prompts[0] and "// Complaint" in model.prompts[0]
    constrain.returns(model, constrain.choice(["yes"], after="VERDICT:"))(lambda: "Go.")()
    assert "VERDICT:" in model.prompts[1]


def test_enum_constraint_returns_members():
    level = enum.IntEnum("Level", ["LOW", "HIGH"])
    assert constrain.choice(Mood).parse("sad") is Mood.SAD
    assert constrain.choice(level).parse("HIGH") is level.HIGH
    assert list(constrain.classify(FakeModel(["sad"]), Mood, "Alas.")) == [Mood.GLAD, Mood.SAD]


async def test_aclassify_matches_classify(llama):
    arguments = (llama, Mood, "What a lovely day!")
    with pytest.warns(constrain.LowCoverageWarning):
        sync_result = constrain.classify(*arguments)
        async_result = await constrain.aclassify(*arguments)
    assert dict(async_result) == pytest.approx(dict(sync_result), abs=0.02)


@pytest.mark.parametrize(
    ("value_type", "prompt", "value"),
    [
        (int, "Extract the age: Ada is 36 years old.", 36),
        (float, "Extract the weight: The parcel weighs 2.5 kg.", 2.5),
    ],
)
def test_real_model_extracts_scalar_number(granite, value_type, prompt, value):
    assert constrain.returns(granite, value_type, temperature=0)(lambda: prompt)() == value
