"""Return a typed value with `@returns`.  Usage: python typed_function.py [MODEL]"""

import sys

from pydantic import BaseModel, Field

import constrain


class City(BaseModel):
    name: str = Field(max_length=40)
    population: int = Field(description="A rough figure will do", ge=0, le=50_000_000)


llm = constrain.load(*sys.argv[1:])


@constrain.returns(llm, City, temperature=0)
def get_capital(country: str) -> str:
    return f"Name the capital of {country}."


print(get_capital("Peru"))
