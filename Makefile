PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test quick lint bench install

demo: $(INSTALLED)
	$(BIN)/tidewise demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

quick: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 @tests/quick.txt

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	test -d tidewise-demo/bundle || $(BIN)/tidewise demo --waves 0
	$(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)") $(if $(DATABASE),--database "$(DATABASE)") \
		$(if $(SMALL),--small "$(SMALL)")

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@
