name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run
        env:
          TORCH_INDEX: https://download.pytorch.org/whl/cpu

  # The README's commands without make, then the real twins and the first lesson.
  smoke:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -c constraints.txt -e .
      - run: python -m course_lib doctor
      - run: python -m course_lib demo --nproc=3 --steps=10 --collectives=ordered
      - run: python -m pytest --nbval --nbval-current-env notebooks/00_start_here.ipynb
