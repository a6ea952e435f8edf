"""Converts HTML to Markdown with turbohtml, which decodes and parses as a browser does."""

from collections.abc import Callable
from string import ascii_lowercase

import turbohtml
from roman_numerals import RomanNumeral
from turbohtml import Document, Element, Markdown, Text
from turbohtml.cssom import computed_style

from longreach.common.errors import InputError
from longreach.data.document_formats.scripts import format_script

MARKDOWN_OPTIONS = Markdown(
    escaping=Markdown.Escaping(mode="none", asterisks=False, underscores=False),
    images=Markdown.Images(mode="alt"),
)
# What a browser's default style sheet hides, or displays as dots.
INVISIBLE_ELEMENTS = (
    "[hidden], template, datalist, dialog:not([open]), input[type=hidden i], input[type=password i], annotation, "
    "annotation-xml, body script, body style"
)
CONTENT_ATTRIBUTES = {"colspan", "rowspan", "href", "alt", "start", "value", "reversed"}
LIST_TYPES = {
    "lower-alpha": "a",
    "lower-latin": "a",
    "upper-alpha": "A",
    "upper-latin": "A",
    "lower-roman": "i",
    "upper-roman": "I",
}
# Without these, the MathML for one half and for one squared would both be read as 12.
MATH_LAYOUTS: dict[str, Callable[..., str]] = {
    "msup": lambda base="", *scripts: base + format_script("".join(scripts), is_superscript=True),
    "msub": lambda base="", *scripts: base + format_script("".join(scripts), is_superscript=False),
    "msubsup": lambda base="", lower="", *upper: MATH_LAYOUTS["msup"](MATH_LAYOUTS["msub"](base, lower), *upper),
    "mfrac": lambda *operands: "/".join(f"({operand})" for operand in operands),
    "msqrt": lambda *operands: f"√({''.join(operands)})",
    "mroot": lambda base="", *degree: f"({base})^(1/{''.join(degree)})",
}


def convert_to_text(content: bytes, name: str, max_characters: int) -> str:
    document = turbohtml.parse(content)
    # Byte 0xA3 is "£" in windows-1252 and "Ł" in windows-1250, and no detector can tell them apart reliably.
    if document.encoding_confidence != "certain" and document.encoding != "UTF-8" and not content.isascii():
        raise InputError(
            f"{name} is not UTF-8 and does not declare its encoding: save it as UTF-8, or declare the encoding, "
            'as in <meta charset="windows-1252">'
        )
    if "\ufffd" in document.text and "\ufffd" not in turbohtml.unescape(content.decode(errors="ignore")):
        raise InputError(f"{name} has bytes that are not valid {document.encoding}: save it as UTF-8")
    reduce_to_visible_content(document)
    return document.to_markdown(MARKDOWN_OPTIONS)


def reduce_to_visible_content(document: Document) -> None:
    """Remove what is not displayed, and rewrite as text what Markdown cannot express."""
    # Every edit invalidates the cached styles, so all are computed first. Children precede their parents.
    styles = [(element, computed_style(element)) for element in document.select("body *")][::-1]
    for element in document.select(INVISIBLE_ELEMENTS):
        element.extract()
    for control in document.select("input, select, textarea"):
        control.set_text(f" {_format_control_value(control)} ")
    for element, style in styles:
        alignment = {"sup": "super", "sub": "sub"}.get(element.tag, style["vertical-align"])
        if style["display"] == "none":
            element.extract()
        elif style["visibility"] in ("hidden", "collapse"):  # inherited, but a descendant may override it
            for text in [child for child in element.children if isinstance(child, Text)]:
                text.extract()
        elif alignment in ("super", "sub") and not element.select("p, div, table, input, select, textarea"):
            element.set_text(format_script(element.text, is_superscript=alignment == "super"))
        elif element.tag in MATH_LAYOUTS:
            operands = [child.text.strip() for child in element.children if isinstance(child, Element)]
            element.set_text(MATH_LAYOUTS[element.tag](*operands))
        elif element.tag == "ol":
            _label_list_items(element, style["list-style-type"])
    for element in document.select("input, select, textarea, math, sup, sub"):
        element.replace_with(Text(element.text))
    for element in document.select("a[title]"):
        del element.attrs["title"]
    for link in document.select("a:not([href*=':'])"):  # relative links lead nowhere from a prompt
        link.unwrap()
    for element in document.select("table, table *"):  # a table with merged cells stays HTML
        for attribute_name in set(element.attrs) - CONTENT_ATTRIBUTES:
            del element.attrs[attribute_name]


def _label_list_items(ordered_list: Element, style_type: str) -> None:
    """Write the letters or Roman numerals of a list into its items, because Markdown has only decimal numbers."""
    list_type = LIST_TYPES.get(style_type) or ordered_list.attr("type")
    if list_type not in LIST_TYPES.values():
        return
    item_number = int(ordered_list.attr("start") or 1)
    items = [child for child in ordered_list.children if isinstance(child, Element) and child.tag == "li"]
    for item in items:
        item_number = int(item.attr("value") or item_number)
        label = _format_item_number(item_number, is_roman=list_type in ("i", "I"))
        item.insert(0, Text(f"{label.upper() if list_type in ('A', 'I') else label}. "))
        item_number += 1
    ordered_list.replace_with(Element("ul", children=list(ordered_list.children)))


def _format_item_number(number: int, is_roman: bool) -> str:
    if number <= 0:
        return str(number)
    if is_roman:
        return str(RomanNumeral(number)).lower()
    quotient, remainder = divmod(number - 1, len(ascii_lowercase))
    return (_format_item_number(quotient, is_roman) if quotient else "") + ascii_lowercase[remainder]


def _format_control_value(control: Element) -> str:
    if control.tag == "select":
        selected_values = control.field_value if isinstance(control.field_value, list) else [control.field_value]
        return ", ".join(option.text for option in control.select("option") if option.field_value in selected_values)
    if control.matches("[type=checkbox i], [type=radio i]"):
        return "[x]" if control.checked else "[ ]"
    return str(control.field_value or "")
