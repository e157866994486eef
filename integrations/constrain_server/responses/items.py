"""The output items of a Responses API response, and their streaming events."""

import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from constrain import Token
from constrain_server.replies import JsonDict, serialize_logprobs


class OutputItem:
    """The base class of an incrementally built item in a response's `output`."""

    def __init__(self, output_index: int, id_prefix: str) -> None:
        self._id = f"{id_prefix}_{secrets.token_hex(12)}"
        self._position_fields = {"output_index": output_index, "item_id": self._id}
        self._text_deltas: list[str] = []
        self._status = "in_progress"

    @property
    def is_open(self) -> bool:
        return self._status == "in_progress"

    @property
    def _text(self) -> str:
        return "".join(self._text_deltas)

    def to_json(self) -> JsonDict:
        return {"id": self._id, "status": self._status} | self._build_fields()

    def _build_fields(self) -> JsonDict:
        raise NotImplementedError

    def _build_event(self, name: str, /, **fields: object) -> JsonDict:
        return {"type": f"response.{name}", **self._position_fields, **fields}

    def _build_item_event(self, name: str) -> JsonDict:
        index = self._position_fields["output_index"]
        return {"type": f"response.{name}", "output_index": index, "item": self.to_json()}

    def emit_start_events(self) -> Iterator[JsonDict]:
        yield self._build_item_event("output_item.added")

    def emit_end_events(self, status: str) -> Iterator[JsonDict]:
        self._status = status
        yield from self._emit_done_events()
        yield self._build_item_event("output_item.done")

    def _emit_done_events(self) -> Iterator[JsonDict]:
        raise NotImplementedError


class FunctionCallItem(OutputItem):
    def __init__(self, output_index: int, call_id: str, name: str) -> None:
        super().__init__(output_index, "fc")
        self._call_id = call_id
        self._name = name

    def _build_fields(self) -> JsonDict:
        call = {"call_id": self._call_id, "name": self._name, "arguments": self._text}
        return {"type": "function_call", **call}

    def append_arguments(self, arguments: str) -> JsonDict:
        self._text_deltas.append(arguments)
        return self._build_event("function_call_arguments.delta", delta=arguments)

    def _emit_done_events(self) -> Iterator[JsonDict]:
        yield self._build_event(
            "function_call_arguments.done", name=self._name, arguments=self._text
        )


class TextItemKind(NamedTuple):
    """The protocol names of one kind of text item: its types, ID prefix and event prefixes."""

    item_type: str
    id_prefix: str
    parts_field: str
    part_type: str
    part_event_prefix: str
    text_event_prefix: str


ANSWER_KIND = TextItemKind(
    "message", "msg", "content", "output_text", "content_part", "output_text"
)
REASONING_KIND = TextItemKind(
    "reasoning", "rs", "content", "reasoning_text", "content_part", "reasoning_text"
)
REASONING_SUMMARY_KIND = TextItemKind(
    "reasoning", "rs", "summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text"
)


class TextItem(OutputItem):
    def __init__(self, output_index: int, kind: TextItemKind) -> None:
        super().__init__(output_index, kind.id_prefix)
        self._kind = kind
        self._position_fields[f"{kind.parts_field}_index"] = 0
        self._logprobs: list[JsonDict] = []

    def _build_fields(self) -> JsonDict:
        kind_fields: JsonDict = (
            {"role": "assistant"} if self._kind is ANSWER_KIND else {"summary": []}
        )
        parts = [] if self.is_open else [self._build_part()]
        return {"type": self._kind.item_type, **kind_fields, self._kind.parts_field: parts}

    def _build_part(self) -> JsonDict:
        part: JsonDict = {"type": self._kind.part_type, "text": self._text}
        if self._kind is ANSWER_KIND:
            part |= {"annotations": [], "logprobs": list(self._logprobs)}
        return part

    def _build_text_event(self, stage: str, logprobs: list[JsonDict], **text: str) -> JsonDict:
        event = self._build_event(f"{self._kind.text_event_prefix}.{stage}", **text)
        return event | {"logprobs": logprobs} if self._kind is ANSWER_KIND else event

    def emit_start_events(self) -> Iterator[JsonDict]:
        yield from super().emit_start_events()
        yield self._build_event(f"{self._kind.part_event_prefix}.added", part=self._build_part())

    def append_text(self, text: str, tokens: Sequence[Token] = ()) -> JsonDict:
        logprobs = serialize_logprobs(tokens)
        self._text_deltas.append(text)
        self._logprobs += logprobs
        return self._build_text_event("delta", logprobs, delta=text)

    def _emit_done_events(self) -> Iterator[JsonDict]:
        yield self._build_text_event("done", self._logprobs, text=self._text)
        yield self._build_event(f"{self._kind.part_event_prefix}.done", part=self._build_part())
