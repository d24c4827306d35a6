# Each target sets up the virtual environment that it needs.
PYTHON ?= $(shell for p in python3 python3.12 python3.11 python3.10 python3.9; do \
	$$p -c 'import sys; sys.exit(not (3, 9) <= sys.version_info[:2] <= (3, 12))' 2>/dev/null \
	&& echo $$p && break; done)
TORCH = torch==2.13.0
SOURCES = pyproject.toml setup.py $(shell find mxamp/kernels/csrc -type f)

PYTEST = .venv/bin/python -m pytest --numprocesses 2 --dist worksteal
TESTS = not horovod and not ecosystem
ENCODER_TEST = tests/ecosystem/test_pretrained_encoder.py

.PHONY: demo test test-all test-old-numpy test-horovod test-ecosystem lint docs bench clean
.PRECIOUS: %/bin/python

demo: .venv/demo.installed
	.venv/bin/python example/demo.py

test: .venv/dev.installed
	$(PYTEST) -m 'not slow and $(TESTS)'

test-all: .venv/dev.installed
	$(PYTEST) -m '$(TESTS)'

# Old libraries need numpy 1.23, which has no wheels for Python 3.12.
test-old-numpy: .venv/dev.installed
	.venv/bin/pip install --quiet --upgrade --no-deps --target build/old-numpy numpy==1.23.5
	PYTHONPATH=$(CURDIR)/build/old-numpy $(PYTEST) -m 'not slow and $(TESTS)' tests/released tests/scaling \
		tests/tools/test_run.py tests/training/test_automatic.py tests/training/test_saving.py

lint: .venv/dev.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/dev.installed
	.venv/bin/python docs/make_api.py
	.venv/bin/python docs/make_operators.py

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/run.py --json out/bench.json $(ARGS)

test-horovod: .venv-horovod/installed
	.venv-horovod/bin/python -m pytest -m horovod tests/training/test_distributed.py

# GluonCV refuses to be imported beside PyTorch 2, so whatever needs PyTorch runs elsewhere.
test-ecosystem: .venv-ecosystem/installed .venv-bench/transformers.installed
	MXAMP_TORCH_PYTHON=$(CURDIR)/.venv-bench/bin/python \
	.venv-ecosystem/bin/python -m pytest -m ecosystem tests/ecosystem --ignore $(ENCODER_TEST)
	.venv-bench/bin/python -m pytest -m ecosystem $(ENCODER_TEST)

clean:
	rm -rf .venv .venv-ecosystem .venv-bench .venv-horovod build dist out *.egg-info mxamp/kernels/*.so

%/bin/python:
	@test -n "$(PYTHON)" || { echo "mxamp needs Python 3.9 to 3.12: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $*

.venv/%.installed: $(SOURCES) | .venv/bin/python
	.venv/bin/pip install --quiet --editable '.[$*]'
	@touch $@

.venv-bench/installed: $(SOURCES) | .venv-bench/bin/python
	.venv-bench/bin/pip install --quiet --editable . $(TORCH)
	@touch $@

.venv-bench/transformers.installed: .venv-bench/installed
	.venv-bench/bin/pip install --quiet 'numpy<2' transformers pytest pytest-timeout
	@touch $@

.venv-ecosystem/installed: $(SOURCES) $(wildcard tests/ecosystem/*.txt) | .venv-ecosystem/bin/python
	.venv-ecosystem/bin/pip install --quiet --editable '.[onnx]' -r tests/ecosystem/requirements.txt
	.venv-ecosystem/bin/pip install --quiet --no-deps -r tests/ecosystem/requirements-no-deps.txt
	@touch $@

# Horovod's build imports MXNet, which it can only do with an old numpy, and needs older tools.
.venv-horovod/built: | .venv-horovod/bin/python
	.venv-horovod/bin/pip install --quiet 'setuptools<70' wheel packaging 'cmake<3.28' numpy==1.23.5 mxnet==1.9.1
	PATH="$(CURDIR)/.venv-horovod/bin:$$PATH" HOROVOD_WITH_MXNET=1 HOROVOD_WITH_GLOO=1 \
	HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_TENSORFLOW=1 \
	.venv-horovod/bin/pip install --no-build-isolation horovod==0.28.1
	@touch $@

.venv-horovod/installed: $(SOURCES) .venv-horovod/built
	.venv-horovod/bin/pip install --quiet --editable '.[horovod]' pytest pytest-timeout
	@touch $@
