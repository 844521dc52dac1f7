"""The project installs beside either build of torch. uv resolves it from metadata, and downloads no wheel."""

import importlib.metadata
import re
import shlex
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from disagg.extras import install_command

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CONSTRAINTS = ROOT / "constraints.txt"
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")
NEWEST_PYTHON = "3.14"


def pins(text):
    found = re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE)
    return {canonicalize_name(name): version for name, version in found}


@pytest.fixture(scope="module")
def resolve(tmp_path_factory):
    """resolve(python, *options) is what `make install` would get from uv's index, as {name: version}."""
    cache = tmp_path_factory.mktemp("uv")

    def run(python, *options):
        command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--all-extras"]
        command += ["--constraints", CONSTRAINTS, "--python-version", python, "--no-python-downloads"]
        command += ["--only-binary", ":all:", "--cache-dir", cache, *options]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return pins(done.stdout)

    return run


@pytest.fixture
def cpu_build(tmp_path):
    """A folder with a wheel of the installed CPU build's metadata alone, since PyPI lacks that build."""
    torch = importlib.metadata.distribution("torch")
    if not torch.version.endswith("+cpu"):
        pytest.skip("needs torch's CPU build to be the installed one")
    with zipfile.ZipFile(tmp_path / f"torch-{torch.version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"torch-{torch.version}.dist-info/METADATA", torch.read_text("METADATA"))
    return tmp_path


def unpinned(resolved):
    return sorted(resolved.keys() - pins(CONSTRAINTS.read_text()).keys())


@pytest.mark.slow
def test_the_constraints_agree_with_pypis_torch(resolve):
    resolved = resolve(OLDEST_PYTHON)
    assert "+" not in resolved["torch"]
    assert [name for name in unpinned(resolved) if not name.startswith(("cuda-", "nvidia-"))] == []


@pytest.mark.slow
def test_the_constraints_agree_with_the_cpu_build(resolve, cpu_build):
    resolved = resolve(OLDEST_PYTHON, "--find-links", cpu_build)
    assert resolved["torch"].endswith("+cpu")
    assert "triton" in resolved  # for tests/gpu
    assert unpinned(resolved) == []


@pytest.mark.slow
def test_the_constraints_have_wheels_for_the_newest_python(resolve):
    resolve(NEWEST_PYTHON)


def disagg(*arguments, without=()):
    """Runs the command as if the packages `without` were not installed."""
    program = f"import sys; sys.modules.update(dict.fromkeys({without})); from disagg.cli import main; main()"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


def test_a_missing_transformers_is_named_with_its_extra(dense_model):
    arguments = ["--cases", "1/8", "--seconds", "0.01", "--cores", "1", "--no-torch", "--transformers"]
    done = disagg("bench", "step", dense_model, *arguments, without=("transformers",))
    assert done.returncode == 1
    assert done.stderr == f"error: this command needs transformers: {install_command('bench')}\n"


@pytest.mark.parametrize("extra", sorted(PROJECT["optional-dependencies"].keys() - {"dev"}))
def test_the_advice_for_an_extra_needs_no_clone(extra):
    pip, install, *packages = shlex.split(install_command(extra))
    assert (pip, install) == ("pip", "install")
    assert set(map(Requirement, packages)) == set(map(Requirement, PROJECT["optional-dependencies"][extra]))


def test_transfer_advises_the_pinned_nixl():
    assert install_command("ucx") in (ROOT / "transfer/ucx_agent.py").read_text()


def test_the_version_needs_no_torch():
    done = disagg("--version", without=("torch",))
    assert (done.returncode, done.stdout) == (0, f"disagg {PROJECT['version']}\n")
