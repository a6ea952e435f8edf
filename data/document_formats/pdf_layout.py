"""Joins a PDF page's glyphs into lines that keep superscripts, table columns and the positions of form values.

A PDF stores these only as coordinates. Distances below are in em, that is, relative to the font size.
"""

import statistics
import unicodedata
from itertools import groupby, pairwise
from typing import NamedTuple, TypeAlias

from longreach.data.document_formats.scripts import format_script

MAX_BASELINE_SHIFT = 0.7  # within one line
MAX_LABEL_SHIFT = 1.5  # between a form value and the label on its left
HORIZONTAL_DISTANCE_WEIGHT = 0.01  # it only breaks ties between the columns of a page
MIN_SCRIPT_SHIFT = 0.08
MIN_SCRIPT_SIZE = 0.45  # a larger difference in size is a drop capital
MIN_COLUMN_ADVANCE = 2.0  # between the origins of adjacent glyphs, so it includes the first one's width
CHARACTER_WIDTH = 0.45
MAX_COLUMN = 300  # in characters; it bounds the padding for text that lies far outside the page
# TeX draws an accent as a glyph of its own, and then the letter under it.
COMBINING_ACCENTS = dict(zip("`´ˆ˜¨˚ˇ¸", "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", strict=True))
MAX_ACCENT_ADVANCE = 0.2


class Glyph(NamedTuple):
    text: str
    x: float
    baseline: float
    font_size: float
    separator: str  # the whitespace before it

    def get_key(self) -> tuple[str, int, int]:
        return self.text, round(self.x), round(self.baseline)


Word: TypeAlias = list[Glyph]
Line: TypeAlias = list[Word]


def format_page(glyphs: list[Glyph], annotation_glyphs: list[Glyph]) -> str:
    """Return the text of `glyphs` in their order, with `annotation_glyphs` inserted at their positions on the page."""
    lines = _group_into_lines(glyphs)
    for annotation_line in _group_into_lines(annotation_glyphs):
        for cell in _split_into_cells(annotation_line):
            _insert_cell(lines, cell)
    left_margin = min(line[0][0].x for line in lines)
    character_width = CHARACTER_WIDTH * statistics.median(word[0].font_size for line in lines for word in line)
    text = "\n".join(_format_line(line, left_margin, character_width) for line in lines)
    # PDFium returns a character outside the Basic Multilingual Plane as two surrogates.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _group_into_lines(glyphs: list[Glyph]) -> list[Line]:
    lines = [[[glyph]] for glyph in glyphs[:1]]
    for previous, glyph in pairwise(glyphs):
        font_size = max(previous.font_size, glyph.font_size)
        advance, shift = (glyph.x - previous.x) / font_size, abs(glyph.baseline - previous.baseline) / font_size
        # PDFium also reports a line break at some superscripts, and between some cells of a row.
        is_script_edge = shift > MIN_SCRIPT_SHIFT and advance < 1 and " " not in glyph.separator
        if (shift > MAX_BASELINE_SHIFT and glyph.separator) or ("\n" in glyph.separator and advance <= 0):
            lines.append([[glyph]])
        elif advance > MIN_COLUMN_ADVANCE or (glyph.separator and not is_script_edge):
            lines[-1].append([glyph])
        elif previous.text in COMBINING_ACCENTS and glyph.text.isalpha() and advance < MAX_ACCENT_ADVANCE:
            accented_letter = unicodedata.normalize("NFC", glyph.text + COMBINING_ACCENTS[previous.text])
            lines[-1][-1][-1] = glyph._replace(text=accented_letter)
        else:
            lines[-1][-1].append(glyph)
    return lines


def _split_into_cells(line: Line) -> list[Line]:
    cells = [[line[0]]]
    for previous, word in pairwise(line):
        if word[0].x - previous[-1].x > MIN_COLUMN_ADVANCE * word[0].font_size:
            cells.append([])
        cells[-1].append(word)
    return cells


def _insert_cell(lines: list[Line], cell: Line) -> None:
    """Insert `cell` into the nearest line at its height, or as a new line after the nearest line above it."""
    first = cell[0][0]

    def get_distance(line: Line) -> float:
        horizontal_distance = max(line[0][0].x - first.x, first.x - line[-1][-1].x, 0)
        return abs(line[0][0].baseline - first.baseline) + HORIZONTAL_DISTANCE_WEIGHT * horizontal_distance

    def is_at_same_height(line: Line) -> bool:
        max_shift = MAX_LABEL_SHIFT if line[-1][-1].x < first.x else MAX_BASELINE_SHIFT
        return abs(line[0][0].baseline - first.baseline) < max_shift * first.font_size

    if line := min(filter(is_at_same_height, lines), key=get_distance, default=None):
        index = sum(word[0].x <= first.x for word in line)
        line[index:index] = cell
    else:
        indices_above = [index for index, line in enumerate(lines) if line[0][0].baseline > first.baseline]
        lines.insert(min(indices_above, key=lambda index: get_distance(lines[index]), default=-1) + 1, cell)


def _format_line(line: Line, left_margin: float, character_width: float) -> str:
    """Pad the cells of a table row to their horizontal positions, so that an empty cell does not shift the others."""
    cells, text = _split_into_cells(line), ""
    for cell in cells:
        column = int((cell[0][0].x - left_margin) / character_width) if len(cells) > 1 else 0
        text = text.ljust(min(column, MAX_COLUMN)) + " ".join(map(_format_word, cell)) + "  "
    return text.rstrip()


def _format_word(word: Word) -> str:
    """Mark the glyphs that are raised or lowered relative to the first of the word's largest glyphs."""
    if all(glyph.baseline == word[0].baseline for glyph in word):
        return "".join(glyph.text for glyph in word)
    base = max(word, key=lambda glyph: (round(glyph.font_size, 1), glyph.text.isalnum()))

    def get_direction(glyph: Glyph) -> int:
        shift, size = (glyph.baseline - base.baseline) / base.font_size, glyph.font_size / base.font_size
        # Accents and mathematical operators are shifted too, but at full size.
        is_reduced_or_digit = MIN_SCRIPT_SIZE < size < 0.95 or (glyph.text.isdigit() and abs(shift) > 0.2)
        is_script = is_reduced_or_digit and MIN_SCRIPT_SHIFT < abs(shift) <= MAX_BASELINE_SHIFT
        return (1 if shift > 0 else -1) if is_script else 0

    spans = ((direction, "".join(glyph.text for glyph in span)) for direction, span in groupby(word, get_direction))
    return "".join(format_script(text, direction > 0) if direction else text for direction, text in spans)
