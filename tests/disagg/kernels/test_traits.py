import re
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import torch

import disagg
from disagg.kernels import load_kernels
from disagg.kernels.native import instruction_sets
from disagg.kernels.traits import TRAITS, traits_of
from disagg.settings.options import EngineOptions

SOURCE = Path(disagg.__file__).parent
NAME = re.compile(rf"""(["'])({"|".join(TRAITS)})\1""")
# The choices of --kernels, and the version of the package named torch.
HARMLESS = re.compile(r"""^ +Literal\["auto", .*?\],$|version\(["']torch["']\)""")


def test_nothing_outside_the_kernels_names_a_set():
    found = [
        f"{path.relative_to(SOURCE)}: {line.strip()}"
        for path in SOURCE.rglob("*.py")
        if not path.is_relative_to(SOURCE / "kernels")
        for line in path.read_text().splitlines()
        if NAME.search(HARMLESS.sub("", line))
    ]
    assert not found


def test_every_choice_of_the_flag_has_traits():
    assert set(get_args(get_type_hints(EngineOptions)["kernels"])) == {"auto", *TRAITS}


def test_the_launcher_and_sizing_read_traits_without_torch():
    code = "import sys, disagg.launcher.plan, disagg.worker.sizing; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_auto_loads_the_set_that_was_planned_for(dtype):
    kernels = load_kernels("auto", getattr(torch, dtype), "cpu")
    assert kernels.traits is traits_of("auto", dtype, gpu=False)
    assert kernels.isa
