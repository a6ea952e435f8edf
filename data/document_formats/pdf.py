"""Extracts the text of a PDF with PDFium, including the values of form fields."""

import ctypes
import math
import re
import statistics
import sys
import unicodedata

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from longreach.common.errors import InputError
from longreach.data.document_formats.pdf_layout import Glyph, format_page

# A page on which a larger fraction of the glyphs has no Unicode value counts as a page without text.
MAX_UNMAPPED_FRACTION = 0.3
# So does a page that an image covers, if it has fewer glyphs: they are a stamp or a page number on a scan.
MIN_GLYPHS_OVER_IMAGE, MIN_SCAN_AREA_FRACTION = 100, 0.5
ANGLE_SAMPLE_COUNT = 32


def convert_to_text(content: bytes, name: str, max_characters: int) -> str:
    try:
        document = pdfium.PdfDocument(content)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY):
            raise InputError(f"{name} is encrypted: save a copy without its password") from error
        raise
    with document:
        if document.get_formtype() == pdfium_c.FORMTYPE_XFA_FULL:
            raise InputError(f"{name} is a dynamic XFA form: print it to a new PDF")
        document.init_forms()  # generates the appearance of fields that have only a value
        page_count, page_texts, character_count, unreadable_page_numbers = len(document), [], 0, []
        for page_index in range(page_count):
            text, is_readable = _extract_page(document, page_index)
            page_texts.append(text)
            if not is_readable:
                unreadable_page_numbers.append(str(page_index + 1))
            character_count += len(text)
            if character_count > max_characters:
                raise InputError(f"{name} is over the limit of {max_characters:,} characters")

    distinct_texts = {re.sub(r"\d", "", text) for text in page_texts}
    has_only_stamps = page_count > 1 and len(distinct_texts) == 1 and len(unreadable_page_numbers) == page_count
    if has_only_stamps or not any(page_texts):
        raise InputError(f"{name} has no text that can be extracted: if it is scanned, run OCR on it first")
    if unreadable_page_numbers:
        summary = f"{len(unreadable_page_numbers)} of its {page_count} pages have no text"
        print(
            f"{name}: {summary} ({', '.join(unreadable_page_numbers)}). If they are scanned, run OCR.", file=sys.stderr
        )
    return "\n\n".join(filter(None, page_texts))


def _extract_page(document: pdfium.PdfDocument, page_index: int) -> tuple[str, bool]:
    """Return the text of a page, and whether it accounts for the page's content."""
    page = document[page_index]
    glyphs, annotation_glyphs = _extract_glyphs(page), []
    if pdfium_c.FPDFPage_GetAnnotCount(page):
        annotation_glyphs = _replace_check_boxes(document, page)
        # Flattening turns the appearance of fields, stamps and typed comments into page content, once it is reloaded.
        pdfium_c.FPDFPage_Flatten(page, pdfium_c.FLAT_NORMALDISPLAY)
        page.close()
        page = document[page_index]
        existing = {glyph.get_key() for glyph in glyphs}
        annotation_glyphs += [glyph for glyph in _extract_glyphs(page) if glyph.get_key() not in existing]
    glyph_count = len(glyphs) + len(annotation_glyphs)
    is_scan = glyph_count < MIN_GLYPHS_OVER_IMAGE and _is_covered_by_image(page)
    page.close()
    if sum(glyph.text == "\ufffd" for glyph in glyphs) >= MAX_UNMAPPED_FRACTION * glyph_count:
        return "", False
    return format_page(glyphs, annotation_glyphs), not is_scan


def _is_covered_by_image(page: pdfium.PdfPage) -> bool:
    bounds = (image.get_bounds() for image in page.get_objects([pdfium_c.FPDF_PAGEOBJ_IMAGE]))
    image_area = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return image_area > MIN_SCAN_AREA_FRACTION * page.get_width() * page.get_height()


def _load_upright_text(page: pdfium.PdfPage) -> pdfium.PdfTextPage:
    """Rotate the page so that most of its text is upright, because PDFium sorts each line from left to right."""
    text_page = page.get_textpage()
    sampled_indices = range(0, text_page.count_chars(), text_page.count_chars() // ANGLE_SAMPLE_COUNT + 1)
    # Generated spaces and line breaks have no angle.
    indices = [index for index in sampled_indices if not pdfium_c.FPDFText_IsGenerated(text_page, index)]
    angles = [round(-math.degrees(pdfium_c.FPDFText_GetCharAngle(text_page, index)) / 90) % 4 * 90 for index in indices]
    if not angles or (rotation := statistics.mode(angles)) == page.get_rotation():
        return text_page
    text_page.close()
    page.set_rotation(rotation)
    return page.get_textpage()


def _extract_glyphs(page: pdfium.PdfPage) -> list[Glyph]:
    """Return the glyphs in PDFium's reading order, with coordinates along and across the direction of their text."""
    text_page = _load_upright_text(page)
    handle, x, y, matrix = text_page.raw, ctypes.c_double(), ctypes.c_double(), pdfium_c.FS_MATRIX()
    glyphs, separator, sin, previous_y = [], "", 0.0, math.nan
    for index in range(text_page.count_chars()):
        character = chr(min(pdfium_c.FPDFText_GetUnicode(handle, index), sys.maxunicode))
        if character.isspace():
            separator += character
            continue
        pdfium_c.FPDFText_GetCharOrigin(handle, index, x, y)
        # These calls are slow, and within a horizontal word their results matter only where the baseline changes.
        if separator or sin or y.value != previous_y:
            pdfium_c.FPDFText_GetMatrix(handle, index, matrix)
            angle, previous_y = math.atan2(matrix.b, matrix.a), y.value
            cos, sin = math.cos(angle), math.sin(angle)
            font_size = abs(pdfium_c.FPDFText_GetFontSize(handle, index) * (matrix.d * cos - matrix.c * sin)) or 1.0
        # PDFium replaces a hyphen at the end of a line, and the line break after it, with one control character,
        # so the two parts of the word stay together.
        is_hyphen = character == "\x02" and pdfium_c.FPDFText_IsHyphen(handle, index)
        if unicodedata.category(character) == "Cc":
            character = "-" if is_hyphen else "\ufffd"
        glyphs.append(
            Glyph(character, x.value * cos + y.value * sin, y.value * cos - x.value * sin, font_size, separator)
        )
        separator = ""
    text_page.close()
    return glyphs


def _replace_check_boxes(document: pdfium.PdfDocument, page: pdfium.PdfPage) -> list[Glyph]:
    """Hide check boxes and radio buttons, whose appearance is a drawing or a dingbat, and return their states."""
    glyphs, rectangle = [], pdfium_c.FS_RECTF()
    for index in range(pdfium_c.FPDFPage_GetAnnotCount(page) if document.formenv else 0):
        annotation = pdfium_c.FPDFPage_GetAnnot(page, index)
        field_type = pdfium_c.FPDFAnnot_GetFormFieldType(document.formenv, annotation)
        is_hidden = pdfium_c.FPDFAnnot_GetFlags(annotation) & pdfium_c.FPDF_ANNOT_FLAG_HIDDEN
        if field_type in (pdfium_c.FPDF_FORMFIELD_CHECKBOX, pdfium_c.FPDF_FORMFIELD_RADIOBUTTON) and not is_hidden:
            pdfium_c.FPDFAnnot_GetRect(annotation, rectangle)
            state = "[x]" if pdfium_c.FPDFAnnot_IsChecked(document.formenv, annotation) else "[ ]"
            height = abs(rectangle.top - rectangle.bottom) or 1.0
            glyphs.append(Glyph(state, rectangle.left, min(rectangle.top, rectangle.bottom), height, " "))
            pdfium_c.FPDFAnnot_SetFlags(annotation, pdfium_c.FPDF_ANNOT_FLAG_HIDDEN)
        pdfium_c.FPDFPage_CloseAnnot(annotation)
    return glyphs
