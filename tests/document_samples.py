"""Writes minimal documents for the tests."""

import zipfile

import docx
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from pypdf import PdfWriter
from pypdf.generic import (
    ArrayObject,
    DecodedStreamObject,
    DictionaryObject,
    FloatObject,
    NameObject,
    create_string_object,
)


def to_pdf_object(value):
    """Strings that start with a slash become names."""
    if isinstance(value, dict):
        return DictionaryObject({NameObject(f"/{key}"): to_pdf_object(entry) for key, entry in value.items()})
    if isinstance(value, list):
        return ArrayObject(map(to_pdf_object, value))
    if isinstance(value, str):
        return NameObject(value) if value.startswith("/") else create_string_object(value)
    return FloatObject(value) if isinstance(value, int) else value


def draw_text(text, x=50, y=700, font_size=12):
    return f"BT /F1 {font_size} Tf {x} {y} Td ({text}) Tj ET\n"


def write_pdf_pages(path, *content_streams, fields=(), password=None):
    """`fields` contains the dictionaries of the last page's form fields."""
    writer = PdfWriter()
    font = {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica", "Encoding": "/WinAnsiEncoding"}
    for content in content_streams:
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        stream.set_data(content.encode("cp1252"))
        page.update(to_pdf_object({"Resources": {"Font": {"F1": font}}}))
        page.replace_contents(stream)
    if fields:
        widgets = [{"Subtype": "/Widget", "T": f"field {index}", **field} for index, field in enumerate(fields)]
        references = [writer.add_annotation(page, to_pdf_object(widget)).indirect_reference for widget in widgets]
        form = {"Fields": references, "DA": create_string_object("/F1 12 Tf 0 g"), "DR": {"Font": {"F1": font}}}
        writer.root_object.update(to_pdf_object({"AcroForm": form}))
    if password:
        writer.encrypt(password)
    writer.write(path)


def write_pdf(path, *page_texts, password=None):
    write_pdf_pages(path, *(draw_text(text) if text else "0 0 600 800 re f" for text in page_texts), password=password)


def build_docx(body_xml):
    document = docx.Document()
    document.element.body[:0] = parse_xml(f"<w:body {nsdecls('w', 'm')}>{body_xml}</w:body>")
    return document


def write_docx(path, body_xml):
    build_docx(body_xml).save(path)


def write_archive(path, parts):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
