"""Access to the parts of a DOCX, pptx or xlsx package, with tracking of the skipped parts."""

import io
import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from lxml import etree

_NON_CONTENT_RELATIONSHIP_TYPES = {
    *("styles", "stylesWithEffects", "settings", "webSettings", "theme", "themeOverride"),
    *("fontTable", "font", "numbering", "customXml", "glossaryDocument", "printerSettings"),
    *("people", "person", "commentAuthors", "authors", "commentsExtended", "commentsIds"),
    *("commentsExtensible", "presProps", "viewProps", "tableStyles", "tags", "hyperlink"),
    *("notesMaster", "handoutMaster", "calcChain", "sharedStrings", "table", "vmlDrawing"),
    *("hdphoto", "attachedTemplate", "intelligence", "revisionInfo", "sheetMetadata"),
}
_DESCRIPTION_BY_RELATIONSHIP_TYPE = {
    "chart": "a chart",
    "oleObject": "an embedded object",
    **dict.fromkeys(("diagramData", "diagramLayout", "diagramDrawing"), "a diagram"),
    **dict.fromkeys(("diagramColors", "diagramQuickStyle"), "a diagram"),
}


def get_local_name(element: Any) -> str:
    """Return the tag of `element` without its namespace, which differs in Strict Open XML files."""
    return str(element.tag).rpartition("}")[2]


def get_attribute(element: Any, name: str = "val") -> str | None:
    """Return the attribute `name` in any namespace, or None if it or `element` is missing."""
    attributes = () if element is None else element.attrib.items()
    return next((value for key, value in attributes if key.rpartition("}")[2] == name), None)


class Relationship(NamedTuple):
    type_name: str
    target: str
    id: str


def _describe_part_type(type_name: str) -> str:
    return _DESCRIPTION_BY_RELATIONSHIP_TYPE.get(type_name, f"a part of type {type_name!r}")


class OfficePackage:
    def __init__(self, data: bytes) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._visited_parts: set[str] = set()
        self._processed_parts: set[str] = set()

    def read_part(self, part_name: str) -> bytes:
        self._processed_parts.add(part_name)
        return self._archive.read(part_name)

    def parse_xml(self, part_name: str) -> Any:
        return etree.fromstring(self.read_part(part_name), etree.XMLParser(resolve_entities=False))

    def list_part_names(self) -> list[str]:
        return self._archive.namelist()

    def _iterate_relationships(self, part_name: str) -> Iterator[Relationship]:
        directory, filename = posixpath.split(part_name)
        relationships_part = f"{directory}/_rels/{filename}.rels"
        for element in (
            self.parse_xml(relationships_part)
            if relationships_part in self._archive.NameToInfo
            else ()
        ):
            if element.get("TargetMode") != "External":
                target = posixpath.normpath(posixpath.join(f"/{directory}", element.get("Target")))
                yield Relationship(
                    element.get("Type").rpartition("/")[2], target[1:], element.get("Id")
                )

    def find_related_parts(self, part_name: str, *type_names: str) -> dict[str, str]:
        """Map relationship IDs to targets for the relationships of `part_name` in `type_names`."""
        self._visited_parts.add(part_name)
        return {
            relationship.id: relationship.target
            for relationship in self._iterate_relationships(part_name)
            if relationship.type_name in type_names
        }

    def describe_skipped_parts(self, *ignored_types: str) -> list[str]:
        """Return a message for each part that a visited part references and that was never read.

        Relationships whose type is in `ignored_types` are omitted.
        """
        return [
            f"{_describe_part_type(relationship.type_name)} was not read"
            for part_name in sorted(self._visited_parts)
            for relationship in self._iterate_relationships(part_name)
            if relationship.type_name not in (*_NON_CONTENT_RELATIONSHIP_TYPES, *ignored_types)
            and relationship.target not in self._processed_parts
        ]
