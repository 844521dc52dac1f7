"""The main paths work with the lowest version of each dependency that pyproject.toml admits.

Those versions go into one folder, which comes first on the path. torch is gigabytes, so it stays as it is.
"""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.e2e.cluster import refusal, serve
from tests.test_install import OLDEST_PYTHON, PROJECT, ROOT

pytestmark = pytest.mark.slow

REQUIRED = [each for each in map(Requirement, PROJECT["dependencies"]) if each.name != "torch"]


@pytest.fixture(scope="module")
def lowest(tmp_path_factory):
    """The folder with those versions, and with the newest of whatever they require."""
    folder, cache = tmp_path_factory.mktemp("lowest"), tmp_path_factory.mktemp("uv")
    command = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--target", folder]
    command += ["--resolution", "lowest-direct", "--only-binary", ":all:", "--cache-dir", cache]
    done = subprocess.run([*command, *map(str, REQUIRED)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def environment(lowest):
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [lowest, ROOT]))}


@pytest.mark.skipif(
    not platform.python_version().startswith(OLDEST_PYTHON), reason="a newer Python lacks the oldest wheels"
)
def test_each_lower_bound_can_be_installed(lowest):
    found = importlib.metadata.distributions(path=[str(lowest)])
    installed = {canonicalize_name(each.name): Version(each.version) for each in found}
    for required in REQUIRED:
        [bound] = (each.version for each in required.specifier if each.operator == ">=")
        assert installed[canonicalize_name(required.name)] == Version(bound), required.name


def test_every_command_has_its_help(environment):
    program = """if True:
        from disagg import cli
        for words in map(str.split, ["", *cli._COMMANDS, *(f"bench {name}" for name in cli._BENCHMARKS)]):
            print("exit", cli.build(words)([*words, "--help"], prog_name="disagg", standalone_mode=False))
    """
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Usage: disagg") == done.stdout.count("exit 0\n")
    assert "Usage: disagg bench serve" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["serve", "MODEL", "--port", "high"], 2, "Invalid value for '--port'"),
        (["serve", "MODEL", "--policy", "none"], 2, "Invalid value for '--policy'"),
        (["serve"], 1, "error: no model is named"),
    ],
)
def test_a_wrong_command_line_gets_its_error(environment, arguments, status, message):
    error = refusal(*arguments, status=status, env=environment)
    assert message in error
    assert "Traceback" not in error


def test_a_chat_with_a_schema_is_answered_through_a_hand_off(environment, hybrid_model):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    named = {"name": "verdict", "schema": schema | {"additionalProperties": False}}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 64, "temperature": 0}
    with serve(hybrid_model, "--policy", "strict", env=environment) as server:
        body = chat | {"response_format": {"type": "json_schema", "json_schema": named}}
        [choice] = server.call("/v1/chat/completions", body)["choices"]
        assert json.loads(choice["message"]["content"]).keys() == {"ok"}
        assert server.settled()["handoffs"] == 1

        chunks = list(server.stream(prompt="Hi", max_tokens=4, ignore_eos=True))
        assert chunks[-1]["choices"][0]["finish_reason"] == "length"
        with server.request("/metrics") as metrics:
            assert b"# TYPE" in metrics.read()
        with pytest.raises(OSError, match="400") as refused:
            server.call("/v1/chat/completions", chat | {"temperature": "hot"})
        assert "temperature" in json.load(refused.value)["error"]["message"]

        server.process.terminate()
        assert server.wait() == 0
        assert "Traceback" not in server.output
