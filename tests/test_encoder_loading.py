"""A sentence encoder that cannot be fetched is an error."""

import pytest
from samples import run

from longreach.common.choices import DEFAULT_ENCODER
from longreach.common.errors import InputError
from longreach.convert.grouped.encoder import load_encoder


@pytest.fixture(autouse=True)
def offline_with_empty_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("LONGREACH_ENCODER")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))


def test_convert_fails_and_writes_nothing(stock_folder, tmp_path, capsys):
    assert run("convert", "grouped", stock_folder, tmp_path / "output") == 1
    message = capsys.readouterr().err
    assert DEFAULT_ENCODER in message
    assert "--encoder none" in message
    assert not (tmp_path / "output").exists()
    assert run("convert", "grouped", stock_folder, tmp_path / "output", "--encoder", "none") == 0


def test_error_names_python_argument():
    with pytest.raises(InputError, match='encoder="none"'):
        load_encoder(DEFAULT_ENCODER)
