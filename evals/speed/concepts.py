"""Times a concept model beside the plain ways of using its own parts."""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from longreach.common.errors import InputError
from longreach.convert.export import export
from longreach.evals.speed.race import LONGREACH, Figures, Run, race, race_commands
from longreach.modeling_lcm import LCMModel
from longreach.train.lcm.concepts import pad_concepts

GIVEN, WRITTEN = 64, 32
CORPUS_DOCUMENTS = 32
REFERENCE_BATCH = 5  # sentences: the default of SONAR's pipelines, which LCM-torch keeps
PLAIN_SCRIPT = """
import sys
from transformers import AutoModel
folder, text, concepts, device = sys.argv[1:]
print(AutoModel.from_pretrained(folder, trust_remote_code=True).to(device).generate(text, int(concepts)))
"""


@torch.inference_mode()
def time_concepts(model: LCMModel, documents: list[str], rounds: int) -> dict[str, Figures]:
    stories = [model.split_into_concepts(document)[:GIVEN] for document in documents[:CORPUS_DOCUMENTS]]
    sentences = [sentence for story in stories for sentence in story]
    if len(sentences) < GIVEN:
        raise InputError(f"the data has {len(sentences)} sentences, but the benchmark starts from {GIVEN}")
    text, concepts = "\n\n".join(sentences[:GIVEN]), model.encode(sentences)
    rows = concepts.split(list(map(len, stories)))

    def rereading_all(size: int) -> None:
        """As styalai/LCM-torch generates: each step encodes the history and decodes every position, in batches."""
        history = model.split_into_concepts(text)
        for _ in range(WRITTEN):
            read = torch.cat([model.encode(history[start : start + size]) for start in range(0, len(history), size)])
            written = [model.decode(batch) for batch in model(read[None])[0].split(size)]
            history.append([*model.split_to_fit(written[-1][-1]), ""][0])

    def predict_each() -> None:
        for row in rows:
            for stop in range(1, len(row) + 1):
                model(row[None, :stop], last_only=True)

    writing, write = f"{WRITTEN} concepts after {GIVEN}", partial(model.generate, text, WRITTEN, stop=False)
    pairs: dict[str, tuple[Run, Run]] = {
        writing: (write, partial(rereading_all, REFERENCE_BATCH)),
        f"{writing}, beside one batch": (write, partial(rereading_all, GIVEN + WRITTEN)),
        "encoding": (partial(model.encode, sentences), lambda: [model.encode([sentence]) for sentence in sentences]),
        "prediction": (lambda: model(**pad_concepts(rows)), predict_each),
        "decoding": (partial(model.decode, concepts), lambda: [model.decode(concept[None]) for concept in concepts]),
    }
    return {name: race(*pair, rounds, model.device) for name, pair in pairs.items()}


def time_concept_command(source: str, text: str, device: torch.device, rounds: int) -> dict[str, Figures]:
    """From start to exit, beside a script that loads the exported folder."""
    with TemporaryDirectory() as scratch:
        export(source, folder := Path(scratch, "model"), "float32")
        command = [*LONGREACH, "generate", folder, f"--instruction={text}", "--concepts", WRITTEN, "--device", device]
        script = [sys.executable, "-c", PLAIN_SCRIPT, folder, text, WRITTEN, device]
        return {"command": race_commands(command, script, rounds)}
