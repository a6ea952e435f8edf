"""Loads the files and directories of `--document` as one text."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from longreach.common.errors import InputError
from longreach.data.directory_walk import walk_directory
from longreach.data.texts import EmptyFileError, UnsupportedFormatError, read_text

MAX_CHARACTERS = 8_000_000  # of all documents together: about two million tokens of English
MAX_LISTED_PATHS = 20  # for each reason to skip

# For each suffix, the module of `document_formats` whose `convert_to_text` reads it.
FORMAT_MODULES = {
    ".pdf": "pdf",
    ".docx": "docx",
    ".pptx": "pptx",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".epub": "epub",
    ".html": "html",
    ".htm": "html",
    ".xhtml": "html",
}
# Libraries exist for some of these, but they drop superscripts, renumber lists or include hidden text.
UNSUPPORTED_FORMATS = {
    (".rtf",): "a Rich Text Format (RTF) document: save it as .docx or PDF",
    (".doc", ".dot"): "a Word 97-2003 document: save it as .docx or PDF",
    (".docm", ".dotx", ".dotm"): "a Word template or macro-enabled document: save it as .docx or PDF",
    (".ppt", ".pps", ".ppsx", ".pptm"): "a PowerPoint presentation in an unsupported format: save it as .pptx or PDF",
    (".xls", ".xlsb"): "a binary Excel workbook: save it as .xlsx",
    (".odt", ".fodt"): "an OpenDocument text: save it as .docx or PDF",
    (".odp", ".fodp"): "an OpenDocument presentation: save it as .pptx or PDF",
    (".ods", ".fods"): "an OpenDocument spreadsheet: save it as .xlsx",
    (".pages", ".numbers"): "an Apple iWork document: export it as .docx, .xlsx or PDF",
    (".mht", ".mhtml", ".webarchive"): "a web archive: save it as HTML or PDF",
    (".msg",): "an Outlook message: save it as text or PDF",
    (".mobi", ".azw3"): "a Kindle book: convert it to EPUB",
    (".djvu", ".xps", ".ps"): "a DjVu, XPS or PostScript document: convert it to PDF",
    (".png", ".jpg", ".jpeg", ".gif", ".tif", ".tiff", ".bmp", ".webp", ".heic"): "an image: run OCR on it first",
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): "an archive: unpack it first",
}
# These formats can be valid UTF-8, so under another suffix or on standard input they would be read as markup.
TEXT_SIGNATURES = {
    "{\\rtf": UNSUPPORTED_FORMATS[(".rtf",)],
    "%PDF-": "a PDF: pass it as a file whose name ends in .pdf",
}
# In a directory, a file with one of these suffixes is an error if it is not UTF-8. Any other such file is skipped.
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".csv", ".tsv", ".json", ".jsonl", ".log", ".tex", ".xml")


class _Document(NamedTuple):
    path: Path
    label_depth: int  # the number of trailing path components in its label
    text: str


def read_documents(sources: list[str], always_named: bool = False) -> str:
    """Return the text of the files and directories in `sources`, each file under a heading with its label.

    A single file has no heading, unless `always_named` is set.
    """
    documents, character_count = [], 0
    for source in map(Path, sources):
        for document in _load_directory(source) if source.is_dir() else [_Document(source, 1, _load_file(source))]:
            documents.append(document)
            character_count += len(document.text)
            if character_count > MAX_CHARACTERS:
                limit = f"the limit of {MAX_CHARACTERS:,} characters"
                raise InputError(f"with {document.path}, the documents are over {limit}")
    if len(sources) == 1 and not Path(sources[0]).is_dir() and not always_named:
        return documents[0].text
    labeled = zip(_build_labels(documents), documents, strict=True)
    return "\n\n".join(f"# Document: {label}\n\n{document.text.rstrip()}" for label, document in labeled)


def _build_labels(documents: list[_Document]) -> list[str]:
    """Add parent directories only to labels that are ambiguous, because a full path may be private."""
    paths = [
        document.path.resolve() if ".." in document.path.parts else document.path.absolute() for document in documents
    ]
    depths = {path: document.label_depth for path, document in zip(paths, documents, strict=True)}
    while True:
        suffixes = {path: path.parts[-depth:] for path, depth in depths.items()}
        counts = Counter(suffixes.values())
        if not (ambiguous_paths := [path for path, suffix in suffixes.items() if counts[suffix] > 1]):
            break
        for path in ambiguous_paths:
            depths[path] += 1
    return [
        "standard input" if str(document.path) == "-" else _format_path(Path(*suffixes[path]))
        for path, document in zip(paths, documents, strict=True)
    ]


def _format_path(path: Path) -> str:
    """Return `path` on one line, with bytes that are not UTF-8 escaped, because tokenizers reject surrogates."""
    return " ".join(os.fsencode(path.as_posix()).decode(errors="backslashreplace").split())


def _load_directory(directory: Path) -> Iterator[_Document]:
    skipped_names: dict[str, list[str]] = defaultdict(list)
    has_documents = False
    for path, skip_reason in walk_directory(directory):
        relative_path = path.relative_to(directory)
        if skip_reason is None:
            try:
                yield _Document(path, len(relative_path.parts), _load_file(path))
                has_documents = True
                continue
            except EmptyFileError:
                skip_reason = "empty"
            except UnsupportedFormatError:
                if path.suffix.lower() in TEXT_SUFFIXES:
                    raise
                skip_reason = "neither UTF-8 text nor a supported format"
        skipped_names[skip_reason].append(_format_path(relative_path) + ("/" if path.is_dir() else ""))

    summaries = [f"({reason}): {_format_names(names)}" for reason, names in skipped_names.items()]
    if not has_documents:
        raise InputError(". Skipped ".join([f"{directory} contains no readable documents", *summaries]))
    for summary in summaries:
        print(f"Skipped in {_format_path(directory)} {summary}", file=sys.stderr)


def _format_names(names: list[str]) -> str:
    unlisted_count = len(names) - MAX_LISTED_PATHS
    return ", ".join(names[:MAX_LISTED_PATHS]) + (f" and {unlisted_count:,} more" if unlisted_count > 0 else "")


def _load_file(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in FORMAT_MODULES:
        return _convert_file(path, FORMAT_MODULES[suffix])
    for suffixes, description in UNSUPPORTED_FORMATS.items():
        if suffix in suffixes:
            raise UnsupportedFormatError(f"{path} is {description}")
    text = read_text(path, MAX_CHARACTERS)
    for signature, description in TEXT_SIGNATURES.items():
        if text.startswith(signature):
            raise UnsupportedFormatError(f"{'standard input' if str(path) == '-' else path} is {description}")
    return text


def _convert_file(path: Path, module_name: str) -> str:
    if not (content := path.read_bytes()):
        raise EmptyFileError(f"{path} is empty")
    try:
        module = import_module(f"longreach.data.document_formats.{module_name}")
    except ImportError as error:
        raise InputError(f"{path} needs the documents extra: pip install '.[documents]'") from error
    try:
        text = module.convert_to_text(content, _format_path(path), MAX_CHARACTERS).strip()
    except InputError:
        raise
    except Exception as error:  # each library has its own exception types
        raise InputError(
            f"{path} is damaged, encrypted, or not a {path.suffix} file ({type(error).__name__})"
        ) from error
    if not text:
        raise EmptyFileError(f"{path} has no text: if it is scanned, run OCR on it first")
    return text
