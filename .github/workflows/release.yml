# A tag such as v0.1.0 builds the wheel and the sdist, tries the wheel, and attaches both to a release.
# A run that is started by hand stops before the release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check that the tag names the project's version
        if: github.event_name == 'push'
        run: |
          version=$(python -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "The tag is $GITHUB_REF_NAME, but pyproject.toml has the version $version." >&2
            exit 1
          fi
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error

  try:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    strategy:
      matrix:
        python: ["3.11", "3.14"]
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Install the wheel
        run: |
          python -m venv venv
          venv/bin/pip install --no-cache-dir dist/*.whl
      - name: Answer on the native kernels, with no compiler on the PATH
        run: |
          PATH="$PWD/venv/bin" venv/bin/disagg generate HuggingFaceTB/SmolLM2-135M-Instruct \
            --kernels native --chat --temperature 0 --max-tokens 16 "What is the capital of France?" > answer
          grep Paris answer

  release:
    if: github.event_name == 'push'
    needs: try
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Attach the files to the tag's release, and create that if there is none
        run: |
          if gh release view "$GITHUB_REF_NAME" > /dev/null 2>&1; then
            gh release upload "$GITHUB_REF_NAME" dist/*
          else
            gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes "CHANGELOG.md says what changed."
          fi
