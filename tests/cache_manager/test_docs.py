import re
import sys
from pathlib import Path


def test_the_example_runs_without_disagg(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "cache.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.setitem(sys.modules, "disagg", None)  # importing it now fails
    names = {}
    exec(compile(example, "docs/cache.md", "exec"), names)
    assert names["k"].shape == (10, 2, 8)
