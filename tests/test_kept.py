"""Floors on what the model is given word for word. The prompts are model-written, and their people are made up."""

import re
from random import Random

import pytest
from samples import EXCERPT, chat, story

from longreach.data.library import split_sentences

TEXT = story(30)
TABLE = "| Tool | Left | Cost |\n" + "\n".join(f"| awl {n} | {3 * n} | {500 - n} |" for n in range(90))


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


CONVERSATIONS = {
    "a rule before the text": [user(f"Keep every name secret.\n\n{TEXT}\n\nWho came to see Holmes?")],
    "a rule after the text": [user(f"{TEXT}\n\nUse no more than five words.\n\nWho came to see Holmes?")],
    "a later correction": [user(f"The fee is 40 pounds.\n\n{TEXT}\n\nThat sum has risen to 55.\n\nWhat is the fee?")],
    "a table's header": [user(f"{TABLE}\n\nWhat does awl 61 cost?")],
    "an early turn": [user("Reply in Welsh."), *[assistant(TEXT[:900]), user("Go on.")] * 6],
    "a tool's result": [user("Why did it fail?"), {"role": "tool", "content": f"{TEXT}\nError: disk full"}],
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_by_default_every_token_has_its_position_in_order(model, tokenizer, name):
    ids = tokenizer.apply_chat_template(CONVERSATIONS[name], add_generation_prompt=True, return_tensors="pt").input_ids
    plan = model.group(ids)
    assert plan.skimmed.sum() > 0.9 * ids.shape[1]
    assert plan.starts.all()
    assert plan.inputs_embeds[plan.token_index >= 0].equal(model.model.embed_tokens(ids[0]))


@pytest.mark.parametrize(("ratio", "marks", "floor"), [("auto", "focused", 26), (4, "kept", 29), (8, "kept", 28)])
def test_a_sentence_is_found_from_three_of_its_words(model, tokenizer, ratio, marks, floor):
    random, text, found = Random(0), EXCERPT[:9000], 0
    for sentence in random.sample([each for each in split_sentences(text) if 12 < len(each.split()) < 35], 30):
        words = random.sample(sorted(re.findall(r"\w+", sentence), key=len)[-5:], 3)
        ids = chat(tokenizer, f"{text}\n\nWhat about {' and '.join(words)}?")
        plan = model.group(ids, group_ratio=ratio)
        given = plan.focused if marks == "focused" else ~plan.folded
        found += " ".join(sentence.split()[3:7]) in tokenizer.decode(ids[given])
    assert found >= floor
