import json
import sys
from random import Random

import pytest
import regex
import torch
from samples import EXCERPT, run_python, tiny_lcm, train_tokenizer
from transformers import M2M100Config, M2M100ForConditionalGeneration
from transformers.modeling_outputs import BaseModelOutput

from longreach import modeling_lcm
from longreach.common.sentences import split_by_rules
from longreach.configuration_lcm import LCMConfig
from longreach.modeling_lcm import END_OF_TEXT, PREDICTORS, ConceptCache, LCMModel


@pytest.fixture(scope="module", params=PREDICTORS)
def lcm(request):
    return tiny_lcm(request.param).requires_grad_(False)


@pytest.fixture
def concepts():
    return torch.randn(2, 6, 400, generator=torch.Generator().manual_seed(1))


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_the_default_config_is_the_references():
    config = LCMConfig()
    sizes = config.concept_size, config.hidden_size, config.num_hidden_layers, config.num_attention_heads
    assert sizes == (1024, 512, 3, 8)
    assert LCMModel(config)(torch.randn(1, 2, 1024)).shape == (1, 2, 1024)


def test_it_is_causal(lcm, concepts):
    assert_close(lcm(concepts[:, :3]), lcm(concepts)[:, :3])


def test_it_knows_order(concepts):
    model = tiny_lcm(num_hidden_layers=1)  # deeper layers could tell it from the causal mask alone
    assert not torch.allclose(model(concepts[:, [4, 3, 2, 1, 0, 5]])[:, -1], model(concepts)[:, -1], atol=1e-3)


def test_cached_equals_uncached(lcm, concepts):
    cache = ConceptCache()
    steps = [lcm(part, cache=cache) for part in concepts.split([3, 1, 2], 1)]
    assert_close(torch.cat(steps, 1), lcm(concepts))
    assert_close(lcm(concepts, last_only=True), steps[-1][:, -1:])


@pytest.mark.parametrize("real", [slice(0, 4), slice(2, 6)])
def test_a_padded_row_equals_itself_alone(lcm, concepts, real):
    mask = torch.ones(2, 6)
    mask[0], mask[0, real] = 0, 1
    padded = concepts.masked_fill(mask[..., None] == 0, torch.nan)
    assert_close(lcm(padded, mask)[0, real], lcm(concepts[:1, real])[0])


@pytest.mark.parametrize("name", PREDICTORS)
def test_each_predictor_learns_a_story_by_heart(name):
    model, story = (
        tiny_lcm(name, dropout=0.0, guidance_scale=1.0),
        ["One.", "Two more.", "Three came.", "Four left us."],
    )
    vectors = model.encode(story)
    model.fit(vectors.repeat(20, 1))
    optimizer = torch.optim.Adam(model.predictor.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 200)  # so that diffusion's noise settles
    for _ in range(200):
        model.loss(vectors.expand(16, -1, -1), torch.ones(16, 4), [story] * 16).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert torch.cdist(model(vectors[None, :-1])[0], vectors).argmin(1).tolist() == [1, 2, 3]


def test_the_normaliser_is_the_median_and_interquartile_range():
    model, sample = tiny_lcm(), torch.tensor([1.0, 2, 3, 4, 100])[:, None].repeat(1, 400)
    sample[:, 1] = 7
    model.fit(sample)
    assert model.normaliser(sample)[:, :2].T.tolist() == [[-1, -0.5, 0, 0.5, 48.5], [0] * 5]


def test_generate_equals_a_loop_without_a_cache_and_encodes_each_sentence_once(monkeypatch):
    monkeypatch.setattr(modeling_lcm, "ATTEMPTS", 1)
    model, text = tiny_lcm(), "  It rained.\nTom ran home. "
    sentences = model.split_into_concepts(text)
    for _ in range(3):
        sentences += model.split_to_fit(model.decode(model(model.encode(sentences)[None])[:, -1])[0])
    encoded, encode = [], model.codec.encode
    monkeypatch.setattr(model.codec, "encode", lambda ids: encoded.extend(ids) or encode(ids))
    assert model.generate(text, 3, stop=False) == text + " ".join(sentences[2:])
    assert len(encoded) == len(sentences) + 1  # and the end of the text


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (["Night fell.", END_OF_TEXT, "Too late."], " Night fell."),
        (["Night fell.", *["Tom ran."] * modeling_lcm.ATTEMPTS, "Too late."], " Night fell."),
        (["Night fell.", "Tom ran.", "We hid!", END_OF_TEXT], " Night fell. We hid!"),
        (
            ["We hid in the old barn.", "So we hid in the old mill!", "Tom ran off.", END_OF_TEXT],
            " We hid in the old barn.",
        ),
        ([END_OF_TEXT, "Night fell.", END_OF_TEXT], " Night fell."),
    ],
)
def test_it_tries_again_after_a_repeat_and_stops_at_the_end(monkeypatch, script, expected):
    model, sentences = tiny_lcm(), iter(script)
    monkeypatch.setattr(model, "decode", lambda *_: [next(sentences)])
    assert model.generate("Tom ran.", 10) == "Tom ran." + expected


def test_a_saved_model_loads_without_the_package(small_tokenizer, tmp_path):
    model = tiny_lcm("two-tower", vocab_size=400)
    model.codec.tokenizer = small_tokenizer
    model.fit(model.encode(model.split_into_concepts(EXCERPT[:900])))
    model.save_pretrained(tmp_path / "first")
    code = """
import json, pickle, transformers
transformers.AutoModel.from_pretrained("first", trust_remote_code=True).save_pretrained("second")
model = transformers.AutoModel.from_pretrained("second", trust_remote_code=True)
print(json.dumps(model.generate("I had called upon my friend.", 2)))
"""
    assert json.loads(run_python(tmp_path, code)) == model.generate("I had called upon my friend.", 2)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. Holmes met J. Wilson at 3.30 p.m. in town.", "So did I.", "Why?"],
        ['"Stop!" cried Lily.', '"Can you come?"', "Her mum smiled."],
        ["It costs $4.50, i.e. Too much.", "Wait... what?"],
        ["It is the No. 1 seller.", "He is No. 1.", "See Fig. 2 Left.", "No.", "It is not."],
        ["ეს პირველი წინადადებაა.", "ეს მეორეა!", "მესამე?"],
        ["It weighs approx. 40 (or so) kilos, etc., and more.", "Ask É. Zola at a.example/b?C=1."],
        ["Er sagte: „Geh.“", "Sie ging."],
        ["Привет.", "كيف حالك؟", "你好。", "再见！"],
    ],
)
def test_sentences_are_found(sentences):
    assert [part.strip() for part in split_by_rules(" ".join(sentences)) if part] == sentences


def test_each_of_unicodes_sentence_ends_ends_one():
    for stop in regex.findall(r"\p{Sentence_Terminal}", "".join(map(chr, range(0x20000)))):
        assert list(split_by_rules(f"ሰላም{stop} እሺ")) == [f"ሰላም{stop} ", "እሺ"]


@pytest.mark.parametrize(
    "sentences",
    [["彼は来た。", "「はい。」", "終わり"], ["円周率は３．１４だ．", "次の文．"], ["One\u2029", "Two\x85", "Three"]],
)
def test_sentences_split_without_spaces(sentences):
    assert list(filter(None, split_by_rules("".join(sentences)))) == sentences


def test_a_wrapped_line_runs_on_but_a_paragraph_ends():
    assert tiny_lcm().split_into_concepts("A title\r\n\r\nthe cat\r\nsat.\n") == ["A title", "the cat sat."]


@pytest.mark.parametrize("seed", range(8))
def test_splitting_loses_only_white_space_and_every_piece_comes_back(seed):
    model, random = tiny_lcm(), Random(seed)
    parts = random.choices(["word", " ", ", ", ". ", "\n", "é", "語", "😀", "</s>", "X"], k=random.choice([1, 9, 900]))
    pieces = model.split_into_concepts(text := "".join(parts))
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert model.decode(model.encode(pieces)) == pieces


def test_a_sentence_of_ten_thousand_characters_is_split_but_not_encoded_whole():
    model = tiny_lcm()
    assert "".join(model.split_into_concepts("x" * 10_000)) == "x" * 10_000
    assert model.generate("x" * 10_000, 1).startswith("x" * 10_000)
    with pytest.raises(ValueError, match=r"sentence 1 has 10001 tokens.*split_into_concepts"):
        model.encode(["Fine.", "x" * 10_000])


def test_sat_without_its_package_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "wtpsplit", None)
    with pytest.raises(ValueError, match="pip install"):
        tiny_lcm(splitter="sat").split_into_concepts("Hi")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(" \n", 1), "the text is empty"),
        (lambda model: model.generate("Hi.", -1), "num_generated_concepts"),
        (lambda model: model.generate("Hi.", 2048), "max_position_embeddings is 2048"),
        (lambda model: model.encode("Hi."), "a list of sentences"),
        (lambda model: model.decode(torch.zeros(1, 384)), r"shape \[N, 400\], not \[1, 384\]"),
        (lambda model: model(torch.zeros(1, 2, 384)), r"shape \[B, T, 400\]"),
        (lambda model: model.decode(torch.full((1, 400), torch.nan)), "finite"),
        (lambda _: LCMModel(LCMConfig(concept_size=512)), "concept_size 512 must exceed"),
        (lambda _: LCMConfig(predictor_type="gan"), "predictor_type must be one of"),
        (lambda _: LCMConfig(codec_layers=0), "codec_layers must be a positive"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny_lcm())


def test_nothing_encodes_and_decodes_to_nothing():
    model = tiny_lcm()
    assert model.split_into_concepts("") == model.decode(model.encode([])) == []


@pytest.fixture(scope="module")
def sonar(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("sonar"), train_tokenizer(None, ("eng_Latn", "fra_Latn", "</s>"))
    end, sizes = tokenizer.eos_token_id, {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for name, size in sizes.items() for side in ("encoder", "decoder")}
    ids = {"pad_token_id": 0, "eos_token_id": end, "decoder_start_token_id": end}
    torch.manual_seed(0)
    port = M2M100ForConditionalGeneration(
        M2M100Config(vocab_size=len(tokenizer), d_model=16, init_std=1.0, **ids, **sizes)
    )
    port.eval().save_pretrained(folder / "decoder")
    port.model.encoder.save_pretrained(folder / "encoder")
    tokenizer.save_pretrained(folder / "encoder")
    fields = {"codec_type": "sonar", "sonar_encoder": str(folder / "encoder"), "sonar_decoder": str(folder / "decoder")}
    return port, tokenizer, fields | {"concept_size": 16, "language": "fra_Latn"}


def test_sonar_is_called_as_its_ports_are(sonar, monkeypatch):
    port, tokenizer, fields = sonar
    model, sentences = tiny_lcm("token-loss", **fields), ["I had called upon my friend.", "No."]
    monkeypatch.setattr(model.codec, "max_tokens", 12)
    vectors = model.encode(sentences)
    for sentence, vector, decoded in zip(sentences, vectors, model.decode(vectors), strict=True):
        ids = tokenizer(f"fra_Latn{sentence}</s>", return_tensors="pt").input_ids
        assert_close(vector, port.model.encoder(ids).last_hidden_state[0].mean(0))
        given = BaseModelOutput(vector[None, None])
        written = port.generate(encoder_outputs=given, forced_bos_token_id=int(ids[0, 0]), max_length=12)
        assert decoded == tokenizer.decode(written[0], skip_special_tokens=True)

    model.loss(vectors[None], torch.ones(1, 2), [sentences]).backward()
    assert model.predictor.post_net.weight.grad.any()
    assert not any(name.startswith("codec") for name in model.state_dict())


@pytest.mark.parametrize(
    ("change", "message"), [({"concept_size": 32}, "width 16, not concept_size 32"), ({"language": "fr"}, "FLORES")]
)
def test_sonar_of_another_width_or_an_unknown_language_is_refused(sonar, change, message):
    with pytest.raises(ValueError, match=message):
        tiny_lcm(**sonar[2] | change).encode(["No."])
