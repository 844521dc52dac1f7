PYTHON ?= python3
BIN := .venv/bin
C_SOURCES := $(shell find disagg linear_attn transfer -name '*.[ch]')
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
TRITONS := 3.6.0 3.7.0 3.7.1 3.8.0
AGENTS := @openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5 @qwen-code/qwen-code@0.24.4
DIST ?= dist
WHEEL_TOOLS := $(CURDIR)/build/wheel-tools
WHEEL_GCC := $(WHEEL_TOOLS)/bin/x86_64-conda-linux-gnu-gcc

.PHONY: install demo wheel lint test test-slow soak test-agents test-gpu compile-kernels check-configs

# torch goes first, from TORCH_INDEX if that is set, and not quietly, since PyPI's is gigabytes. Such an
# index may lack the pinned releases of what torch requires, so they are left to the next step.
.venv/.torch: constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt $(if $(TORCH_INDEX),--no-deps --index-url '$(TORCH_INDEX)') torch
	touch $@

.venv/.runtime: .venv/.torch pyproject.toml setup.py $(C_SOURCES)
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

# The tests import little of these packages, and compile that as they go.
.venv/.dev: .venv/.torch pyproject.toml setup.py $(C_SOURCES)
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	touch .venv/.runtime $@

install: .venv/.dev

demo: .venv/.runtime
	$(BIN)/disagg generate $(DEMO_MODEL) --chat --max-tokens 96 "Why is the sky blue?"

# The wheel is compiled against glibc 2.28, the oldest that torch's wheels run on. It needs micromamba.
# conda-forge's GCC would write its own folder into each library's search path, and its built-in specs do not.
build/wheel-tools/.installed: Makefile
	rm -rf $(@D)
	micromamba create -q -y -p '$(WHEEL_TOOLS)' --override-channels -c conda-forge gcc_linux-64=12.4 sysroot_linux-64=2.28
	'$(WHEEL_GCC)' -dumpspecs > $(@D)/builtin.specs
	$(PYTHON) -m venv $(@D)/venv
	$(@D)/venv/bin/pip install -q auditwheel==6.8.2 build==1.6.1 patchelf==0.19.3.0
	touch $@

# The wheel is built from the sdist, so nothing of an earlier build gets in, and the sdist is known to be whole.
wheel: build/wheel-tools/.installed
	rm -rf build/wheel
	DISAGG_REQUIRE_NATIVE=1 CC="'$(WHEEL_GCC)' '-specs=$(WHEEL_TOOLS)/builtin.specs'" \
		build/wheel-tools/venv/bin/pyproject-build --quiet --outdir build/wheel
	PATH='$(WHEEL_TOOLS)/venv/bin':"$$PATH" \
		auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir '$(DIST)' build/wheel/*.whl
	cp build/wheel/*.tar.gz '$(DIST)'

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run -Werror $(C_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile the source.
# xdist's own order would leave the files of a few slow tests to the end, and a core idle.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 --durations 25

test: lint
	$(PYTEST) --dist loadfile --no-loadscope-reorder -m 'not slow'

# The tests that compile kernels for cards, install packages, or start eight fake cards. They need a package index.
test-slow: install
	$(PYTEST) --dist loadfile -m slow

# Qwen Code needs Node 22, and trl ships Qwen's chat templates. The packages' install scripts are skipped,
# since they would run an agent outside the tests' network namespace.
build/agents/.installed: Makefile | install
	npm install --prefix $(@D) --ignore-scripts --no-save --no-package-lock --no-audit --no-fund --loglevel error \
		$(AGENTS) node-linux-$$(node -p process.arch)@22.24.0
	$(BIN)/pip install -q --no-deps --no-compile --upgrade --target $(@D)/python trl==1.20.0
	touch $@

# It needs npm, jq, iproute2, and the right to make a network namespace.
test-agents: install build/agents/.installed
	$(BIN)/pytest -q -rP --show-capture=stdout tests/agents/real_agents.py

# It uses the Python at hand and installs nothing, so that it runs on a machine with no network.
test-gpu:
	$(PYTHON) -m tests.gpu.report $(PART)

# Under the Triton of each supported torch. It needs no GPU.
compile-kernels: install
	for version in $(TRITONS); do \
		$(BIN)/pip install -q --no-deps --upgrade --target build/triton-$$version triton==$$version || exit; \
		for card in 80 90 120; do PYTHONPATH=build/triton-$$version $(BIN)/python -m tests.gpu.compiling $$card || exit; done; \
	done

# The configs are those that NVIDIA collected in aiconfigurator-core (Apache-2.0), whose code is never run.
build/configs/.installed: Makefile | install
	$(BIN)/pip install -q --no-deps --no-compile --upgrade --target $(@D) aiconfigurator-core==0.12.0
	touch $@

# It needs no GPU and no weights.
check-configs: install build/configs/.installed
	$(BIN)/python -m tests.published_configs build/configs/aiconfigurator_core/model_configs

soak: install
	$(BIN)/python -m tests.sim --seeds 20000
