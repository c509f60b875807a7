PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint bench install

demo: $(INSTALLED)
	$(BIN)/tidewise demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

BENCHMARKS := solver overhead surge "surge --seeds 3 --shapes" overload revenue demo_surge upsets "chain --seconds 35" \
	"harvest --seconds 12" controller_reaction controller_scale "controller_faults surge" "controller_faults writes" \
	"controller_rollouts --seeds 5" table "training lr" "training deepfm" "training workers" "towers --rows 150000" \
	recall scoring $(if $(DATA),"simulated $(DATA)" "controller_alerts $(DATA) --seed 1" "accuracy $(DATA)")

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	test -d tidewise-demo/bundle || $(BIN)/tidewise demo --waves 0
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@
