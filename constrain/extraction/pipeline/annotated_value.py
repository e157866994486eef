"""A JSON value tree with a span, a confidence and warnings on each node."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from constrain.api.jobs.base import JobResult
from constrain.compiler.json_schema.verbatim import Span
from constrain.utils.json_lexer import JsonPath, iterate_leaves
from constrain.utils.json_pointer import format_pointer

_FORCED_COMPLETION_WARNING = (
    "the answer ran out of tokens and was closed, so it may lack values or contain placeholder "
    "values"
)
_REPETITION_WARNING = "the model was repeating itself, so this value was truncated"


@dataclass(frozen=True)
class AnnotatedValue:
    """One node of an extracted value. The `content` of a container holds its child nodes."""

    content: dict[str, AnnotatedValue] | list[AnnotatedValue] | str | float | bool | None
    source_text: str | None = None
    """For a number or a date, the text that the model generated before conversion."""
    span: Span | None = None
    confidence: float | None = None
    runner_up_text: bytes = b""
    """See `Confidence.runner_up_prefix`."""
    retained_probability: float | None = None
    warnings: tuple[str, ...] = ()
    alternatives: tuple[Any, ...] = ()
    """Other candidate values that the text supports."""

    @classmethod
    def from_value(cls, value: Any) -> AnnotatedValue:
        """Wrap the JSON `value` in a tree of nodes without annotations."""
        if isinstance(value, dict):
            return cls({key: cls.from_value(child) for key, child in value.items()})
        return cls(list(map(cls.from_value, value)) if isinstance(value, list) else value)

    @property
    def value(self) -> Any:
        if isinstance(self.content, dict):
            return {key: child.value for key, child in self.content.items()}
        if isinstance(self.content, list):
            return [child.value for child in self.content]
        return self.content

    @property
    def members(self) -> dict[Any, AnnotatedValue]:
        """The child nodes, by object key or list index."""
        if isinstance(self.content, list):
            return dict(enumerate(self.content))
        return self.content if isinstance(self.content, dict) else {}

    def iterate_nodes(self, path: JsonPath = ()) -> Iterator[tuple[JsonPath, AnnotatedValue]]:
        """Yield the path and node of this value and of all its descendants, in pre-order."""
        yield path, self
        for key, child in self.members.items():
            yield from child.iterate_nodes((*path, key))

    def iterate_scalars(self, path: JsonPath = ()) -> Iterator[tuple[JsonPath, AnnotatedValue]]:
        """Yield the path and node of every non-null scalar."""
        for node_path, node in self.iterate_nodes(path):
            if isinstance(node.content, str | float | int):
                yield node_path, node

    def collect_by_pointer(self, get_attribute: Callable[[AnnotatedValue], Any]) -> dict[str, Any]:
        """Map each node's JSON pointer to `get_attribute(node)`, omitting None and ()."""
        attributes = ((path, get_attribute(node)) for path, node in self.iterate_nodes())
        return {
            format_pointer(*path): value for path, value in attributes if value not in (None, ())
        }

    def replace_nodes(
        self, replacements: Mapping[JsonPath, AnnotatedValue], path: JsonPath = ()
    ) -> AnnotatedValue:
        """Return a copy of the tree with the node at each path in `replacements` replaced."""
        node = replacements.get(path, self)
        members = {
            key: child.replace_nodes(replacements, (*path, key))
            for key, child in node.members.items()
        }
        if isinstance(node.content, list):
            return replace(node, content=list(members.values()))
        return replace(node, content=members) if members else node

    def with_warnings(self, *messages: str) -> AnnotatedValue:
        return replace(self, warnings=(*self.warnings, *messages))

    def with_warnings_by_pointer(
        self, pointer_messages: Iterable[tuple[str, str]]
    ) -> AnnotatedValue:
        """Attach each message to the node at its pointer, or to the nearest existing ancestor."""
        nodes_by_pointer = {
            format_pointer(*path): (path, node) for path, node in self.iterate_nodes()
        }
        replacements: dict[JsonPath, AnnotatedValue] = {}
        for pointer, message in pointer_messages:
            nearest_pointer = pointer
            while nearest_pointer not in nodes_by_pointer:
                nearest_pointer = nearest_pointer.rpartition("/")[0]
            path, node = nodes_by_pointer[nearest_pointer]
            warning = message if nearest_pointer == pointer else f"{pointer}: {message}"
            replacements[path] = replacements.get(path, node).with_warnings(warning)
        return self.replace_nodes(replacements)


def get_column_path(path: JsonPath) -> JsonPath:
    """Return `path` with every list index set to 0, which identifies a field across list items."""
    return tuple(0 if isinstance(key, int) else key for key in path)


def annotate_job_result(job_result: JobResult, on_spoiled: str) -> AnnotatedValue:
    """Build the annotated tree of a successful `job_result`.

    If `on_spoiled` is "raise", distortions become warnings.
    """
    generation = job_result.generation
    answer = generation.text.encode()
    numerals = {
        path: answer[start:end].decode()
        for path, value, start, end in iterate_leaves(answer)
        if type(value) in (int, float)
    }
    root = AnnotatedValue.from_value(json.loads(answer))
    replacements = {
        path: replace(
            node,
            source_text=numerals.get(path),
            confidence=job_result.confidences.get(path, (None, b""))[0],
            runner_up_text=job_result.confidences.get(path, (None, b""))[1],
            retained_probability=generation.overruled.get(format_pointer(*path)),
        )
        for path, node in root.iterate_nodes()
    }
    distortions = generation.spoils if on_spoiled == "raise" else ()
    pointer_messages = [(distortion.pointer, distortion.reason) for distortion in distortions]
    pointer_messages += [
        (format_pointer(*path), _REPETITION_WARNING) for path in job_result.repetition_paths
    ]
    pointer_messages += [("", _FORCED_COMPLETION_WARNING)] if generation.closed else []
    return root.replace_nodes(replacements).with_warnings_by_pointer(pointer_messages)
