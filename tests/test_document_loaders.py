"""Files and directories as `--document` loads them: labels, skipped files, rejected formats and limits."""

import io
import os
import re
import subprocess
import sys

import pytest
from document_samples import write_docx, write_pdf
from samples import FACT, QUESTION, chat, run, story

from longreach.common.errors import InputError
from longreach.data import document_loaders
from longreach.data.document_loaders import read_documents
from longreach.serve.engine import Engine

WRITERS = {
    "a.pdf": write_pdf,
    "b.DOCX": lambda path, text: write_docx(path, f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"),
    "c.html": lambda path, text: path.write_text(f"<script>alert(1)</script><p>{text}</p>"),
    "d.md": lambda path, text: path.write_text(text),
}


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def load_labels(*sources):
    return re.findall(r"^# Document: (.*)", read_documents(list(map(str, sources))), re.MULTILINE)


@pytest.mark.parametrize("name", WRITERS)
def test_single_file_has_no_label(tmp_path, name):
    WRITERS[name](tmp_path / name, FACT)
    assert read_documents([str(tmp_path / name)]) == FACT


def test_labels_omit_path_to_directory(tmp_path):
    (inner := tmp_path / "private/notes").mkdir(parents=True)
    for name, write in WRITERS.items():
        write(inner / name, f"This is {name}")
    (inner / "photo.png").write_bytes(b"\x89PNG")
    expected = [f"# Document: notes/{name}\n\nThis is {name}" for name in WRITERS]
    assert read_documents([str(inner.parent)]) == "\n\n".join(expected)


@pytest.mark.parametrize("suffix", ["", "/report.txt"])
def test_equal_names_get_distinct_labels(tmp_path, suffix):
    write_files(tmp_path, {"2023/report.txt": "a", "2024/report.txt": "b", "other/notes.txt": "c"})
    labels = load_labels(f"{tmp_path}/2023{suffix}", f"{tmp_path}/2024{suffix}", tmp_path / "other")
    assert labels == ["2023/report.txt", "2024/report.txt", "notes.txt"]


def test_directory_includes_source_code_and_lists_skipped_files(tmp_path, capsys):
    included = {"Makefile": "all:", "main.py": "pass", "src/lib.rs": "fn f() {}"}
    skipped = {
        ".env": "TOKEN=1",
        ".gitignore": "private.json\n",
        "blank.html": "<div id=app></div>",
        "blank.txt": " \n",
        "credentials.json": "{}",
        "empty.pdf": "",
        "letter.rtf": "{\\rtf1 text}",
        "node_modules/index.js": "1",
        "private.json": "{}",
        "program": b"\x7fELF\0",
        "server.pem": "key",
    }
    write_files(tmp_path, included | skipped)
    assert load_labels(tmp_path) == list(included)
    assert capsys.readouterr().err.replace(f"Skipped in {tmp_path} ", "").splitlines() == [
        "(hidden): .env, .gitignore",
        "(empty): blank.html, blank.txt, empty.pdf",
        "(may contain credentials): credentials.json, server.pem",
        "(neither UTF-8 text nor a supported format): letter.rtf, program",
        "(generated): node_modules/",
        "(ignored by git): private.json",
    ]


@pytest.mark.parametrize("subdirectory", ["", "src"])
@pytest.mark.parametrize(
    "patterns",
    ["*.log\n!keep.log\n/a.py\n", "build/\nsrc/**/b.py\n", "*\n!*/\n!*.py\n", "src/*\n!src/a.py\n", "\ufeffa.py\r\n"],
)
def test_included_files_match_git(tmp_path, patterns, subdirectory):
    names = ["a.py", "b.py", "x.log", "keep.log", "local.txt", "excluded.txt"]
    write_files(tmp_path, {f"{parent}{name}": "x" for parent in ("", "src/", "src/build/", "build/") for name in names})
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    ignore_files = {
        ".gitignore": patterns,
        "src/.gitignore": "local.txt\n!x.log\n",
        ".git/info/exclude": "excluded.txt",
    }
    write_files(tmp_path, ignore_files)
    command = ["git", "ls-files", "--others", "--exclude-standard"]
    git_names = subprocess.check_output(command, cwd=tmp_path / subdirectory, text=True).split()
    assert set(load_labels(tmp_path / subdirectory)) == {name for name in git_names if ".gitignore" not in name}


def test_ignored_directory_is_read_if_named(tmp_path):
    write_files(tmp_path, {".gitignore": "data/\n*.log\n", "data/2024/a.txt": "a", "data/b.log": "b"})
    assert load_labels(tmp_path / "data") == ["2024/a.txt"]


def test_links_are_followed_unless_cyclic_broken_or_excluded(tmp_path, capsys):
    write_files(
        tmp_path, {"root/.gitignore": "private/", "root/private/a.txt": "a", "root/z/b.txt": "b", "out/c.txt": "c"}
    )
    links = {"linked": "../out", "loop": ".", "parent": "..", "broken": "missing", "exposed": "private/a.txt", "y": "z"}
    for name, target in links.items():
        (tmp_path / "root" / name).symlink_to(target)
    os.mkfifo(tmp_path / "root/pipe")
    assert load_labels(tmp_path / "root") == ["linked/c.txt", "z/b.txt"]
    message = capsys.readouterr().err
    assert all(name in message for name in ("loop/", "parent/", "broken", "exposed", " y/", "pipe"))


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems reject such names")
@pytest.mark.parametrize("name", WRITERS)
def test_latin_1_file_name_is_escaped(tmp_path, name):
    WRITERS[name](tmp_path / os.fsdecode(b"caf\xe9-" + name.encode()), FACT)
    assert read_documents([str(tmp_path)]) == f"# Document: caf\\xe9-{name}\n\n{FACT}"


def test_directory_without_documents_is_rejected(tmp_path):
    write_files(tmp_path, {"blank.txt": "\n"})
    with pytest.raises(InputError, match=r"contains no readable documents. Skipped \(empty\): blank.txt"):
        read_documents([str(tmp_path)])


def test_text_file_in_another_encoding_aborts_directory(tmp_path):
    write_files(tmp_path, {"a.txt": "text", "b.txt": b"caf\xe9"})
    with pytest.raises(InputError, match=r"b\.txt .* UTF-8"):
        read_documents([str(tmp_path)])


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.rtf", "{\\rtf1 text}", "Rich Text Format"),
        ("a.txt", "{\\rtf1 text}", "Rich Text Format"),
        ("a.download", "%PDF-1.4", "a PDF"),
        ("a.DOC", b"\xd0\xcf", "Word 97-2003"),
        ("a.xls", b"\xd0\xcf", "Excel"),
        ("a.odt", b"PK\3\4", "OpenDocument"),
        *((f"a.{suffix}", b"PK\3\4", f"damaged.*{suffix}") for suffix in ("docx", "xlsx", "pptx", "epub", "pdf")),
    ],
)
def test_unreadable_file_is_rejected_with_its_format(tmp_path, name, content, expected_message):
    write_files(tmp_path, {name: content})
    with pytest.raises(InputError, match=f"{name} is .*{expected_message}"):
        read_documents([str(tmp_path / name)])


@pytest.mark.parametrize("name", WRITERS)
def test_character_limit_applies_to_each_format(tmp_path, name, monkeypatch):
    monkeypatch.setattr(document_loaders, "MAX_CHARACTERS", 20)
    WRITERS[name](tmp_path / name, FACT)
    with pytest.raises(InputError, match=f"{name}.* over the limit of 20 characters"):
        read_documents([str(tmp_path / name)])


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "longreach.data.document_formats.pdf", raising=False)
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    write_pdf(tmp_path / "a.pdf", FACT)
    with pytest.raises(InputError, match=r"a\.pdf needs the documents extra"):
        read_documents([str(tmp_path / "a.pdf")])


def test_chat_prefills_documents_once(grouped_folder, model, tokenizer, tmp_path, monkeypatch, capsys):
    (tmp_path / "story.txt").write_text(text := story(30), encoding="utf-8")
    write_pdf(tmp_path / "note.pdf", "Call at noon.")
    outcomes, reply = [], Engine.reply
    monkeypatch.setattr(Engine, "reply", lambda *given: outcomes.append(reply(*given)) or outcomes[-1])
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTION}\n\nWhy?\n"))
    documents = ["--document", tmp_path / "story.txt", "--document", tmp_path / "note.pdf"]
    assert run("chat", grouped_folder, *documents, "--no-sample", "--max-new-tokens", 4) == 0

    turns = [f"# Document: story.txt\n\n{text}\n\n# Document: note.pdf\n\nCall at noon.\n\n{QUESTION}"]
    for _ in range(2):
        ids = chat(tokenizer, *turns)
        reply_ids = model.generate(ids, do_sample=False, max_new_tokens=4)[0, ids.shape[1] :]
        turns += [tokenizer.decode(reply_ids).rstrip("\ufffd"), "Why?"]  # half a character is not shown
    assert capsys.readouterr().out == f"{turns[1]}\n{turns[3]}\n"
    assert [outcome.cached_tokens > 0.85 * outcome.prompt_tokens for outcome in outcomes] == [False, True, True]
