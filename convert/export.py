"""Turns a training checkpoint of any family into a folder that stands alone."""

from pathlib import Path

import torch

from longreach.common.choices import default_encoder
from longreach.common.errors import InputError
from longreach.convert.any_model import load_any_model
from longreach.convert.grouped import load_grouped_model, trained
from longreach.convert.hub.provenance import record_provenance
from longreach.convert.serving import stock_twin
from longreach.store.checkpoints import model_folder
from longreach.store.families import CONCEPT, GROUPED, TRAINED_TYPE, family_of
from longreach.store.files import check_file
from longreach.store.folders import matching_files, new_folder, saving
from longreach.store.loading import TEMPLATE_FILES, TOKENIZER_FILES, has_tokenizer, load_tokenizer, read_config


def export(checkpoint: str, out: Path, dtype: str | None = None, form: str | None = None) -> None:
    """Writes weights, config, tokenizer and this release's code, and none of the optimiser's state.

    In the form "bare" there is no code, and of a grouped checkpoint only what was trained. The form "stock" is a
    grouped model's backbone alone.
    """
    with new_folder(out) as folder:
        source = model_folder(checkpoint)
        fields = read_config(source)
        if fields.get("model_type") == TRAINED_TYPE and form == "bare":
            trained.copy_trained(source, fields, folder, getattr(torch, dtype or "float16"))
            return
        if dtype == "float8_e5m2":
            raise InputError(f"{dtype} is only for a grouped checkpoint with --bare")
        if form == "stock":
            model, tokenizer = load_grouped_model(source, dtype or "auto")
        else:
            model, tokenizer = load_any_model(source, dtype or "auto", stock_encoder=default_encoder())
        family = family_of(model)
        record_provenance(model.config, source, folder)
        with saving(stock_twin(model) if form == "stock" else model, folder):
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            # A concept model saves its own, and a Walsh model may have been converted without one.
            elif family is GROUPED or (family is not CONCEPT and has_tokenizer(source)):
                _copy_tokenizer(source, folder)
        if form == "bare":
            for code in folder.glob("*.py"):
                code.unlink()


def _copy_tokenizer(source: str, folder: Path) -> None:
    """As files if it can, since loading a large tokenizer takes longer than writing a small model."""
    if not Path(source, "tokenizer.json").exists():
        load_tokenizer(source).save_pretrained(folder)
        return
    for path in matching_files(Path(source), (*TOKENIZER_FILES, *TEMPLATE_FILES)):
        check_file(path)
        (copy := folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
        copy.write_bytes(path.read_bytes())
