"""Converts Excel workbooks to Markdown with anydoc, which applies number formats and omits hidden cells."""

import anydoc

from longreach.common.errors import InputError
from longreach.data.document_formats.archive import DocumentArchive
from longreach.data.document_formats.ooxml import mark_scripts


def convert_to_text(content: bytes, name: str, max_characters: int) -> str:
    archive = DocumentArchive(content, name)
    for formula in archive.find_elements(r"xl/worksheets/[^/]+\.xml", "{*}c/{*}f"):
        cell = formula.getparent()
        if not cell.findtext("{*}v") and cell.get("t") not in ("str", "inlineStr"):
            raise InputError(
                f"{name} has a formula without a saved result in cell {cell.get('r')}: "
                "open it in a spreadsheet program and save it again"
            )
    mark_scripts(archive)
    text = anydoc.to_markdown_bytes(archive.serialize(), "xlsx")
    return text + archive.extract_drawing_text(r"xl/(drawings/drawing|diagrams/data)\d*\.xml", "Text in drawings")
