import re
from pathlib import Path

import pytest

from disagg import DisaggError
from disagg.launcher.topology import read_topology, resolve

TEXT = Path(__file__).with_name("topology_v1.toml").read_text()


def load(tmp_path, data, flags=None):
    path = tmp_path / "topology.toml"
    path.write_bytes(data)
    return resolve(read_topology(path), flags or {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_version_1_file_loads_however_it_was_saved(tmp_path, encoding, newline):
    topology = load(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert topology.model == str(tmp_path / "weights")
    assert (topology.server.port, topology.server.itl_target) == (9000, 0.04)
    shapes = [(g.role, g.count, g.tp, g.options.page_size, g.options.max_num_seqs) for g in topology.groups]
    assert shapes == [("prefill", 2, 2, 32, 64), ("decode", 3, 1, 32, 128)]


def test_flags_win_over_every_table(tmp_path):
    flags = {"model": "other", "engine": {"max_num_seqs": 8}, "prefill": {"workers": 0}}
    topology = load(tmp_path, TEXT.encode(), flags)
    assert topology.model == "other"
    assert [(group.count, group.options.max_num_seqs) for group in topology.groups] == [(0, 8), (3, 8)]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("page_size", "pagesize", "unknown key 'pagesize' in [engine]; did you mean 'page_size'?"),
        ("page_size", "port", "unknown key 'port' in [engine]; it belongs in [server]"),
        ("[decode]", "[decoder]", "unknown key 'decoder' at the top level; did you mean 'decode'?"),
        ("version = 1", "", "it must start with `version = 1`"),
        ("version = 1", "version = 2", "its version is 2"),
        ("workers = 3", "workers = 0", "the number of decode workers must be 1 or more"),
        ("9000", '"9000"', "port must be an integer"),
        ('"local"', '"slurm"', "backend must be one of local, ray"),
        ("tp = 2", "tp 2", "line 15"),
        ("weights", "caf\xe9", "line 2: not UTF-8"),
    ],
)
def test_a_mistake_is_named_in_one_line(tmp_path, old, new, cause):
    with pytest.raises(DisaggError, match=f"^.*topology.toml: .*{re.escape(cause)}.*$"):
        load(tmp_path, TEXT.replace(old, new).encode("latin-1"))
