"""Writes superscripts and subscripts as plain text, so that 10³ does not become 103."""

_BASELINE_CHARACTERS = "0123456789+-−=()"
_SUPERSCRIPTS = str.maketrans(_BASELINE_CHARACTERS, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾")
_SUBSCRIPTS = str.maketrans(_BASELINE_CHARACTERS, "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎")


def format_script(text: str, is_superscript: bool) -> str:
    """Return `text` in Unicode's superscript or subscript digits if it can be, and otherwise as ^(text) or _(text)."""
    content = text.strip()
    if set(content) <= set(_BASELINE_CHARACTERS):
        return text.translate(_SUPERSCRIPTS if is_superscript else _SUBSCRIPTS)
    return text.replace(content, f"{'^' if is_superscript else '_'}({content})")
