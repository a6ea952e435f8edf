"""What every model folder promises. It runs as a script, without this package, under each supported transformers."""

import json
import pickle
import sys

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, DynamicCache


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)


def reloaded(model, auto_class, name):
    pickle.loads(pickle.dumps(model))
    model.save_pretrained(name)
    return auto_class.from_pretrained(name, trust_remote_code=True)


def check_causal_model(folder, name, text):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, padding_side="left")
    options = {"max_new_tokens": 6, "do_sample": False} | ({"group_ratio": 4} if hasattr(model, "group") else {})
    ids = tokenizer(text, return_tensors="pt").input_ids
    close(model(ids[:, :20]).logits, model(ids[:, :40]).logits[:, :20])

    def reply(model, texts, **more):
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return model.generate(**inputs, **options, **more)[0, inputs.input_ids.shape[1] :].tolist()

    expected = reply(model, [text])
    assert reply(model, [text], use_cache=False) == expected
    assert reply(model, [text], cache_implementation="static") == expected
    assert reply(model, [text, f"It rained all day. {text}"]) == expected
    assert reply(reloaded(model, AutoModelForCausalLM, name), [text]) == expected
    if hasattr(model, "group"):
        check_skim(model, tokenizer, text)
    return expected


def check_skim(model, tokenizer, text):
    """The default reading of a long prompt, under each way of searching, and from another prompt's cache."""
    ids, other = (tokenizer(each, return_tensors="pt").input_ids for each in (f"{text}\n\n{text}", f"{text} Why?"))
    assert model.group(ids).focused.any()

    def reply(**more):
        return model.generate(ids, max_new_tokens=6, do_sample=False, **more).tolist()

    expected, cache = reply(use_cache=False), DynamicCache(config=model.config)
    for more in ({}, {"cache_implementation": "static"}, {"prefill_chunk_size": 64}, {"assistant_model": model}):
        assert reply(**more) == expected, more
    for ratio in (1, 4, "auto"):
        model.generate(other, max_new_tokens=2, past_key_values=cache, group_ratio=ratio)
        assert reply(past_key_values=cache) == reply(past_key_values=cache, prompt_lookup_num_tokens=3) == expected
        for more in ({}, {"prompt_lookup_num_tokens": 3}):
            assert reply(past_key_values=cache, group_ratio=1, **more) == reply(group_ratio=1)
    assert reply(num_beams=2) == reply(num_beams=2, use_cache=False) == reply(num_beams=2, past_key_values=cache)


def check_concept_model(folder, name, text):
    model = AutoModel.from_pretrained(folder, trust_remote_code=True)
    sentences = model.split_into_concepts(text)[:6]
    concepts = model.encode(sentences)[None]
    assert model.decode(concepts[0]) == sentences
    predicted, cache = model(concepts), sys.modules[type(model).__module__].ConceptCache()
    close(torch.cat([model(part, cache=cache) for part in concepts.split(2, 1)], 1), predicted)
    close(model(concepts.roll(2, 1), torch.tensor([[0, 0, 1, 1, 1, 1]]))[:, 2:], predicted[:, :4])
    close(reloaded(model, AutoModel, name)(concepts), predicted)
    return model.generate(text, 2, stop=False).removeprefix(text)


with torch.no_grad():
    text, folders = json.loads(sys.argv[1])
    checks = {name: check_concept_model if name == "lcm" else check_causal_model for name in folders}
    print(json.dumps({name: check(folders[name], name, text) for name, check in checks.items()}))
