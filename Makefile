PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# What each further environment adds to the first, or has in another version.
with-transformers-5.17 := 'transformers==5.17.*'
with-transformers-newest := --upgrade transformers
with-recipes := --constraint constraints.txt lm-eval torchao trl bitsandbytes 'wtpsplit[onnx-cpu]' onnx
OVERLAYS := $(foreach name,transformers-5.17 transformers-newest recipes,$(VENV)/with/$(name)/installed)
OLDEST := $(VENV)/with/oldest

.PHONY: install overlays oldest demo test lint gpu

install: $(INSTALLED)
overlays: $(OVERLAYS)
oldest: $(OLDEST)/installed

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# It sees the first environment's packages behind its own, so torch is installed once.
$(VENV)/with/%/installed: $(INSTALLED)
	$(BIN)/python -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" > "$$($(@D)/bin/python $(SITE_PACKAGES))/base.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts $(with-$*)
	touch $@

# What text-generation-webui installs. Only conda-forge has a small CPU build of that torch.
$(OLDEST)/installed:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=3.11 pytorch-cpu=2.9.1 pip
	$(@D)/bin/python -m pip install --quiet --no-compile 'transformers==5.6.*' 'huggingface_hub==1.5.*' rapidfuzz
	touch $@

ASK := $(BIN)/longreach generate HuggingFaceTB/SmolLM2-135M-Instruct --document examples/the-red-headed-league.txt --no-sample --compare

demo: $(INSTALLED)
	$(ASK) --instruction "What is the name of Mr. Wilson's assistant?" --max-new-tokens 40
	$(ASK) --instruction "Summarise this story in a few sentences." --max-new-tokens 80

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# mypy names a package after its folder, so it reads the root through a link.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/source && ln -sfn "$(CURDIR)" $(VENV)/source/longreach
	cd $(VENV)/source && ../bin/mypy --config-file longreach/pyproject.toml --package longreach

# Every check and benchmark that needs a GPU. BOOK is a text file of over 131,072 tokens.
RUN ?= $(BIN)/python
GPU_BENCH = $(RUN) -m longreach bench grouping random-qwen3 --document $(BOOK) --rounds 3 \
	--instruction "Who is the captain of the ship?"

gpu:
	$(if $(BOOK),,$(error set BOOK to a long text file))
	$(RUN) -m pytest tests/test_attention.py tests/test_decoding.py tests/test_devices.py
	$(GPU_BENCH) --tokens 32768
	$(GPU_BENCH) --gpu-kernels --tokens 64 2048 8192 32768 131072 --new-tokens 128
	$(GPU_BENCH) --gpu-kernels --tokens 128 8192 --through batch --batch-size 8
	$(RUN) -m longreach bench walsh --gpu-kernels --through generate --new-tokens 256 --rounds 3
