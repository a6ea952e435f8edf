"""Edits the XML parts of a ZIP-based document in memory, before a library converts it."""

import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any, TypeAlias

from lxml import etree

from longreach.common.errors import InputError

MAX_UNPACKED_BYTES = 500_000_000
Element: TypeAlias = Any  # lxml has no type annotations


class DocumentArchive:
    def __init__(self, content: bytes, name: str) -> None:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{name} unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes")
            self.parts = {part_name: archive.read(part_name) for part_name in archive.namelist()}
        self._roots: dict[str, Element] = {}

    def parse_parts(self, name_pattern: str) -> Iterator[Element]:
        """Yield the root of each part whose name matches `name_pattern`. Changes to it are saved by `serialize`."""
        for part_name in filter(re.compile(name_pattern).fullmatch, self.parts):
            if part_name not in self._roots:
                self._roots[part_name] = etree.fromstring(self.parts[part_name])
            yield self._roots[part_name]

    def find_elements(self, name_pattern: str, element_path: str) -> list[Element]:
        """Return the elements that match `element_path`, at any depth, in the parts that match `name_pattern`."""
        return [element for root in self.parse_parts(name_pattern) for element in root.iterfind(f".//{element_path}")]

    def extract_drawing_text(self, name_pattern: str, label: str) -> str:
        """Return the DrawingML paragraphs of the parts that match `name_pattern`, as a section titled `label`."""
        paragraphs = self.find_elements(name_pattern, "{*}p")
        lines = ["".join(text.text or "" for text in paragraph.iterfind(".//{*}t")) for paragraph in paragraphs]
        return "\n".join([f"\n\n{label}:", *filter(None, lines)]) if any(lines) else ""

    def serialize(self) -> bytes:
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w") as archive:
            for part_name, content in self.parts.items():
                root = self._roots.get(part_name)
                archive.writestr(part_name, content if root is None else etree.tostring(root, encoding="utf-8"))
        return output.getvalue()
