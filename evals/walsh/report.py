"""Runs the length measurements on several models, and writes them as JSON and plots."""

from pathlib import Path
from typing import Any

import torch
from transformers import MistralForCausalLM

from longreach.evals.walsh.length import measure_lengths
from longreach.evals.walsh.plots import plot_attention, plot_lengths, plot_passkeys
from longreach.evals.walsh.position_probe import read_back
from longreach.store.checkpoints import model_folder
from longreach.store.families import WALSH, family_of, load_language_model
from longreach.store.files import write_json
from longreach.store.folders import new_folder
from longreach.store.loading import load_tokenizer


def report_lengths(
    sources: list[str],
    documents: list[str],
    out: Path,
    device: torch.device,
    training_length: int | None,
    **options: Any,
) -> dict[str, dict[str, Any]]:
    """`options` are those of `measure_lengths`. Plain RoPE is also run with a window of its training length."""
    reports = {}
    with new_folder(out) as folder:
        for number, source in enumerate(sources, start=1):
            checkpoint = model_folder(source)
            # Bloom's ALiBi bias grows with the position, so half precision would round a long text's scores away.
            model = load_language_model(checkpoint, torch.float32).to(device)
            tokenizer = load_tokenizer(checkpoint)
            model.config.training_length = training_length or getattr(model.config, "training_length", None)
            reports[source] = measure_lengths(model, tokenizer, documents, **options)
            if isinstance(model, MistralForCausalLM) and not getattr(model.config, "trained_with_skips", False):
                # It was trained on no more than one window, so this is also the model that a window would have given.
                model.config.sliding_window = model.config.training_length
                reports[f"{source}, windowed"] = measure_lengths(model, tokenizer, documents, **options)
            if family_of(model) is WALSH:
                reports[source]["read_back"] = read_back(model)
                shown = min(2 * model.config.training_length, model.config.max_position_embeddings, 512)
                ids = tokenizer.encode("\n".join(documents)[-20 * shown :], verbose=False)[:shown]
                plot_attention(model, torch.tensor(ids), folder / f"attention-{number}.png")
        plot_lengths(reports, folder / "length.png")
        plot_passkeys(reports, folder / "passkey.png")
        write_json(folder / "length.json", reports)
    return reports
