"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from disagg import cli
from disagg.launcher.topology import read_topology, resolve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_linear_attn_example():
    names = {}
    exec(*blocks("docs/kernels.md", "python"), names)
    assert names["whole"].shape == (5, 2, 16)


def test_the_llm_example(smollm, capsys):
    exec(*blocks("docs/deployment.md", "python"), {})
    assert re.search(r"Paris.*HandoffReport", capsys.readouterr().out, re.DOTALL)


def test_the_topology_example(tmp_path):
    (tmp_path / "example.toml").write_text(*blocks("docs/deployment.md", "toml"))
    groups = resolve(read_topology(tmp_path / "example.toml"), {}).groups
    assert [(group.count, group.tp) for group in groups] == [(1, 2), (2, 1)]


def test_every_command_parses():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"^(?:taskset -c \d |\.venv/bin/)?disagg (.*)", text, re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        arguments = shlex.split(line, comments=True)
        command = cli.build(arguments)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context(line, arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings]
