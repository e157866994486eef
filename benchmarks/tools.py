"""Measures the validity and accuracy of tool calls, compared with llama-server on the same GGUF."""

import argparse
import collections
import json
import time
import urllib.error
from pathlib import Path

import jsonschema

import constrain
import llama_server
from scoring import are_calls_correct

MAX_TOKENS = 512
CONTEXT_SIZE = 4096


def run_constrain(model, records):
    """Yield the (name, arguments) pairs that constrain generates per record, or None on error."""
    llm = constrain.load(model, n_ctx=CONTEXT_SIZE)
    for record in records:
        tools = constrain.tools(record["tools"])
        try:
            generation = constrain.generate(
                llm, tools, record["messages"], temperature=0, max_tokens=MAX_TOKENS
            )
        except constrain.ConstrainError:
            yield None
        else:
            yield [(call.name, call.arguments) for call in generation.tool_calls]


def run_llama_server(model, records, program):
    """Yield the (name, arguments) pairs that llama-server returns per record, or None on error."""
    command = [program, "--model", model, "--jinja", "--ctx-size", CONTEXT_SIZE, "--parallel", 1]
    with llama_server.run_server(command) as url:
        for record in records:
            body = {"messages": record["messages"], "tools": record["tools"]}
            body |= {"temperature": 0, "max_tokens": MAX_TOKENS, "parallel_tool_calls": True}
            try:
                calls = [
                    call["function"]
                    for call in llama_server.request_chat_message(url, body).get("tool_calls", [])
                ]
                yield [(call["name"], json.loads(call["arguments"])) for call in calls]
            except urllib.error.HTTPError, ValueError:
                yield None


def are_calls_valid(calls, tools):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    return all(
        name in schemas and jsonschema.Draft202012Validator(schemas[name]).is_valid(arguments)
        for name, arguments in calls
    )


def print_scores(name, replies, records, log_file):
    """Print the scores of `replies`, each a list of tool calls or None for an error."""
    start_time = time.perf_counter()
    counts = collections.Counter()
    correct_by_category = collections.Counter()
    for calls, record in zip(replies, records, strict=True):
        is_correct = calls is not None and are_calls_correct(calls, record["expected"])
        counts["correct"] += is_correct
        counts["errors"] += calls is None
        counts["invalid"] += calls is not None and not are_calls_valid(calls, record["tools"])
        correct_by_category[get_category(record)] += is_correct
        if log_file:
            line = {"by": name, "id": record["id"], "right": is_correct, "calls": calls}
            print(json.dumps(line), file=log_file, flush=True)
    category_counts = collections.Counter(map(get_category, records))
    category_summary = ", ".join(
        f"{category} {correct_by_category[category]}/{record_count}"
        for category, record_count in category_counts.items()
    )
    print(
        f"{name}: {counts['correct']} of {len(records)} correct ({category_summary}), "
        f"{counts['invalid']} invalid, "
        f"{counts['errors']} errors, {time.perf_counter() - start_time:.0f} s",
        flush=True,
    )


def get_category(record):
    return record["id"].rpartition("_")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory that contains records.jsonl")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m:Q8_0")
    parser.add_argument("--llama-server", help="the path of the llama-server executable")
    parser.add_argument("--every", type=int, default=4, help="run every Nth record")
    parser.add_argument("--first", type=int, default=0, help="the index of the first record")
    parser.add_argument("--log", type=argparse.FileType("w"), help="write each reply to this file")
    args = parser.parse_args()

    lines = (args.directory / "records.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines[args.first :: args.every]]
    model = constrain.model_file(args.model)
    print_scores("constrain", run_constrain(model, records), records, args.log)
    if args.llama_server:
        replies = run_llama_server(model, records, args.llama_server)
        print_scores("llama-server", replies, records, args.log)


if __name__ == "__main__":
    main()
