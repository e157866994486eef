"""Run a LlamaIndex agent on a local model.  Usage: python llama_index_agent.py [MODEL]"""

import asyncio
import sys

from llama_index.core.agent.workflow import FunctionAgent, ToolCallResult
from llama_index.llms.llama_cpp import LlamaCPP

import constrain
from constrain_llama_index import structured


def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


async def main(model: str = "ibm-granite/granite-4.0-350m") -> None:
    llm = LlamaCPP(model_path=constrain.model_file(model), temperature=0, verbose=False)
    agent = FunctionAgent(tools=[multiply], llm=structured(llm))
    run = agent.run("What is 1234 times 56?")
    async for event in run.stream_events():
        if isinstance(event, ToolCallResult):
            print(f"{event.tool_name}({event.tool_kwargs}) gave {event.tool_output}")
    print(await run)


asyncio.run(main(*sys.argv[1:]))
