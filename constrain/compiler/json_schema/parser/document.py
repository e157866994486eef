"""Parses a schema to a graph of subschemas, resolving references and validating keywords."""

import contextlib
import functools
import graphlib
import json
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin

from jsonschema_specifications import REGISTRY as METASCHEMAS  # type: ignore[import-untyped]
from referencing import Registry, Resource
from referencing.exceptions import NoSuchResource, Unresolvable
from referencing.jsonschema import lookup_recursive_ref

from constrain.compiler.json_schema.parser import conventions, dialects, formats, loader, patterns
from constrain.compiler.json_schema.parser.dialects import Dialect
from constrain.errors import InvalidConstraint
from constrain.utils.json_pointer import format_pointer
from constrain.utils.limits import MAX_NESTING_DEPTH, ensure_recursion_limit

_MAX_EXPANDED_SUBSCHEMAS = 50_000
_LATEST_DRAFT_URI_PATTERN = r"(https?://)?json-schema\.org/schema#?"
_CORE_KEYWORDS = ("$schema", "$id", "$anchor", "$defs", "definitions")
_DEFAULT_BASE_URI = "https://schema.invalid/"


@dataclass(eq=False, repr=False)
class Subschema:
    contents: Any
    pointer: str
    dialect: Dialect
    resolver: Any
    keywords: dict[str, Any] = field(default_factory=dict)
    """The effective validation keywords, with each nested schema replaced by a `Subschema`."""

    def get_children(self, keyword: str) -> list[Subschema]:
        value = self.keywords[keyword]
        if keyword in ("enum", "const"):
            return []
        items = value.values() if isinstance(value, dict) else value
        candidates = items if isinstance(value, dict | list) else [value]
        return [candidate for candidate in candidates if isinstance(candidate, Subschema)]

    def iterate_in_place_subschemas(self) -> Iterator[Subschema]:
        """Yield the child subschemas that apply to the same instance as this one."""
        for keyword in self.keywords.keys() & dialects.IN_PLACE_APPLICATORS:
            yield from self.get_children(keyword)

    def format_child_pointer(self, *path: str | int) -> str:
        return self.pointer + format_pointer(*path)


class SchemaDocument:
    """The `root` subschema of the JSON `text`, and every subschema that is reachable from it.

    `file` is the path from which the schema was loaded. References resolve within its directory.
    """

    def __init__(self, text: str, file: Path | None = None) -> None:
        self.schema = json.loads(text)
        """The original schema, before `nullable` is expanded."""
        contents = conventions.expand_nullable(self.schema)
        self._file = file
        self._contents = contents
        self._directory = file and file.resolve().parent
        self._resource_by_uri: dict[str, Resource[Any]] = {}
        self._original_schema_by_uri: dict[str, Any] = {}
        self._pointer_by_object_id: dict[int, str] = {}
        self._subschema_cache: dict[Hashable, Subschema] = {}
        self.is_dynamic = '"$dynamicRef"' in text or '"$recursiveRef"' in text
        self.subschemas: list[Subschema] = []
        self._dialect = _parse_dialect(contents, "") or dialects.infer_dialect(contents)
        self._index_pointers(contents, "")
        resolver = self._create_root_resolver(contents, file.name if file else "")
        self.root = self._get_or_create_subschema(contents, "", self._dialect, resolver)
        for subschema in self.subschemas:
            self._parse_keywords(subschema)
        self._validate_reference_graph()
        self.character_count = len(text) + len(json.dumps(self.external_schemas, default=str))
        """The length of the schema text, including the referenced files."""

    def __reduce__(self) -> tuple[Any, ...]:
        return SchemaDocument, (json.dumps(self.schema), self._file)

    @property
    def external_schemas(self) -> list[Any]:
        """The original contents of the referenced files, ordered by URI."""
        return [self._original_schema_by_uri[uri] for uri in sorted(self._original_schema_by_uri)]

    def find_subschema_contents(self, pointer: str) -> Any:
        """Return the subschema at `pointer`, or None if the root document has none there."""
        if "#" in pointer.partition("/")[0]:
            return None
        return self._contents_by_pointer.get(pointer)

    @functools.cached_property
    def _contents_by_pointer(self) -> dict[str, Any]:
        return {subschema.pointer: subschema.contents for subschema in self.subschemas}

    def replace_subschemas(self, replacements: Mapping[str, Any]) -> SchemaDocument:
        """Return a copy in which each pointer in `replacements` has the corresponding subschema."""

        def copy_value(value: Any) -> Any:
            pointer = self._pointer_by_object_id.get(id(value))
            if pointer is not None and pointer in replacements:
                # Retain the identifiers and definitions, which other subschemas can reference.
                core_keywords = {
                    key: copy_value(value[key]) for key in _CORE_KEYWORDS if key in value
                }
                return core_keywords | replacements[pointer]
            if isinstance(value, dict):
                return {key: copy_value(item) for key, item in value.items()}
            return [copy_value(item) for item in value] if isinstance(value, list) else value

        return SchemaDocument(loader.serialize_schema(copy_value(self._contents)), self._file)

    def apply_transform(self, transform: Callable[[Any], Any]) -> SchemaDocument:
        """Return a new document for the result of calling `transform` on the root schema."""
        return SchemaDocument(loader.serialize_schema(transform(self._contents)), self._file)

    def _create_root_resolver(self, contents: Any, file_name: str) -> Any:
        _validate_schema_type(contents, "")
        resource = self._dialect.specification.create_resource(contents)
        self._uri = urljoin(
            _DEFAULT_BASE_URI + file_name, _get_resource_id(resource, "") or ""
        ).partition("#")[0]
        registry: Any = METASCHEMAS.combine(Registry(retrieve=self._retrieve_resource))  # type: ignore[call-arg]
        registry = registry.with_resource(self._uri, resource)
        # A malformed subschema is reported later, when it is parsed or a $ref resolves to it.
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            # A subschema with the same id as the root must not replace the root.
            registry = registry.crawl().combine(Registry({self._uri: resource}))  # type: ignore[call-arg]
        return registry.resolver(self._uri)

    def _retrieve_resource(self, uri: str) -> Resource[Any]:
        """Load `uri` from the schema file's directory. Raise `NoSuchResource` for any other URI."""
        base_uri = urljoin(self._uri, ".")
        if self._directory is None or not uri.startswith(base_uri):
            raise NoSuchResource(uri)
        if uri not in self._resource_by_uri:
            relative_path = unquote(uri.removeprefix(base_uri))
            path = (self._directory / relative_path).resolve()
            if not path.is_relative_to(self._directory):
                raise NoSuchResource(uri)
            text = loader.serialize_schema(loader.load_schema_file(path))
            self.is_dynamic |= '"$dynamicRef"' in text or '"$recursiveRef"' in text
            self._original_schema_by_uri[uri] = json.loads(text)
            contents = conventions.expand_nullable(self._original_schema_by_uri[uri])
            self._index_pointers(contents, f"{relative_path}#")
            dialect = dialects.get_declared_dialect(contents) or self._dialect
            self._resource_by_uri[uri] = dialect.specification.create_resource(contents)
        return self._resource_by_uri[uri]

    def _index_pointers(self, value: Any, pointer: str) -> None:
        """Record the JSON pointer of each dict and list in `value`, which is at `pointer`."""
        worklist = [(value, pointer)]
        for value, pointer in worklist:
            if isinstance(value, dict | list):
                self._pointer_by_object_id[id(value)] = pointer
                items = value.items() if isinstance(value, dict) else enumerate(value)
                worklist += [
                    (item, pointer + format_pointer(key))
                    for key, item in items
                    if isinstance(item, dict | list)
                ]

    def _get_or_create_subschema(
        self, contents: Any, pointer: str, dialect: Dialect, resolver: Any
    ) -> Subschema:
        _validate_schema_type(contents, pointer)
        dialect = _parse_dialect(contents, pointer) or dialect
        cache_key: Hashable = (pointer, contents) if isinstance(contents, bool) else id(contents)
        if self.is_dynamic:
            scope_uris = reversed([uri for uri, _ in resolver.dynamic_scope()])
            cache_key = (cache_key, *dict.fromkeys(scope_uris))
        if cache_key not in self._subschema_cache:
            if self.is_dynamic and len(self._subschema_cache) > _MAX_EXPANDED_SUBSCHEMAS:
                raise InvalidConstraint(
                    f"dynamic references expand to more than {_MAX_EXPANDED_SUBSCHEMAS:,} "
                    "subschemas; replace $dynamicRef and $recursiveRef with $ref",
                    pointer=pointer,
                )
            self._subschema_cache[cache_key] = Subschema(contents, pointer, dialect, resolver)
            self.subschemas.append(self._subschema_cache[cache_key])
        return self._subschema_cache[cache_key]

    def _get_or_create_child(self, parent: Subschema, contents: Any, *path: str | int) -> Subschema:
        pointer = parent.format_child_pointer(*path)
        _validate_schema_type(contents, pointer)
        resolver = parent.resolver
        resource = parent.dialect.specification.create_resource(contents)
        if _get_resource_id(resource, pointer):
            resolver = resolver.in_subresource(resource)
        return self._get_or_create_subschema(contents, pointer, parent.dialect, resolver)

    def _parse_keywords(self, subschema: Subschema) -> None:
        """Validate the effective keywords of `subschema`, and populate `subschema.keywords`."""
        if isinstance(subschema.contents, bool):
            return
        for keyword in _get_effective_keywords(subschema):
            value = subschema.contents[keyword]
            if requirement := dialects.find_unmet_requirement(subschema.dialect, keyword, value):
                reason = f"must be {requirement}, not {json.dumps(value, ensure_ascii=False)[:60]}"
                raise InvalidConstraint(reason, pointer=subschema.format_child_pointer(keyword))
            if keyword in ("pattern", "patternProperties"):
                for pattern in [value] if keyword == "pattern" else value:
                    _validate_pattern(pattern, subschema.format_child_pointer(keyword))
            if keyword != "format" or value in formats.SUPPORTED_FORMATS:
                subschema.keywords[keyword] = self._link_subschemas(subschema, keyword, value)

    def _link_subschemas(self, parent: Subschema, keyword: str, value: Any) -> Any:
        """Return the `value` of `keyword` with each schema or reference as a `Subschema`."""
        if keyword in dialects.REFERENCE_KEYWORDS:
            return self._resolve_reference(parent, keyword, value)
        if keyword in dialects.SCHEMA_LIST_KEYWORDS or (
            keyword == "items" and isinstance(value, list)
        ):
            return [
                self._get_or_create_child(parent, item, keyword, index)
                for index, item in enumerate(value)
            ]
        if keyword in dialects.SINGLE_SCHEMA_KEYWORDS or keyword == "items":
            return self._get_or_create_child(parent, value, keyword)
        if keyword in dialects.SCHEMA_MAP_KEYWORDS or keyword == "dependencies":
            return {
                name: item
                if keyword == "dependencies" and isinstance(item, list)
                else self._get_or_create_child(parent, item, keyword, name)
                for name, item in value.items()
            }
        return value

    def _resolve_reference(self, subschema: Subschema, keyword: str, reference: str) -> Subschema:
        try:
            is_recursive = keyword == "$recursiveRef"
            target = (
                lookup_recursive_ref(subschema.resolver)
                if is_recursive
                else subschema.resolver.lookup(reference)
            )
        except (Unresolvable, AttributeError, TypeError, ValueError) as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, InvalidConstraint):
                cause = cause.__cause__
            detail = cause or (
                "a reference must point to this schema, a metaschema or a file in the schema's "
                "directory; remote schemas are not fetched"
            )
            reason = f"cannot resolve {reference!r}: {detail}"
            raise InvalidConstraint(
                reason, pointer=subschema.format_child_pointer(keyword)
            ) from None
        pointer = self._pointer_by_object_id.get(id(target.contents), reference.removeprefix("#"))
        return self._get_or_create_subschema(
            target.contents, pointer, subschema.dialect, target.resolver
        )

    def _validate_reference_graph(self) -> None:
        """Raise `InvalidConstraint` if in-place applicators are cyclic, too deep or too many."""
        graph = {
            subschema: list(subschema.iterate_in_place_subschemas())
            for subschema in self.subschemas
        }
        try:
            topological_order = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            cycle = [subschema.pointer for subschema in reversed(error.args[1])]
            cycle_text = " -> ".join(f"#{pointer}" for pointer in cycle[:6])
            reason = f"the references form a cycle with no property or item in it: {cycle_text}"
            raise InvalidConstraint(reason, pointer=cycle[0]) from None
        expanded_sizes: dict[Subschema, int] = {}
        depths: dict[Subschema, int] = {}
        for subschema in topological_order:
            expanded_sizes[subschema] = 1 + sum(expanded_sizes[child] for child in graph[subschema])
            depths[subschema] = 1 + max((depths[child] for child in graph[subschema]), default=0)
            if depths[subschema] > MAX_NESTING_DEPTH:
                reason = f"the references are nested more than {MAX_NESTING_DEPTH} levels deep"
                raise InvalidConstraint(reason, pointer=subschema.pointer)
            if expanded_sizes[subschema] > _MAX_EXPANDED_SUBSCHEMAS:
                reason = (
                    f"the schema expands to more than {_MAX_EXPANDED_SUBSCHEMAS:,} subschemas "
                    "for a single value; remove repeated references"
                )
                raise InvalidConstraint(reason, pointer=subschema.pointer)
        ensure_recursion_limit(max(depths.values()))


def _get_effective_keywords(subschema: Subschema) -> list[str]:
    """Return the keywords of `subschema` that affect validation, given its dialect and siblings."""
    schema = subschema.contents
    if subschema.dialect.is_ref_exclusive and "$ref" in schema:
        return ["$ref"]
    ignored_keywords: set[str] = set()
    if "if" not in schema:
        ignored_keywords |= {"then", "else"}
    if "contains" not in schema:
        ignored_keywords |= {"minContains", "maxContains"}
    if not isinstance(schema.get("items"), list):
        ignored_keywords.add("additionalItems")
    return [
        key for key in schema if key in subschema.dialect.keywords and key not in ignored_keywords
    ]


def _parse_dialect(schema: Any, pointer: str) -> Dialect | None:
    """Return the draft that `$schema` names, if any. Raise `InvalidConstraint` if unsupported."""
    dialect = dialects.get_declared_dialect(schema)
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    if (
        dialect is None
        and uri is not None
        and not re.fullmatch(_LATEST_DRAFT_URI_PATTERN, str(uri))
    ):
        reason = f"{uri!r} is not a supported draft; use 4, 6, 7, 2019-09 or 2020-12"
        raise InvalidConstraint(reason, pointer=f"{pointer}/$schema")
    return dialect


def _validate_schema_type(contents: Any, pointer: str) -> None:
    if not isinstance(contents, dict | bool):
        excerpt = json.dumps(contents, ensure_ascii=False)[:60]
        raise InvalidConstraint(
            f"a schema must be an object or a boolean, not {excerpt}", pointer=pointer
        )


def _get_resource_id(resource: Resource[Any], pointer: str) -> str | None:
    """Return the id of `resource`, if any. Raise `InvalidConstraint` if it is not a URI."""
    if isinstance(resource.contents, bool):
        return None
    try:
        urljoin(_DEFAULT_BASE_URI, resource.id())
        return resource.id()
    except AttributeError, TypeError, ValueError:
        raise InvalidConstraint("the schema's id must be a URI", pointer=pointer) from None


def _validate_pattern(pattern: str, pointer: str) -> None:
    try:
        patterns.compile_pattern(pattern)
    except InvalidConstraint as error:
        reason = str(error).split(": ", 1)[-1]
        raise InvalidConstraint(f"{pattern!r} is not a regex: {reason}", pointer=pointer) from None
