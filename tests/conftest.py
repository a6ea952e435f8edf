"""Tiny random models with a tokenizer trained here, so that tests run offline."""

import os
import shutil

# huggingface_hub reads this on import, and the host's own value may be too large for a socket.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

# Triton reads this on import. Without a GPU its kernels run under the interpreter.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
from samples import EXCERPT, SMOLLM2, STORY, download_or_skip, folder_from, write_stock_folder
from transformers import AutoModelForCausalLM, AutoTokenizer

from longreach.convert.grouped import convert_grouped, load_grouped
from longreach.data.tokens import train_tokenizer

# Tiny models gain nothing from more, and lose much when cores are busy.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["LONGREACH_ENCODER"] = "none"  # so that commands download nothing


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has all that a test can need but hardware, so there any other skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("needs_hardware"):
        report.outcome, report.longrepr = "failed", f"CI must not skip this: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", params=["qwen3", "llama"])
def stock_folder(request, tmp_path_factory):
    return write_stock_folder(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="session")
def grouped_folder(stock_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted") / "grouped-0.1"
    convert_grouped(str(stock_folder), folder)
    return folder


@pytest.fixture(scope="session")
def stock(stock_folder):
    return AutoModelForCausalLM.from_pretrained(stock_folder)


@pytest.fixture(scope="session")
def model(grouped_folder):
    return load_grouped(str(grouped_folder))[0]


@pytest.fixture(scope="session")
def tokenizer(stock_folder):
    return AutoTokenizer.from_pretrained(stock_folder, padding_side="left")


@pytest.fixture(scope="session")
def small_tokenizer():
    return train_tokenizer([EXCERPT], 400)


@pytest.fixture
def document(tmp_path):
    path = tmp_path / "story.txt"
    path.write_text(STORY, encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def smollm2():
    download_or_skip(SMOLLM2)
    return load_grouped(SMOLLM2, torch.float32)


@pytest.fixture(scope="session")
def qwen3_files():
    return folder_from("QWEN3_FILES", "Qwen3-0.6B's config and tokenizer")
