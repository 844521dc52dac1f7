"""Everything in launch/ is read by the code that users' copies of it meet."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from disagg import cli
from disagg.launcher.hardware import Hardware
from disagg.launcher.plan import plan
from disagg.launcher.topology import read_topology, resolve
from disagg.settings.options import StoreOptions

LAUNCH = Path(__file__).parents[3] / "launch"
GPUS = {"laptop": 0, "one-gpu": 1, "four-gpus": 4, "eight-gpus": 8, "ray-cluster": 8}


def parse(name, *arguments):
    """The command's parameters. It raises for an unknown flag or a value of the wrong type."""
    return cli.build([name]).commands[name].make_context(name, list(arguments)).params


@pytest.mark.parametrize("path", sorted(LAUNCH.glob("*.toml")), ids=lambda path: path.stem)
def test_a_topology_uses_all_the_gpus_that_it_is_for(path):
    topology, cards = resolve(read_topology(path), {}), [str(index) for index in range(GPUS[path.stem])]
    specs = plan(topology.model, topology.groups, Hardware(list(range(16)), cards))
    assert {gpu for spec in specs for gpu in spec.gpus} == set(cards)
    assert max(spec.gpu_sharers for spec in specs) == (2 if path.stem == "one-gpu" else 1)


def test_the_dockerfile_serves_on_the_port_that_it_exposes():
    text = (LAUNCH / "Dockerfile").read_text()
    entry, default = (json.loads(re.search(rf"^{key} (.*)", text, re.M)[1]) for key in ("ENTRYPOINT", "CMD"))
    assert entry == ["disagg"]
    given = parse(*default)
    assert (given["host"], given["port"]) == ("0.0.0.0", None)
    assert "EXPOSE 8000" in text


def test_the_manifests_agree_with_the_commands_and_each_other():
    objects = {
        o["metadata"]["name"]: o["spec"] for o in yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text())
    }
    pods = {
        role: objects[f"disagg-{role}"]["template"]["spec"]["containers"][0]
        for role in ("frontend", "router", "prefill", "decode")
    }
    router = parse(*pods["router"]["args"])
    control, http = (port["port"] for port in objects["disagg-control"]["ports"])
    assert (router["control"], router["port"]) == (f"0.0.0.0:{control}", http)
    assert pods["router"]["readinessProbe"]["httpGet"] == {"path": "/health", "port": http}
    assert (
        router["advertise"] == f"$({pods['router']['env'][0]['name']})"
    )  # the service has no port for pixels
    frontend, deployment = parse(*pods["frontend"]["args"]), objects["disagg-frontend"]
    assert (frontend["model"], frontend["router"]) == (router["model"], f"disagg-control:{control}")
    assert [port["port"] for port in objects["disagg"]["ports"]] == [frontend["port"]]
    assert (deployment["replicas"], deployment["template"]["metadata"]["labels"]) == (
        2,
        objects["disagg"]["selector"],
    )
    for role in ("prefill", "decode"):
        assert pods[role]["args"][0] == role
        worker = parse(*pods[role]["args"])
        assert (worker["model"], worker["router"]) == (router["model"], f"disagg-control:{control}")
        assert {worker["worker_id"], worker["host"]} == {f"$({each['name']})" for each in pods[role]["env"]}
        probe = parse(*shlex.split(pods[role]["readinessProbe"]["exec"]["command"][-1])[1:])
        assert (probe["url"], probe["worker"]) == (f"disagg-control:{http}", "$POD")


def test_the_manifests_store_fits_its_pod_and_its_volume():
    objects = {o["metadata"]["name"]: o for o in yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text())}
    [pod] = objects["disagg-store"]["spec"]["template"]["spec"]["containers"]
    given = parse(*pod["args"])
    options = StoreOptions(
        **{name: value for name, value in given.items() if name.startswith("store_") and name != "store_id"}
    )
    volume = objects["disagg-prefixes"]["spec"]["resources"]["requests"]["storage"]
    assert options.store_disk < int(volume.removesuffix("Gi")) << 30
    assert options.memory < int(pod["resources"]["requests"]["memory"].removesuffix("Gi")) << 30
    assert options.store_dir.startswith(pod["volumeMounts"][0]["mountPath"])


def test_the_parser_would_notice_a_wrong_flag():
    with pytest.raises(Exception, match="--routr"):
        parse("decode", "model", "--routr", "host:1")


def test_the_image_and_the_pods_have_what_cards_need():
    text = (LAUNCH / "Dockerfile").read_text()
    assert "-c /source/constraints.txt" in text
    assert re.search(r"PATH=\S*/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64", text)
    objects = {o["metadata"]["name"]: o for o in yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text())}
    for role in ("frontend", "router", "prefill", "decode"):
        deployment = objects[f"disagg-{role}"]["spec"]
        [container] = (pod := deployment["template"]["spec"])["containers"]
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}
        if role in ("prefill", "decode"):
            volumes = {each["name"]: each for each in pod["volumes"]}
            mounts = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
            assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"
            claim = mounts["/home/disagg/.cache"]["persistentVolumeClaim"]["claimName"]
            assert objects[claim]["kind"] == "PersistentVolumeClaim"
            assert deployment["strategy"]["rollingUpdate"]["maxSurge"] == 0
