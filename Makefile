PYTHON ?= python3
SGLANG ?= 1.0.1
MODEL ?= distilbert/distilgpt2
CHAT_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

# Without cached bytecode, each of SGLang's processes takes twice as long to start.
unexport PYTHONDONTWRITEBYTECODE

UV := .tools/uv/bin/uv
BIN := .venv/bin
# The oldest generator we support, so that the stubs load on every supported runtime.
STUBS := $(UV) run -q --isolated --no-project --with grpcio-tools==1.81.1 \
	--with smg-grpc-proto==0.4.28 python scripts/generate_stubs.py
# Runs pytest once for each quoted argument. ARGS has to select a test in one of the runs.
PYTEST_RUNS := scripts/pytest_runs.py
LIGHT := .tools/check
# Scripted schedulers mostly wait, so several of those tests run at once. A real one needs both cores.
# So do the few that prove how soon the server answers.
WITHOUT_SGLANG := '--numprocesses 3 --dist worksteal -m "not timed" tests/unit tests/contract' \
	'-m timed tests/contract'

define lint
	$(1)/ruff check .
	$(1)/ruff format --check .
	$(1)/mypy
	$(1)/lint-imports --no-cache --no-logo
	$(STUBS) --check
endef

.PHONY: install mooncake serve serve-chat fleet check test test-compat test-full lint stubs bench soak

install: .venv/.sglang-$(SGLANG)

serve: install
	@folder=$$($(BIN)/python scripts/fetch_model.py $(MODEL)) && \
	exec $(BIN)/smg-servicer serve --model-path "$$folder" --served-model-name $(MODEL) $(ARGS)

# A chat model, with the router's OpenAI API in front of it.
serve-chat: install
	@exec $(BIN)/python scripts/serve_with_router.py $(CHAT_MODEL) $(ARGS)

# Two replicas, the relay and the router.
fleet: install
	@exec $(BIN)/python scripts/serve_fleet.py $(MODEL) $(ARGS)

# In an environment of its own, which has no SGLang.
check: $(LIGHT)/.installed
	$(call lint,$(LIGHT)/bin)
	$(LIGHT)/bin/python $(PYTEST_RUNS) $(WITHOUT_SGLANG) -- $(ARGS)

test: install
	$(BIN)/python $(PYTEST_RUNS) $(WITHOUT_SGLANG) tests/e2e -- $(ARGS)

# Moves a prefill/decode pair's KV cache without a GPU.
mooncake: install
	$(UV) pip install --quiet --python $(BIN)/python mooncake-transfer-engine-non-cuda

# Other SGLang versions, models and topologies.
test-compat: mooncake
	$(BIN)/python $(PYTEST_RUNS) '--numprocesses 2 --dist loadfile -m patient tests/compat' \
		'-m "not patient and not long" tests/compat' -- $(ARGS)

# The long matrices, which .ci/run leaves out. Two at once, since they are mostly starts. The docs'
# walks run real models with every core, and the drill's Prometheus must not miss a beat.
SINGLY := tests/full/test_walks.py tests/full/test_relayed_drill.py
test-full: mooncake deploy-tools
	$(BIN)/python $(PYTEST_RUNS) '--numprocesses 2 --dist loadfile $(SINGLY:%=--ignore %) tests/full' \
		'$(SINGLY)' '-m long tests/compat' -- $(ARGS)

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)
	$(BIN)/python -m benchmarks.soak_relay $(ARGS)
	MIXED_ROUNDS=500 MIXED_SEED=1 $(BIN)/pytest tests/compat/test_small_pool.py -k mixed --timeout 1800

lint: install
	$(call lint,$(BIN))

stubs: $(UV)
	$(STUBS)

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

.venv/.sglang-$(SGLANG): pyproject.toml requirements/*.txt scripts/make_env.py | $(UV)
	$(PYTHON) scripts/make_env.py .venv $(SGLANG) --editable . -r requirements/dev.txt -r requirements/references.txt
	@rm -f .venv/.sglang-* && touch $@

$(LIGHT)/.installed: pyproject.toml requirements/dev.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(LIGHT)
	$(UV) pip install --quiet --compile-bytecode --python $(LIGHT)/bin/python --editable . -r requirements/dev.txt
	@touch $@

include deploy.mk
