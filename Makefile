# Each target sets up the virtual environment that it needs.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11 python3.10 python3.9; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null \
	&& echo $$p && break; done)
NEWEST_PYTHON = python3.14
TORCH = torch==2.13.0
# From Python 3.13 on, mxamp cannot depend on MXNet. Before that, this finds it installed.
MXNET = --no-deps mxnet==1.9.1
SOURCES = pyproject.toml setup.py $(shell find mxamp/kernels/csrc -type f)

IN_TWO_PROCESSES = --numprocesses 2 --dist worksteal
PYTEST = .venv/bin/python -m pytest $(IN_TWO_PROCESSES)
TESTS = not horovod and not ecosystem
ENCODER_TEST = tests/ecosystem/test_pretrained_encoder.py

.PHONY: demo test test-all test-old-numpy test-newest test-cuda-build test-horovod test-ecosystem
.PHONY: lint docs bench clean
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

test-newest: .venv-newest/installed
	.venv-newest/bin/python -m pytest $(IN_TWO_PROCESSES) -m 'not slow and $(TESTS)'

test-cuda-build: export LD_LIBRARY_PATH = $(CURDIR)/.venv-cuda/nvidia
test-cuda-build: .venv-cuda/installed .venv-cuda/nvidia/libcuda.so.1
	.venv-cuda/bin/python -c 'import mxamp, mxnet; assert mxnet.runtime.Features().is_enabled("CUDA")'
	.venv-cuda/bin/python -m pytest $(IN_TWO_PROCESSES) -m 'not slow and $(TESTS)' $(ARGS)

lint: .venv/dev.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/dev.installed
	.venv/bin/python docs/make_api.py
	.venv/bin/python docs/make_operators.py

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/run.py $(ARGS) --json out/bench.json

test-horovod: .venv-horovod/installed
	.venv-horovod/bin/python -m pytest -m horovod tests/training/test_distributed.py

# GluonCV refuses to be imported beside PyTorch 2, so whatever needs PyTorch runs elsewhere.
test-ecosystem: .venv-ecosystem/installed .venv-bench/transformers.installed
	MXAMP_TORCH_PYTHON=$(CURDIR)/.venv-bench/bin/python \
	.venv-ecosystem/bin/python -m pytest -m ecosystem tests/ecosystem --ignore $(ENCODER_TEST)
	.venv-bench/bin/python -m pytest -m ecosystem $(ENCODER_TEST)

clean:
	rm -rf .venv .venv-* build dist out *.egg-info mxamp/kernels/*.so

%/bin/python:
	@test -n "$(PYTHON)" || { echo "mxamp needs Python 3.9 or later: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $*

.venv/%.installed: $(SOURCES) | .venv/bin/python
	.venv/bin/pip install --quiet --editable '.[$*]'
	.venv/bin/pip install --quiet $(MXNET)
	@touch $@

# The native libraries do not depend on Python, so those of .venv serve, under a name without its tag.
.venv-newest/bin/python: override PYTHON = $(NEWEST_PYTHON)
.venv-newest/installed: .venv/dev.installed | .venv-newest/bin/python
	CC=false CXX=false .venv-newest/bin/pip install --quiet --editable '.[test]'
	.venv-newest/bin/pip install --quiet $(MXNET)
	cd mxamp/kernels && for built in *.cpython-*.so; do ln -sf $$built $${built%%.*}.so; done
	@touch $@

.venv-cuda/built: tests/cuda_build/requirements.txt | .venv-cuda/bin/python
	.venv-cuda/bin/pip install --quiet --no-deps mxnet-cu117==1.9.1
	.venv-cuda/bin/pip install --quiet --no-warn-conflicts -r $<
	@touch $@

.venv-cuda/nvidia/libcuda.so.1: .venv-cuda/built
	mkdir -p $(@D)
	ln -sf $(CURDIR)/.venv-cuda/lib/*/site-packages/nvidia/*/lib/*.so.* $(@D)
	tests/cuda_build/driver_stand_in.sh .venv-cuda/lib/*/site-packages/mxnet/libmxnet.so $@

# These are the two commands of docs/install.md.
.venv-cuda/installed: $(SOURCES) .venv-cuda/built
	.venv-cuda/bin/pip install --quiet --no-deps --editable .
	.venv-cuda/bin/pip install --quiet --no-warn-conflicts numpy jinja2 requests tqdm onednn-cpu-gomp==2023.2.0
	@touch $@

.venv-bench/installed: $(SOURCES) | .venv-bench/bin/python
	.venv-bench/bin/pip install --quiet --editable '.[onnx]' $(TORCH)
	.venv-bench/bin/pip install --quiet $(MXNET)
	@touch $@

.venv-bench/transformers.installed: .venv-bench/installed
	.venv-bench/bin/pip install --quiet transformers pytest pytest-timeout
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
