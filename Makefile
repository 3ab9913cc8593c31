PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
EDITABLE ?= -e
NEURON_TESTS = $(patsubst %,tests/models/test_%.py,neuron tasks native_encoders) -k "test_neuron or (test_tasks and torch) or classifiers"
NEURON_VENV = $(VENV)-neuron
CLIENTS_VENV = $(VENV)-clients
DEFAULT_MODEL = distilbert/distilbert-base-uncased-finetuned-sst-2-english
NAMED_MODEL = $$HF_MODEL_ID$$HF_MODEL_DIR$$TIFFIN_MODELS$$AIP_STORAGE_URI$$AZUREML_MODEL_DIR

.PHONY: serve test test-unit test-models test-server test-all test-neuron lint docs bench gpu-check bento container-check

serve: $(VENV)/runnable
	@[ -n "$(NAMED_MODEL)" ] || export HF_MODEL_ID=$(DEFAULT_MODEL); \
	[ -w "$$HOME" ] || export BENTOML_HOME=$${BENTOML_HOME:-$$(mktemp -d)}; exec $(BIN)/bentoml serve $(ARGS)

test: $(VENV)/installed
	$(BIN)/python -m pytest $(ARGS)

test-unit test-models test-server: test-%: $(VENV)/installed
	$(BIN)/python -m pytest tests/$* $(ARGS)

test-all: NEURON_TESTS = tests/server/test_openai.py tests/server/test_downloads.py $(patsubst %,tests/models/test_%.py,\
	neuron tasks architectures search recorded native_encoders language_models chat_templates \
	generation_paths generation_options generation_requests)
test-all: $(VENV)/installed $(CLIENTS_VENV)/installed test-neuron
	$(BIN)/python -m pytest -m "" $(ARGS)

# The neuron extra brings transformers 4.57 and sentence-transformers 5. This runs on a CPU.
test-neuron: $(NEURON_VENV)/installed
	$(NEURON_VENV)/bin/python -c "import transformers; assert transformers.__version__.startswith('4.57.')"
	$(NEURON_VENV)/bin/python -m pytest $(NEURON_TESTS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: $(VENV)/installed
	$(BIN)/python docs/reference.py

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)

bento: $(VENV)/installed
	$(BIN)/bentoml build $(ARGS)

# bento-cpu, bento-cuda, bento-cuda12 and bento-neuron. MODEL and TASK put a model in it.
bento-%: $(VENV)/installed
	$(BIN)/python -m deploy.build $* --model "$$MODEL" --task "$$TASK" --base-image "$$BASE_IMAGE" --index "$$INDEX"

container-%: bento-%
	$(BIN)/python -m deploy.image $* --tool "$$TOOL" $(ARGS)

container-check: $(VENV)/installed
	$(BIN)/python -m deploy.check --tool "$$TOOL" --base-image "$$BASE_IMAGE" $(ARGS)

gpu-check: $(VENV)/installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)

INSTALL = $(BIN)/uv pip install --python $(BIN)/python -c constraints.txt $(EDITABLE)

$(BIN)/uv:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('Tiffin needs Python 3.11 or later: set PYTHON')"
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt uv

# A first `make serve` does not wait for the tools of development, or for CUDA on a machine with no NVIDIA driver.
$(VENV)/runnable: pyproject.toml constraints.txt | $(BIN)/uv
	@$(INSTALL) ".[google,tracing]" --torch-backend auto || \
		{ echo "Trying torch from the default index, with CUDA"; $(INSTALL) ".[google,tracing]"; }
	touch $@

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) ".[dev]"
	touch $(VENV)/runnable $@

$(CLIENTS_VENV)/installed: tests/clients.txt | $(BIN)/uv
	$(PYTHON) -m venv --clear $(CLIENTS_VENV)
	$(BIN)/uv pip install --python $(CLIENTS_VENV)/bin/python -r $<
	touch $@

# It starts as links to the first's files, so that only what differs is installed.
$(NEURON_VENV)/installed: $(VENV)/installed
	$(PYTHON) -m venv --clear $(NEURON_VENV)
	rm -r $(NEURON_VENV)/lib && cp -Rl $(VENV)/lib $(NEURON_VENV)/lib
	$(NEURON_VENV)/bin/python -m pip uninstall -y kernels  # transformers would import it, and it needs a newer Hub
	grep -v transformers constraints.txt > $(NEURON_VENV)/constraints.txt
	$(NEURON_VENV)/bin/python -m pip install -c $(NEURON_VENV)/constraints.txt -e ".[neuron]"
	touch $@
