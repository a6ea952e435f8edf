"""Converts EPUB books to Markdown with anydoc, after reducing each chapter to its visible content."""

from pathlib import Path

import anydoc
import turbohtml
from lxml import etree

from longreach.common.errors import InputError
from longreach.data.document_formats.archive import DocumentArchive
from longreach.data.document_formats.html import reduce_to_visible_content

CHAPTER_SUFFIXES = (".xhtml", ".html", ".htm")


def convert_to_text(content: bytes, name: str, max_characters: int) -> str:
    archive = DocumentArchive(content, name)
    encrypted_parts = archive.find_elements("META-INF/encryption.xml", "{*}CipherReference")
    if any(part.get("URI", "").endswith(CHAPTER_SUFFIXES) for part in encrypted_parts):
        raise InputError(f"{name} is encrypted (DRM)")
    style_sheets = {Path(part).name: data for part, data in archive.parts.items() if part.endswith(".css")}
    for part_name, data in archive.parts.items():
        if part_name.endswith(CHAPTER_SUFFIXES):
            archive.parts[part_name] = _reduce_chapter(data, style_sheets)
    return anydoc.to_markdown_bytes(archive.serialize(), "epub")


def _reduce_chapter(content: bytes, style_sheets: dict[str, bytes]) -> bytes:
    # An HTML parser reads XHTML's <title/> or <span/> as a start tag, so these get end tags first.
    root = etree.fromstring(content, etree.XMLParser(recover=True))
    document = turbohtml.parse(etree.tostring(root, method="html", encoding="unicode"))
    for link in document.select("link[rel=stylesheet]"):
        style_sheet = style_sheets.get(Path(link.attr("href") or "").name, b"").decode(errors="replace")
        link.replace_with(turbohtml.Element("style", children=[turbohtml.Text(style_sheet)]))
    reduce_to_visible_content(document)
    body = document.select("body")[0].inner_xml
    return f'<html xmlns="http://www.w3.org/1999/xhtml"><body>{body}</body></html>'.encode()
