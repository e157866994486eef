"""Call `constrain serve` with the OpenAI client.  Usage: python openai_client.py [MODEL]"""

import json
import re
import subprocess
import sys

import openai
from pydantic import BaseModel

MODEL = sys.argv[1] if sys.argv[1:] else "ibm-granite/granite-4.0-350m"
STOCK = {"lamp": 37, "desk": 4}


class City(BaseModel):
    name: str
    is_capital: bool


class InStock(BaseModel):
    """How many of a product are in stock."""

    product: str


def run_requests(client: openai.OpenAI) -> None:
    chat = client.chat.completions
    settings = {"model": MODEL, "temperature": 0}
    city_messages = [{"role": "user", "content": "Describe Lisbon as JSON."}]
    print(
        repr(
            chat.parse(messages=city_messages, response_format=City, **settings)
            .choices[0]
            .message.parsed
        )
    )

    with chat.stream(messages=city_messages, response_format=City, **settings) as events:
        print([event.delta for event in events if event.type == "content.delta"])

    tools = [openai.pydantic_function_tool(InStock)]
    messages = [{"role": "user", "content": "How many of the product 'lamp' are in stock?"}]
    reply = chat.create(messages=messages, tools=tools, tool_choice="required", **settings)
    messages.append(reply.choices[0].message)
    for call in reply.choices[0].message.tool_calls:
        count = STOCK.get(json.loads(call.function.arguments)["product"], 0)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(count)})
    print(chat.create(messages=messages, tools=tools, **settings).choices[0].message.content)

    try:
        chat.create(
            messages=city_messages, extra_body={"structured_outputs": {"regex": "(a"}}, **settings
        )
    except openai.BadRequestError as error:
        print("Refused:", error.body["message"])


# In production, start the server separately: constrain serve --model MODEL
command = [sys.executable, "-m", "constrain", "serve", "--model", MODEL, "--port", "0"]
with subprocess.Popen(
    command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
) as server:
    try:
        for line in server.stderr:
            if url_match := re.match(r"serving .* at (\S+)", line):
                run_requests(openai.OpenAI(base_url=url_match[1], api_key="none"))
                break
            print(line, end="", file=sys.stderr)
    finally:
        server.terminate()
