"""Writes the model card that goes to the Hub."""

import hashlib
from collections.abc import Iterator
from typing import Any

from huggingface_hub import ModelCardData

from longreach.convert.hub.provenance import LICENCE_FIELDS, last_part
from longreach.data.scores import show_figure
from longreach.store.families import CONCEPT, Family

LOAD_CAUSAL_MODEL = """from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{repo}", trust_remote_code=True)
# float32 is the fast dtype on most CPUs. On a GPU, leave it out.
model = AutoModelForCausalLM.from_pretrained("{repo}", trust_remote_code=True, dtype="float32")
"""
CHAT = """messages = [{{"role": "user", "content": "Put a long document here.\\n\\nWhat does it ask for?"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False, return_tensors="pt")
"""
PLAIN = """inputs = tokenizer("It was a dark night, and", return_tensors="pt")
"""
GENERATE = """output = model.generate(**inputs, max_new_tokens=40)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
"""
LOAD_CONCEPT_MODEL = """from transformers import AutoModel

model = AutoModel.from_pretrained("{repo}", trust_remote_code=True, dtype="float32")
"""
CONTINUE = """print(model.generate("Once upon a time, there was a little dog.", num_generated_concepts=4))
"""
ROUND_TRIP = """print(model.decode(model.encode(["Once upon a time, there was a little dog."])))
"""


def model_card(repo: str, family: Family, fields: dict[str, Any], has_chat_template: bool, results: list[Any]) -> str:
    """`fields` is the config, and `results` are reports of `longreach eval`."""
    facts = fields.get("provenance") or {}
    writes = family is not CONCEPT or fields.get("predictor_type") is not None
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation" if writes else "feature-extraction",
        tags=["longreach", family.tag, "custom_code"],
        **{key: facts[key] for key in ("base_model", *LICENCE_FIELDS) if key in facts},
    )
    if family is CONCEPT:
        snippet = LOAD_CONCEPT_MODEL + (CONTINUE if writes else ROUND_TRIP)
    else:
        snippet = LOAD_CAUSAL_MODEL + (CHAT if has_chat_template else PLAIN) + GENERATE
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {repo.rpartition('/')[2]}",
        f"{family.about} It was made with longreach, and needs only torch and transformers.",
        f"```python\n{snippet.format(repo=repo)}```",
    ]
    if encoder := (fields.get("group_encoder") or {}).get("source"):
        parts.append(f"It matches passages to a request with a copy of `{encoder}`, under that model's own licence.")
    if training := facts.get("training"):
        parts += ["## Training", _table(("Setting", "Value"), [(key, str(value)) for key, value in training.items()])]
    if rows := [row for report in results for row in _result_rows(report, [])]:
        parts += ["## Evaluation", "Brackets hold 95% intervals.", _table(("Case", "Figures"), rows)]
    text = "\n\n".join(parts)
    return f"{text}\n\n{_seal(text)}\n"


def _seal(text: str) -> str:
    return f"<!-- A later push keeps this card if it is edited. {hashlib.sha256(text.encode()).hexdigest()} -->"


def is_unedited(card: str) -> bool:
    """Whether `model_card` wrote it, and nobody has changed it since."""
    text, _, seal = card.rstrip().rpartition("\n\n")
    return seal == _seal(text)


def _result_rows(report: Any, path: list[str]) -> Iterator[tuple[str, str]]:
    """A row for each object that holds figures. Text, such as a user's samples, is left out."""
    if isinstance(report, list):
        yield from (row for item in report for row in _result_rows(item, path))
    elif isinstance(report, dict):
        is_figure = {name: isinstance(value, int | float) or _is_estimate(value) for name, value in report.items()}
        if any(is_figure.values()):
            yield (
                " / ".join(path),
                ", ".join(f"{name} {show_figure(report[name])}" for name in report if is_figure[name]),
            )
        for name in (name for name in report if not is_figure[name]):
            yield from _result_rows(report[name], [*path, last_part(name)])


def _is_estimate(value: Any) -> bool:
    return isinstance(value, dict) and set(value) == {"value", "low", "high"}


def _table(header: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    def cell(text: str) -> str:
        """As code, so that a name stays text."""
        return "`" + " ".join(text.replace("`", "'").replace("|", "\\|").split()) + "`" if text else ""

    lines = [header, ("---", "---"), *(tuple(map(cell, row)) for row in rows)]
    return "\n".join(f"| {left} | {right} |" for left, right in lines)
