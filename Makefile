PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PROTO_OUT ?= proto
# One more than a small machine has cores, since many tests only wait.
WORKERS ?= 3
# Tests start hundreds of processes, and each would compile every module that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint proto

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and \
		"podsim needs Python 3.11 to 3.14. Name one, as in: make PYTHON=python3.13")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/podsim run --slice v5e-8+wrap examples/train_gpt.py

test: install
	$(BIN)/python -m pytest --numprocesses $(WORKERS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) --silent proto PROTO_OUT=$$fresh \
		&& for file in $$fresh/pod_proto/*; do \
			cmp $$file proto/pod_proto/$${file##*/} || { echo "Run make proto."; exit 1; }; \
		done

PROTOC = PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc -Iproto

proto: install
	$(PROTOC) --python_out=$(PROTO_OUT) --mypy_out=quiet:$(PROTO_OUT) proto/pod_proto/*.proto
	$(PROTOC) --grpc_python_out=$(PROTO_OUT) --mypy_grpc_out=quiet:$(PROTO_OUT) \
		$$(grep -l '^service' proto/pod_proto/*.proto)
