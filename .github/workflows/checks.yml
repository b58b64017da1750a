# The checks that need neither DomainBed, our data, Slurm nor LaTeX. .ci/run has all the others.
name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    name: ${{ matrix.versions }} versions
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          # import-linter needs Python 3.11, so lint and types run on the newest versions alone.
          - { versions: oldest, python: "3.10", resolution: lowest-direct, extras: test }
          - { versions: newest, python: "3.14", resolution: highest, extras: "test,lint" }
    steps:
      - uses: actions/checkout@v6
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: ${{ matrix.python }}
          activate-environment: true
          enable-cache: false # torch's CUDA libraries would fill it.
      - name: Install
        run: uv pip install --resolution ${{ matrix.resolution }} -e ".[${{ matrix.extras }}]"
      - name: Lint
        if: matrix.versions == 'newest'
        run: ruff check . && ruff format --check . && lint-imports
      - name: Types
        if: matrix.versions == 'newest'
        run: mypy
      - name: Tests
        run: pytest -m "not (slow or domainbed or pacs or slurm or latex)"
        env:
          DARE_TEST_NO_SKIPS: "1"
