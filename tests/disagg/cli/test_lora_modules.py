"""The options for adapters and training, in each form that a command line or a file may give them."""

import json

import pytest

from disagg import cli
from disagg.errors import DisaggError
from disagg.launcher.topology import read_topology, resolve
from disagg.settings.options import ServerOptions


def modules(options):
    return [(each.name, each.path) for each in options.adapters]


@pytest.mark.parametrize(
    "words",
    [
        ["--lora-modules", "a=/x", "b=/y=z,w"],
        ["--lora-modules=a=/x", "--lora-modules", "b=/y=z,w"],
        ["--lora-modules", '{"name": "a", "path": "/x", "base_model_name": "m"}', "b=/y=z,w"],
        ["--lora_modules", json.dumps([{"name": "a", "path": "/x"}, "b=/y=z,w"])],
    ],
)
def test_each_of_vllms_forms_names_the_same_adapters(words):
    command = cli.build(["serve"]).commands["serve"]
    given = command.make_context("serve", ["model", *words, "--port", "0"]).params["lora_modules"]
    assert modules(ServerOptions(lora_modules=given)) == [("a", "/x"), ("b", "/y=z,w")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_modules": ["/only/a/path"]}, "NAME=PATH"),
        ({"lora_modules": ["a="]}, "NAME=PATH"),
        ({"lora_modules": ["a=/x", "a=/y"]}, "names a 2 times"),
        ({"lora_modules": ['{"name": "a"}']}, "path"),
        ({"lora_modules": ["[a"]}, "not valid JSON"),
        ({"lora_modules": ["a\nb=/x"]}, "printable"),
        ({"lora_modules": ["a=/x"], "served_model_name": "a"}, "cannot be named a"),
        ({"weight_transfer_config": '{"backend": "ipc"}'}, "nccl or gloo, not 'ipc'"),
        ({"weight_transfer_config": {"backnd": "gloo"}}, "not 'backnd'"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(options, cause):
    with pytest.raises(DisaggError, match=cause):
        ServerOptions(**options)


def test_a_topology_files_adapters_are_relative_to_it_and_enable_lora(tmp_path):
    path = tmp_path / "topology.toml"
    path.write_text('version = 1\n[server]\nlora_modules = ["a=./x", {name = "b", path = "owner/name"}]\n')
    topology = resolve(read_topology(path), {})
    assert modules(topology.server) == [("a", str(tmp_path / "x")), ("b", "owner/name")]
    assert all(group.options.enable_lora for group in topology.groups)
