"""Constrain some calls to a shared LlamaIndex LLM.  Usage: python llama_index_block.py [MODEL]"""

import sys

from llama_index.llms.llama_cpp import LlamaCPP
from pydantic import BaseModel, Field

import constrain


class City(BaseModel):
    name: str = Field(max_length=30)
    is_capital: bool


llm = LlamaCPP(model_path=constrain.model_file(*sys.argv[1:]), max_new_tokens=60, verbose=False)

with constrain.activate(llm, City) as activation:
    print(llm.complete("Lisbon, Portugal, as JSON: ").text)
print(repr(activation.results[0].value))

print("Free again:", llm.complete("Lisbon is known for").text.splitlines()[0])
