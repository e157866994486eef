"""Run a LangChain tool loop on a local model.  Usage: python langchain_tools.py [MODEL]"""

import sys

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool

import constrain
from constrain_langchain import ChatConstrained


@tool
def in_stock(item: str) -> int:
    """How many of an item the warehouse holds."""
    return 37 if "lamp" in item.lower() else 0


llm = constrain.load(sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-4.0-350m")
model = ChatConstrained(llm=llm, temperature=0).bind_tools([in_stock])

messages = [HumanMessage("How many lamps do we have in stock?")]
for _ in range(4):
    reply = model.invoke(messages)
    messages.append(reply)
    if not reply.tool_calls:
        break
    for call in reply.tool_calls:
        print(f"{call['name']}({call['args']})")
        messages.append(in_stock.invoke(call))
print(reply.text)
