import json
from random import Random

import numpy as np
import pytest
import torch
from samples import FACT, QUESTION, STORY, chat, question_rows, run, story, write_encoder, write_rows

from longreach.cli import evaluate, options
from longreach.cli.main import main
from longreach.convert.grouped import load_grouped
from longreach.data.cases import COLUMNS, ask, row_case
from longreach.data.library import Library, answer_clause
from longreach.data.rows import Row
from longreach.data.scores import contains_answer, estimate, has_half_of_answer, word_pair_overlap
from longreach.data.tasks import WORDINGS, Draw
from longreach.evals.grouping.methods import METHODS, Readers, bm25_sentences
from longreach.evals.grouping.tasks import TASKS
from longreach.evals.walsh import recall


@pytest.fixture
def library(tokenizer):
    return Library([row_case(Row("", row), {}) for row in question_rows()], tokenizer)


@pytest.mark.parametrize(
    ("reply", "answer", "is_right"),
    [
        ("It began in October, 1973.", "october 1973", True),
        ("Beatles, I think", "The Beatles", True),
        ("In 1973.", "19", False),
        ("Someone did.", "one", False),
        ("anything", "the", False),
        ("他丢了308分。", "308", True),
    ],
)
def test_contains_answer(reply, answer, is_right):
    assert contains_answer(reply, [answer]) == is_right


def test_word_pair_overlap():
    assert word_pair_overlap("One two, three four", "one two three five six") == pytest.approx(2 * 2 / (3 + 4))


def test_an_interval_is_near_the_normal_one():
    figures = estimate(np.positive, [0, 1] * 200)
    assert list(figures.values()) == pytest.approx([0.5, 0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.005)
    assert estimate(np.divide, [1], [0])["value"] is None


def test_the_command_names_every_task_method_and_part():
    assert set(evaluate.TASKS) == set(TASKS)
    assert tuple(recall.TASKS) == evaluate.RECALL_TASKS
    assert set(evaluate.PLAIN_METHODS + evaluate.RATIO_METHODS) == set(METHODS)
    assert set(options.PARTS) == {*COLUMNS, "ignore"}


def test_no_wording_is_both_trained_on_and_held_out():
    assert not {text for trained, _ in WORDINGS.values() for text in trained} & {
        text for _, held_out in WORDINGS.values() for text in held_out
    }


@pytest.mark.parametrize("name", sorted(set(TASKS) - {"maths", "documents", "count", "table-sum", "table-count"}))
def test_a_case_holds_its_answers(library, tokenizer, name):
    for seed in range(5):
        case = TASKS[name].build(Draw(library, Random(seed), 800, held_out=True))
        assert all(forms[0] in case.document for forms in case.answers)
        assert case.answers or case.evidence
        prompt = case.prompt(tokenizer)
        assert tokenizer.decode(prompt.input_ids[prompt.request_mask]).strip() == case.request
        assert not TASKS[name].tokens or 800 <= prompt.input_ids.shape[1] < 1600


def test_a_long_sentence_is_cut_to_its_answers_clauses():
    filler = "and then there was a very long clause that went on and on and had nothing much to say"
    document = f"It rained. At first and for some days, {filler}, Mr. Roe signed it, {filler}. Fine."
    case = ask("Who signed?", document, answers=[["Mr. Roe"]])
    assert answer_clause(case) == f"{filler.capitalize()}, Mr. Roe signed it."


def test_bm25_finds_the_sentence_within_the_budget(tokenizer):
    selection = bm25_sentences(ask(QUESTION, STORY), tokenizer, room=80)
    assert FACT in selection
    assert 60 < len(tokenizer.encode(selection)) <= 80


@pytest.mark.parametrize("method", ["grouped", "dropped", "truncated", "sparse", "bm25"])
@pytest.mark.parametrize("request_", [QUESTION, "Summarise this."])
def test_baselines_get_as_many_positions(model, tokenizer, method, request_):
    readers, case = Readers(tokenizer, model, model), ask(request_, STORY)
    ids, ratio, _ = METHODS[method].view(readers, case, 3)
    assert 0.7 < model.group(ids, group_ratio=ratio).ids.shape[1] / (readers.ids(case).shape[1] / 3) < 1.01


def test_eval_adds_to_its_folder_and_refuses_other_cases(grouped_folder, tmp_path, capsys):
    data = write_rows(tmp_path / "data.jsonl", question_rows())
    command = ["eval", "grouping", str(grouped_folder), "--data", str(data), "--out", str(tmp_path / "out")]
    command += ["--tasks", "tools", "--tokens", "500", "--timed-cases", "1", "--methods", "none", "grouped@1"]
    assert main([*command, "--cases", "2"]) == 0
    assert main([*command, "grouped@4", "drift", "--cases", "3"]) == 0
    report = json.loads((tmp_path / "out/grouping.json").read_text())["tools-500"]
    assert {figures["cases"] for figures in report.values()} == {3}
    assert report["grouped@1"]["kept_by_loss"]["value"] == 1 != report["grouped@4"]["kept_by_loss"]["value"]
    assert (report["none"]["kept_by_loss"]["value"], report["drift"]["kl_per_token"]["value"]) == (0, 0)
    assert (tmp_path / "out/grouping.png").exists()
    assert main([*command, "--seed", "1"]) == 1
    assert "other cases" in capsys.readouterr().err


def test_a_later_run_adds_the_measure_that_earlier_replies_lack(grouped_folder, tmp_path):
    command = ["eval", "grouping", grouped_folder, "--data", write_rows(tmp_path / "data.jsonl", question_rows())]
    command += ["--tokens", 500, "--cases", 2, "--reply-tokens", 4, "--timed-cases", 0, "--methods", "none"]
    for folder, measure in (("twice", "--no-loss"), ("twice", "--loss-only"), ("once", "--with-loss")):
        assert run(*command, "--out", tmp_path / folder, measure) == 0
    twice, once = (tmp_path / folder / "replies/questions-500/none.json" for folder in ("twice", "once"))
    assert json.loads(twice.read_text()) == json.loads(once.read_text())


def test_a_quote_is_measured_by_stocks_own_loss_of_the_true_sentence(
    grouped_folder, library, stock, tokenizer, tmp_path
):
    data = write_rows(tmp_path / "data.jsonl", question_rows())
    options = ["--tasks", "quote", "summarise", "--loss-only", "--tokens", 500, "--cases", 6, "--reply-tokens", 9]
    options += ["--methods", "stock", "none", "truncated@2", "--timed-cases", 1]
    assert run("eval", "grouping", grouped_folder, "--data", data, "--out", tmp_path / "out", *options) == 0
    report = json.loads((tmp_path / "out/grouping.json").read_text())
    assert "score" not in report["summarise-500"]["truncated@2"]

    cases = [TASKS["quote"].build(Draw(library, Random(f"quote 0 {n}"), 500, True, number=n)) for n in range(6)]
    losses = []
    for case in cases:
        sentence = tokenizer.encode(case.evidence.strip())[:9]
        prompts = (case.prompt(tokenizer, document).input_ids[0].tolist() for document in (None, ""))
        pairs = ((prompt + sentence, [-100] * len(prompt) + sentence) for prompt in prompts)
        losses.append([stock(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() for ids, labels in pairs])
    records = json.loads((tmp_path / "out/replies/quote-500/truncated@2.json").read_text())
    is_late = np.array([case.document.index(case.evidence) > len(case.document) / 2 for case in cases])
    assert 0 < is_late.sum() < 6
    for figure, counted in (("kept_by_loss", slice(None)), ("late_kept_by_loss", is_late)):
        whole, none, cut = np.column_stack([losses, [record["loss"] for record in records]])[counted].mean(0)
        assert report["quote-500"]["truncated@2"][figure]["value"] == pytest.approx((none - cut) / (none - whole), 0.02)


@pytest.mark.parametrize(
    ("reply", "is_right"), [("A full moon came up.", True), ("The sun rose.", False), ("The the the.", False)]
)
def test_half_of_an_answers_content_words(reply, is_right):
    assert has_half_of_answer(reply, ["the full moon rose"]) == is_right


def test_a_count_is_of_what_the_document_holds_and_cases_share_it(library):
    cases = [TASKS["count"].build(Draw(library, Random(0), 800, True, number=n, turns=6)) for n in range(6)]
    assert (len({case.document for case in cases}), len({case.request for case in cases})) == (1, 6)
    for case in cases:
        assert case.document.count(f"sent to {case.request.split()[-1][:-1]}.") == int(case.answers[0][0])


def test_eval_on_documents_gives_generates_replies_and_skips_training_rows(grouped_folder, model, tokenizer, tmp_path):
    questions = [{"question": asked, "answers": ["a tree"]} for asked in (QUESTION, "Who is Jabez Wilson?")]
    rows = [{"document": story(30), "questions": questions}]
    rows += [{"document": STORY, "questions": questions, "split": "train"}]
    command = ["eval", "grouping", str(grouped_folder), "--documents", str(write_rows(tmp_path / "d.jsonl", rows))]
    command += ["--out", str(tmp_path / "out"), "--tasks", "documents", "--methods", "grouped", "--timed-cases", "0"]
    assert main([*command, "--cases", "2", "--per-document", "2", "--reply-tokens", "5"]) == 0
    records = json.loads((tmp_path / "out/replies/documents-7600/grouped.json").read_text())
    prompts = [chat(tokenizer, f"{story(30)}\n\n{asked['question']}") for asked in questions]
    expected = [model.generate(ids, max_new_tokens=5)[0, ids.shape[1] :].tolist() for ids in prompts]
    assert sorted(record["reply_ids"] for record in records) == sorted(expected)
    assert [record["dropped"] for record in records] == [0, 0]
    assert main([*command, "--cases", "3"]) == 1


@pytest.mark.parametrize("change", [{"group_threshold": 0.3}, {"rms_norm_eps": 0.1}, "weights"], ids=str)
def test_a_folder_refuses_another_models_replies(grouped_folder, tmp_path, capsys, change):
    model, tokenizer = load_grouped(str(grouped_folder))
    if change == "weights":
        model.model.layers[1].mlp.up_proj.weight.data[5, 5] += 1
    else:
        model.config.update(change)
    model.save_pretrained(other := tmp_path / "other")
    tokenizer.save_pretrained(other)
    options = ["--data", write_rows(tmp_path / "data.jsonl", question_rows()), "--out", tmp_path / "out", "--cases", 1]
    options += ["--tokens", 100, "--timed-cases", 0, "--reply-tokens", 1, "--methods"]
    assert run("eval", "grouping", grouped_folder, *options, "grouped") == 0
    assert run("eval", "grouping", other, *options, "grouped@2") == 1
    assert "replies of another model" in capsys.readouterr().err


def test_kept_counts_the_rare_answers_that_a_method_gives_word_for_word(grouped_folder, tmp_path, capsys):
    answers = {QUESTION: "under the walnut tree", "Who is common?": "the", "Who is absent?": "Moriarty"}
    questions = [{"question": question, "answers": [answer]} for question, answer in answers.items()]
    rows = write_rows(tmp_path / "rows.jsonl", [{"document": story(30, fact_at=20), "questions": questions}])
    methods = {"grouped@8": 1, "bm25@8": 1, "truncated@8": 0, "retrieval@1.01": 1, "retrieval@100": 0}
    retriever = ["--retriever", write_encoder(tmp_path / "encoder")]
    assert run("eval", "kept", grouped_folder, "--documents", rows, "--methods", *methods, *retriever) == 0
    printed = [line.split()[:5] for line in capsys.readouterr().out.splitlines()]
    assert printed == [[method, "cases", "1", "kept", str(share)] for method, share in methods.items()]


@pytest.mark.parametrize("seed", range(5))
def test_table_answers_follow_from_the_table(library, seed):
    def build_case(operation):
        case = TASKS[f"table-{operation}"].build(Draw(library, Random(seed), 200, held_out=True))
        rows = [line.strip("| ").split(" | ") for line in case.document.rpartition("Pounds |\n")[2].splitlines()]
        return case.answers[0][0], rows, [int(amount) for _, port, amount in rows if port in case.request]

    answer, _, amounts = build_case("sum")
    assert int(answer) == sum(amounts)
    answer, _, amounts = build_case("count")
    assert int(answer) == len(amounts)
    answer, rows, _ = build_case("duplicate")
    assert [row[0] for row in rows if rows.count(row) > 1] == [answer, answer]
