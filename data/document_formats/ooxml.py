"""Edits that Word, PowerPoint and Excel documents have in common."""

from longreach.data.document_formats.archive import DocumentArchive, Element
from longreach.data.document_formats.scripts import format_script


def get_attribute(element: Element, local_name: str) -> str | None:
    """Ignore the attribute's namespace, which differs between the formats, and between Strict and Transitional."""
    return next((value for key, value in element.items() if key.rpartition("}")[2] == local_name), None)


def remove_element(element: Element) -> None:
    element.getparent().remove(element)


def mark_scripts(archive: DocumentArchive) -> None:
    """Write superscript and subscript formatting into the text of each run, because the libraries drop it."""
    for properties in archive.find_elements(r"(word|ppt|xl)/.*\.xml", "{*}r/{*}rPr"):
        _mark_run_script(properties)


def _mark_run_script(properties: Element) -> None:
    """Mark the text of the run that has these `properties`, if they raise or lower it."""
    alignment = properties.find("{*}vertAlign")
    if alignment is not None:  # Word and Excel
        direction = {"superscript": 1, "subscript": -1}.get(get_attribute(alignment, "val") or "", 0)
    else:  # DrawingML
        direction = round(float(properties.get("baseline", "0").rstrip("%")))
    if direction:
        for text in properties.getparent().iterfind("{*}t"):
            text.text = format_script(text.text or "", is_superscript=direction > 0)
        if alignment is not None:
            properties.remove(alignment)
