import re
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("number", "name", "shape"), [(0, "k", (10, 2, 8)), (1, "keys", (14, 2, 8))])
def test_each_example_runs_without_disagg(monkeypatch, number, name, shape):
    page = (Path(__file__).parents[2] / "docs" / "cache.md").read_text()
    example = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[number]
    monkeypatch.setitem(sys.modules, "disagg", None)  # importing it now fails
    names = {}
    exec(compile(example, "docs/cache.md", "exec"), names)
    assert names[name].shape == shape
