"""Static type assertions for the public API. mypy checks this file, and nothing executes it.

Each `type: ignore` marks an error that must be reported, because mypy fails on an unused one.
"""

import enum
from typing import Any, Literal, assert_type

import llama_cpp
import transformers
from llama_index.llms.llama_cpp import LlamaCPP  # type: ignore[import-untyped, unused-ignore]
from pydantic import BaseModel

import constrain
from constrain import Activation, Chunk, Constraint, Generation, Record


class City(BaseModel):
    name: str


llm = constrain.load(n_ctx=512)
assert_type(llm, llama_cpp.Llama)
pipeline = constrain.load(backend="transformers")
assert_type(pipeline, transformers.TextGenerationPipeline)
messages = [{"role": "user", "content": "Name a city."}]


def check_constraints() -> None:
    assert_type(constrain.json_schema(City), Constraint[City])
    assert_type(constrain.json_schema(list[City], key_order="any"), Constraint[list[City]])
    assert_type(constrain.json_schema({"type": "string"}), Constraint[Any])
    assert_type(constrain.json_schema(Literal["a"]), Constraint[Any])
    assert_type(constrain.regex("a"), Constraint[str])
    assert_type(constrain.choice(["a"]).parse("a"), str)
    assert_type(constrain.as_constraint(City, after="</think>").parse("{}"), City)


def check_generation() -> None:
    result = constrain.generate(llm, City, messages, temperature=0, stop=["a"])
    assert_type(result, Generation[City])
    assert_type(result.value, City)
    messages.append(result.message)
    assert_type(constrain.generate(llm, None, "a").value, str)
    assert_type(constrain.generate(llm, {"type": "string"}, [1, 2]).value, Any)
    assert_type(constrain.generate(pipeline, constrain.regex("a"), "a").value, str)
    assert_type(next(constrain.stream(llm, City, "a")), Chunk[City])
    assert_type(next(constrain.generate_many(llm, City, ["a"], batch_size=2)).value, City)
    record = next(constrain.extract(llm, City, ["a"], retries=1, max_tokens=9))
    assert_type(record, Record[City])
    assert_type(record.value, City | None)


def check_backends(
    model: transformers.PreTrainedModel,
    tokenizer: transformers.PreTrainedTokenizerBase,
    wrapper: LlamaCPP,
    adapted_model: constrain.Adapted,
) -> None:
    constrain.generate(model, City, "a", tokenizer=tokenizer)
    constrain.logits_processor(tokenizer, City)
    constrain.generate(wrapper, City, "a")
    with constrain.activate(adapted_model, City) as activation:
        assert_type(activation, Activation[City])
        assert_type(activation.results[0].value, City)


@constrain.returns(llm, City, retries=1, temperature=0)
def get_capital(country: str) -> str:
    return f"Name the capital of {country}."


@constrain.returns(llm, list[City])
async def list_cities(country: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Name cities in {country}."}]


def create_choice(labels: list[str]) -> Constraint[str]:
    return constrain.choice(labels)


@constrain.returns(lambda: llm, create_choice)
def select_label(question: str, labels: list[str]) -> str:
    return question


class Mood(enum.Enum):
    GLAD = "glad"


class Atlas:
    @constrain.returns(constrain.testing.FakeModel([]), City)
    def get_capital(self, country: str) -> str:
        return country


async def check_decorated_functions() -> None:
    assert_type(select_label("Which?", ["a"]), str)
    assert_type(get_capital.generate("Peru"), Generation[City])
    assert_type(next(get_capital.stream(country="Peru")), Chunk[City])
    assert_type(await list_cities.generate("Peru"), Generation[list[City]])
    assert_type(await anext(list_cities.stream("Peru")), Chunk[list[City]])
    assert_type(Atlas().get_capital("Peru"), City)
    assert_type(Atlas().get_capital.generate("Peru"), Generation[City])
    assert_type(constrain.choice(Mood), Constraint[Mood])
    assert_type(constrain.classify(llm, Mood, "a").label, Mood)
    assert_type((await constrain.aclassify(llm, ["a"], "a")).label, str)
    assert_type(constrain.template("{a}", a=int), Constraint[dict[str, Any]])
    get_capital.generate(1)  # type: ignore[arg-type]
    Atlas().get_capital.stream(1)  # type: ignore[arg-type]


async def check_async_functions() -> None:
    assert_type(get_capital("Peru"), City)
    assert_type(await list_cities(country="Peru"), list[City])
    assert_type((await constrain.agenerate(llm, City, "a")).value, City)
    async for chunk in constrain.astream(llm, City, "a"):
        assert_type(chunk.generation, Generation[City] | None)
    async for result in constrain.agenerate_many(llm, City, ["a"]):
        assert_type(result.value, City)


def check_type_errors() -> None:
    constrain.generate(llm, City, "a", temperature="hot")  # type: ignore[call-overload]
    constrain.generate(llm, City, "a", temprature=0)  # type: ignore[call-overload]
    constrain.stream(llm, City, "a", on_budget="cut")  # type: ignore[call-overload]
    constrain.extract(llm, City, ["a"], max_tokens=1.5)  # type: ignore[call-overload]
    constrain.returns(llm, City, seed="one")  # type: ignore[call-overload]
    constrain.load(n_ctx="big")  # type: ignore[call-overload]
    constrain.generate("model.gguf", City, "a")  # type: ignore[call-overload]
    get_capital(5)  # type: ignore[arg-type]


def check_tools(llm: llama_cpp.Llama) -> None:
    result = constrain.generate(llm, constrain.tools([City], answer=City), "?")
    assert_type(result.value, City | None)
    assert_type(result.tool_calls[0].name, str)
