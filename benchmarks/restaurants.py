"""The restaurant dataset, and the prompt that the speed benchmarks use for every engine."""

import json

from llama_cpp.llama_chat_format import Jinja2ChatFormatter

SMALL_MODEL, MEDIUM_MODEL, LARGE_MODEL = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct:Q4_0" for size in ("135M", "360M", "1.7B")
)


def render_chat_prompt(llm, messages):
    return Jinja2ChatFormatter(llm.metadata["tokenizer.chat_template"], "", "")(
        messages=messages
    ).prompt


class RestaurantDataset:
    def __init__(self, directory):
        self.records_path = directory / "restaurants" / "records.jsonl"
        self.schema_path = directory / "restaurants" / "schema.json"
        self.schema = json.loads(self.schema_path.read_bytes())
        rows = [json.loads(line) for line in self.records_path.read_bytes().splitlines()]
        self.examples, self.rows = rows[:2], rows[2:]

    def render_prompt(self, llm, row):
        return render_chat_prompt(llm, self.build_messages(row))

    def build_messages(self, row):
        instruction = (
            "Extract the restaurant's details as JSON. Use null for what the text does not say."
        )
        schema = json.dumps(self.schema, ensure_ascii=False)
        messages = [{"role": "system", "content": f"{instruction}\nSchema: {schema}"}]
        for example in self.examples:
            answer = json.dumps(example["expected"], ensure_ascii=False)
            messages.append({"role": "user", "content": example["text"]})
            messages.append({"role": "assistant", "content": answer})
        return [*messages, {"role": "user", "content": row["text"]}]


def count_correct_fields(text, expected):
    """Return the number of fields of `expected` that the JSON object in `text` matches."""
    try:
        value = json.loads(text)
    except ValueError:
        return 0
    if not isinstance(value, dict):
        return 0
    return sum(
        name in value and value[name] == expected_value for name, expected_value in expected.items()
    )
