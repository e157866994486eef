"""A help desk that classifies customer messages and answers questions about its policy."""

import functools
from typing import Literal

from llama_index.core import Document, SummaryIndex
from pydantic import BaseModel, Field

import constrain
from constrain_llama_index import ConstrainedLLM


@functools.cache
def load_model():
    return constrain.load("ibm-granite/granite-4.0-350m")


def get_model():
    return load_model()


class Ticket(BaseModel):
    topic: Literal["delivery", "refund", "other"]
    order_number: int = Field(ge=1000, le=9999)


@constrain.returns(get_model, Ticket, temperature=0)
def triage_message(message: str) -> str:
    return f"Sort this message from a customer:\n{message}"


POLICY = "Parcels arrive in 3 days. A refund is paid in 14 days."


def get_days_until(event: str) -> int:
    llm = ConstrainedLLM(get_model(), generate_kwargs={"temperature": 0})
    engine = SummaryIndex.from_documents([Document(text=POLICY)]).as_query_engine(llm=llm)
    answer_template = constrain.template("It takes {days} days.", days=int)
    with constrain.activate(llm, answer_template) as activation:
        engine.query(f"How many days does a {event} take?")
    return activation.results[-1].value["days"]
