name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: .ci/run
        env:
          # PyTorch's CPU build, which is a tenth of the size of the default one.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  smoke:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install --constraint constraints.txt --editable ".[dev]"
      # What touches files, locks and processes.
      - run: pytest -q -m "not hub" tests/cli tests/test_stored_formats.py tests/data tests/runs
