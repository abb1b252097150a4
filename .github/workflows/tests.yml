name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - if: runner.os != 'Windows'
        run: make test
      - if: runner.os == 'Windows'
        run: python -m pip install -c constraints.txt -e ".[dev]"
      - if: runner.os == 'Windows'
        run: python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

  conformance:
    name: conformance with TF Serving's own image
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: docker compose up --wait serving bridge
      - run: make conformance
      - name: Drive through the bridge's image
        run: .venv/bin/python -m pipeline.drive --laps=0.1
      - if: failure()
        run: docker compose logs
