"""Converts Word documents to Markdown with docling, after rewriting as plain runs what docling would drop."""

import copy
import io
import logging
from typing import Any
from unittest.mock import patch

from docling.backend import msword_backend
from docling.datamodel.base_models import InputFormat
from docling.datamodel.document import InputDocument
from docling_core.transforms.serializer.markdown import MarkdownDocSerializer, MarkdownParams
from docling_core.types.doc import CodeLanguageLabel, ContentLayer
from lxml import etree

from longreach.common.errors import InputError
from longreach.data.document_formats.archive import DocumentArchive, Element
from longreach.data.document_formats.ooxml import get_attribute, mark_scripts, remove_element

TEXT_PARTS = r"word/(document|header|footer|footnotes|endnotes)\d*\.xml"
IMAGE_PLACEHOLDER = "[image]"

# Its warnings are about images, which are not read.
logging.getLogger(msword_backend.__name__).setLevel(logging.ERROR)


class _Backend(msword_backend.MsWordDocumentBackend):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.docx_to_pdf_converter_init = True  # otherwise docling starts LibreOffice to render each drawing


def convert_to_text(content: bytes, name: str, max_characters: int) -> str:
    archive = DocumentArchive(content, name)
    if archive.find_elements(TEXT_PARTS, "{*}altChunk"):
        raise InputError(f"{name} embeds another document (altChunk): open it in Word and save it again")
    if sum(len(text.text or "") for text in archive.find_elements(TEXT_PARTS, "{*}t")) > max_characters:
        raise InputError(f"{name} is over the limit of {max_characters:,} characters")
    _apply_script_styles(archive)
    mark_scripts(archive)
    _label_notes(archive, "footnote", label_prefix="")
    _label_notes(archive, "endnote", label_prefix="e")
    _insert_form_values(archive)
    _unwrap_runs(archive)

    stream = io.BytesIO(archive.serialize())
    source = InputDocument(stream, InputFormat.DOCX, _Backend, filename="document.docx")
    parameters = MarkdownParams(
        layers={ContentLayer.BODY, ContentLayer.FURNITURE},  # headers, footers and notes are furniture
        escape_html=False,
        escape_underscores=False,
        compact_tables=True,
        image_placeholder=IMAGE_PLACEHOLDER,
    )
    # docling guesses the language of a monospaced block again after each paragraph, which takes minutes for a book.
    with patch.object(msword_backend, "detect_code_language", lambda *_, **__: CodeLanguageLabel.UNKNOWN):
        document = source._backend.convert()
    text = MarkdownDocSerializer(doc=document, params=parameters).serialize().text
    text += archive.extract_drawing_text(r"word/diagrams/data\d*\.xml", "Text in diagrams")
    return text if text.replace(IMAGE_PLACEHOLDER, "").strip() else ""


def _apply_script_styles(archive: DocumentArchive) -> None:
    """Copy the vertical alignment of each character style to its runs, where `mark_scripts` looks for it."""
    alignments = {
        get_attribute(alignment.getparent().getparent(), "styleId"): alignment
        for alignment in archive.find_elements(r"word/styles\.xml", "{*}style/{*}rPr/{*}vertAlign")
    }
    for style in archive.find_elements(TEXT_PARTS, "{*}r/{*}rPr/{*}rStyle"):
        if (style_id := get_attribute(style, "val")) in alignments:
            style.getparent().append(copy.copy(alignments[style_id]))  # last, so that the run's own comes first


def _create_text(sibling: Element, text: str) -> Element:
    """Return a `w:t` element in the namespace of `sibling`."""
    element = sibling.makeelement(etree.QName(etree.QName(sibling).namespace, "t"))
    element.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    element.text = text
    return element


def _label_notes(archive: DocumentArchive, note_type: str, label_prefix: str) -> None:
    """Write a Markdown label such as [^1] at each reference and at the start of its note."""
    labels: dict[str | None, str] = {}
    for reference in archive.find_elements(TEXT_PARTS, f"{{*}}{note_type}Reference"):
        label = labels.setdefault(get_attribute(reference, "id"), f"[^{label_prefix}{len(labels) + 1}]")
        _insert_run_after(reference.getparent(), label)
    for note in archive.find_elements(TEXT_PARTS, f"{{*}}{note_type}"):
        note_id, mark = get_attribute(note, "id"), note.find(f".//{{*}}{note_type}Ref")
        if note_id in labels and mark is not None:
            _insert_run_after(mark.getparent(), f"{labels[note_id]}:")


def _insert_run_after(run: Element, text: str) -> None:
    new_run = run.makeelement(run.tag)
    new_run.append(_create_text(run, text))
    run.addnext(new_run)


def _insert_form_values(archive: DocumentArchive) -> None:
    """Write the state of legacy check boxes and drop-down lists, which Word stores outside the text."""
    for field in archive.find_elements(TEXT_PARTS, "{*}ffData/*"):
        values = {etree.QName(child).localname: get_attribute(child, "val") for child in field}
        field_type = etree.QName(field).localname
        if field_type == "checkBox":
            is_checked = values.get("checked", values.get("default", "0")) not in ("0", "false", "off")
            text = "[x]" if is_checked else "[ ]"
        elif field_type == "ddList" and (entries := field.findall("{*}listEntry")):
            text = get_attribute(entries[int(values.get("result") or values.get("default") or 0)], "val") or ""
        else:
            continue
        field_start = field.getparent().getparent()
        field_start.addprevious(_create_text(field_start, text))


def _unwrap_runs(archive: DocumentArchive) -> None:
    """Expose the runs inside bidirectional embeddings, and the base text of phonetic guides."""
    for root in archive.parse_parts(TEXT_PARTS):
        etree.strip_tags(root, "{*}dir", "{*}bdo")
    for ruby in archive.find_elements(TEXT_PARTS, "{*}ruby"):
        ruby.addprevious(_create_text(ruby, "".join(text.text or "" for text in ruby.iterfind("{*}rubyBase//{*}t"))))
        remove_element(ruby)
