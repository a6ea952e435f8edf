"""Converts PowerPoint presentations to Markdown with anydoc."""

import anydoc

from longreach.data.document_formats.archive import DocumentArchive
from longreach.data.document_formats.ooxml import mark_scripts, remove_element

SLIDE_PARTS = r"ppt/slides/[^/]+\.xml"


def convert_to_text(content: bytes, name: str, max_characters: int) -> str:
    archive = DocumentArchive(content, name)
    mark_scripts(archive)
    # anydoc skips footer placeholders, but reads the same shapes without that role.
    for placeholder in archive.find_elements(SLIDE_PARTS, "{*}ph[@type='ftr']"):
        remove_element(placeholder)
    # Speaker notes, hidden slides and hidden shapes are not shown to the audience.
    for shape in archive.find_elements(r"ppt/notesSlides/[^/]+\.xml", "{*}spTree/*"):
        remove_element(shape)
    for slide in archive.parse_parts(SLIDE_PARTS):
        is_hidden_slide = slide.get("show") in ("0", "false")
        for properties in slide.findall(".//{*}spTree/*//{*}cNvPr"):
            shape = properties.getparent().getparent()
            if (is_hidden_slide or properties.get("hidden") in ("1", "true")) and not shape.tag.endswith("}spTree"):
                remove_element(shape)
    return anydoc.to_markdown_bytes(archive.serialize(), "pptx")
