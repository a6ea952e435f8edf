import json

import datasets
import pytest

from longreach.common.errors import InputError
from longreach.data.cases import read_cases
from longreach.data.rows import read_corpus, read_rows

ROWS = [
    {"instruction": "Who signed?", "context": 'Zoë did; "gladly",\nin May.', "response": "007"},
    {"instruction": "When?", "context": "", "response": "2020-01-02"},
]
CSV = 'instruction,context,response\nWho signed?,"Zoë did; ""gladly"",\nin May.",007\nWhen?,,2020-01-02\n'
FILES = {
    "rows.jsonl": "\n".join(map(json.dumps, ROWS)),
    "lines.json": "\n\n".join(map(json.dumps, ROWS)),
    "rows.json": json.dumps(ROWS, indent=2),
    "rows.csv": CSV,
    "excel.CSV": "Instruction;CONTEXT ;Response\n\n"
    'Who signed?;"Zoë did; ""gladly"",\nin May.";007\nWhen?;;2020-01-02\n;;',
}


def cases(path, **columns):
    return read_cases([str(path)], "train", columns)


def check(found):
    assert [(case.request, case.document, case.response) for case in found] == [tuple(row.values()) for row in ROWS]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_format_gives_the_same_cases(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    check(cases(tmp_path / name))


def test_parquet(tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "rows.parquet")
    check(cases(tmp_path / "rows.parquet"))


def test_named_columns_messages_and_answers(tmp_path):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    rows = [
        {"Prompt": "Hi", "instruction": "not this", "response": "Ho"},
        {"messages": [*turns, {"role": "assistant", "content": "Ho"}]},
        {"prompt": "When?", "context": "In 1973.", "answers": {"text": ["1973", "in 1973"], "answer_start": [3, 0]}},
        {"prompt": "How many?", "answer": 0},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    named, conversation, squad, number = cases(tmp_path / "rows.json", instruction="PROMPT")
    assert (named.request, named.response) == ("Hi", "Ho")
    assert (conversation.messages, conversation.response) == (turns, "Ho")
    assert (squad.answers, number.answers) == ([["1973", "in 1973"]], [["0"]])
    with pytest.raises(ValueError, match="no row has a column 'body'"):
        cases(tmp_path / "rows.json", instruction="prompt", context="body")


@pytest.mark.parametrize(
    "row",
    [
        "{",
        "[]",
        '{"response": "r"}',
        '{"instruction": ["i"]}',
        '{"instruction": "i", "Instruction": "j"}',
        '{"instruction": "a\\u0000b"}',
        '{"instruction": "\\ud800"}',
        '{"question": "q", "answers": [""]}',
        '{"messages": "hello"}',
        '{"messages": [{"role": "assistant", "content": "c"}]}',
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row):
    (tmp_path / "data.jsonl").write_text(f"{json.dumps(ROWS[0])}\n\n{row}\n")
    with pytest.raises(ValueError, match=r"data\.jsonl, line 3: "):
        cases(tmp_path / "data.jsonl")


@pytest.mark.parametrize("row", ["one,two", "1,2,3,4", 'a,"b,c'])
def test_a_bad_csv_row_is_named_by_its_line(tmp_path, row):
    (tmp_path / "data.csv").write_text(CSV + row, encoding="utf-8")
    with pytest.raises(ValueError, match=r"data\.csv, line 5: "):
        cases(tmp_path / "data.csv")


@pytest.mark.parametrize("name", ["data.parquet", "data.xlsx"])
def test_an_unreadable_file_is_named(tmp_path, name):
    (tmp_path / name).write_text("instruction")
    with pytest.raises(ValueError, match=name):
        cases(tmp_path / name)


def test_a_line_of_spaces_ends_a_paragraph(tmp_path):
    (path := tmp_path / "text.txt").write_text("One.\nTwo. \n  \n  Three.\n   \n")
    assert [row.values["text"] for row in read_rows(str(path))] == ["One.\nTwo.", "  Three."]


def test_a_separator_line_is_not_the_header(tmp_path):
    (path := tmp_path / "rows.csv").write_text("sep=;\ninstruction;response\nHello, you;Hi\n")
    assert list(read_rows(str(path))) == [(f"{path}, line 3", {"instruction": "Hello, you", "response": "Hi"})]


def read(tmp_path, name, content, **columns):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return cases(tmp_path / name, **columns)


SEMICOLONS = 'instruction;context;response\nWho signed?;"Zoë did; ""gladly"",\nin May.";007\nWhen?;;2020-01-02\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.ndjson", FILES["rows.jsonl"]),
        ("wrapped.json", json.dumps({"version": 2, "data": ROWS}, indent=2)),
        ("one-line.json", json.dumps({"contracts": ROWS})),
        ("title.csv", f"Contracts, 2020\n\n{CSV}"),
        ("padded-title.csv", f"All our contracts,,\n{CSV}"),
        ("title-and-semicolons.csv", f"Contracts, 2020\n\n{SEMICOLONS}"),
        ("quoted-separator.csv", f'"sep=;"\n{SEMICOLONS}'),
        ("spaced.csv", CSV.replace("n,context,", "n, context, ").replace('?,"', '?, "').replace(",007", ", 007")),
        ("index.csv", "," + CSV.replace("\nWh", "\n1,Wh")),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_files_as_people_save_them(tmp_path, name, content):
    check(read(tmp_path, name, content))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Greet.", "input": "", "output": "Hi", "text": "Task: Greet.\nReply: Hi"}, ("", "Hi")),
        ({"instruction": "Greet.", "input": "Ann", "output": "Hi", "text": "Greet.\nAnn\nHi"}, ("Ann", "Hi")),
        ({"instruction": "Greet.", "text": "Hi is a word.", "output": "Hi"}, ("Hi is a word.", "Hi")),
        ({"question": "Which?", "document": "The red one.", "answer": "red"}, ("The red one.", "red")),
        ({"instruction": "Greet.", "context": float("nan"), "response": float("nan")}, ("", "")),
        ({"instruction": "Greet.", "response": "Hi", "title": "A note on how to greet.", "kind": "chat"}, ("", "Hi")),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]}, ("", "Ho")),
        ({"messages": [{"role": "User", "content": "Hi"}, {"role": "Assistant", "content": "Ho"}]}, ("", "Ho")),
    ],
)
def test_each_part_of_a_row_is_found(tmp_path, row, expected):
    (case,) = read(tmp_path, "row.jsonl", row)
    assert (case.document, case.response) == expected


def test_indentation_stays(tmp_path):
    (case,) = read(tmp_path, "code.csv", "instruction,context,response\nMend it,  a = 1,  a = 2\n")
    assert (case.document, case.response) == ("  a = 1", "  a = 2")


def test_text_that_would_go_unused_is_refused_by_name(tmp_path):
    row = {"question": "Which?", "Story": "It was the red one.", "answer": "red"}
    with pytest.raises(ValueError, match="line 1: the text in story would go unused"):
        read(tmp_path, "row.jsonl", row)
    assert read(tmp_path, "row.jsonl", row, context="story")[0].document == row["Story"]
    assert read(tmp_path, "row.jsonl", row, ignore="notes,story")[0].document == ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"question": "Which?", "answers": "{'text': array(['red'], dtype=object)}"}, "column of answers"),
        ({"question": "Which?", "answers": "['red', 'the red one']"}, "column of answers"),
        ({"messages": [{"role": "narrator", "content": "Hi"}]}, "the role 'narrator'"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "no content, only role, text"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_what_would_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "row.jsonl", content)


def test_a_corpus_skips_nothing_without_a_word(tmp_path, capsys):
    for name, text in {"a.txt": "One", "B.TXT": "Two", "c.md": "Three", "d.ndjson": '{"text": "Four"}'}.items():
        (tmp_path / name).write_text(text)
    assert read_corpus([str(tmp_path), str(tmp_path / "d.ndjson")]) == ["Two", "One", "Four"]
    assert "2 of another kind, such as c.md" in capsys.readouterr().err
    (tmp_path / "e.jsonl").write_text('{"text": "Five"}\n{"text": ""}\n{"body": "Six"}')
    with pytest.raises(ValueError, match="line 3 has no column 'text', only body"):
        read_corpus([str(tmp_path / "e.jsonl")])
