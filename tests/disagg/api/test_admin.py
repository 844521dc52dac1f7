"""The routes for operators and trainers, on a real front end and router with a scripted worker."""

import asyncio
import base64
import contextlib
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from disagg.bundles import files
from disagg.checkpoint.hub import resolve
from disagg.cli.status import command as status_command
from disagg.settings.lora_modules import LoraModule
from tests.disagg.api.served import Served, until

ADMIN = {"authorization": "Bearer root"}
ALL_ON = {"admin_key": "root", "weight_transfer_config": '{"backend": "gloo"}', "enable_sleep_mode": True}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
GETS = ("/is_paused", "/is_sleeping", "/server_info", "/get_world_size", "/weight_info")
POSTS = (
    *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/pause", "/resume", "/sleep", "/wake_up"),
    *("/reset_prefix_cache", "/reset_encoder_cache", "/reset_mm_cache", "/abort_requests"),
    *("/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/finish_weight_update"),
    *("/shutdown_weight_transfer_engine", "/update_weight_version", "/update_weights_from_disk"),
)
CALLS = [*((path, None) for path in GETS), *((path, {}) for path in POSTS)]


@pytest.fixture(scope="module")
def shared(smollm):
    with contextlib.closing(Served(resolve(str(smollm)), adapter_slots=2, **ALL_ON)) as server:
        yield server


@pytest.fixture
def admin(shared):
    """A server with every route on. It is awake and has no adapters when a test begins."""
    yield shared
    post(shared, "/wake_up")
    for card in shared.ask("/v1/models")[1]["data"][1:]:
        post(shared, "/v1/unload_lora_adapter", lora_name=card["id"])


def post(server, path, **body):
    return server.ask(path, body or b"", ADMIN)


def write_adapter(folder, value=1.0):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    shapes = {"A": (1, 576), "B": (576, 1)}
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    tensors = {name.format(side): np.full(shape, value, np.float32) for side, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def load(server, name, path, **more):
    return post(server, "/v1/load_lora_adapter", lora_name=name, lora_path=path, **more)


def adapter_of(server, **body):
    """The digest of the adapter with which a completion was submitted."""
    assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1} | body)[0] == 200
    return server.submitted[-1].resolved.adapter


def test_every_route_is_off_by_default_and_names_its_flag(server):
    for path, body in CALLS:
        status, reply = server.ask(path, body)
        assert status == 404, path
        assert "--admin-key" in reply["error"]["message"], path


def test_the_admin_key_alone_turns_on_only_the_routes_for_adapters(serve):
    server = serve(admin_key="root")
    assert [path for path, body in CALLS if server.ask(path, body, ADMIN)[0] != 404] == [*POSTS[:2]]
    assert "--enable-lora" in load(server, "a", "/a")[1]["error"]["message"]


def test_every_route_needs_the_admin_key(serve):
    server = serve(api_key="client", **ALL_ON)
    for path, body in CALLS:
        assert server.ask(path, body)[0] == 401, path
        assert server.ask(path, body, {"x-api-key": "client"})[0] == 403, path


@pytest.mark.parametrize(
    ("credentials", "status"), [(b"anyone:root", 200), (b"root:wrong", 403), (b"root", 403), (None, 403)]
)
def test_the_key_may_be_the_password_of_http_basic(admin, credentials, status):
    token = base64.b64encode(credentials).decode() if credentials else "\xff no base64"
    assert admin.ask("/is_paused", None, {"authorization": f"Basic {token}"})[0] == status


def test_an_adapter_is_a_model_of_every_api(admin, tmp_path):
    path = write_adapter(tmp_path)
    assert load(admin, "team/sql", path) == (200, "Success: LoRA adapter 'team/sql' added successfully.")
    base, card = admin.ask("/v1/models")[1]["data"]
    assert base["id"] == card["parent"] == "tiny"
    assert card["root"] == path
    assert admin.ask("/v1/models/team/sql")[1] == card
    assert admin.ask("/v1/models", None, {"anthropic-version": "1"})[1]["last_id"] == "team/sql"
    digest = adapter_of(admin, model="team/sql")
    assert digest
    for route, body in {
        "/v1/chat/completions": CHAT,
        "/v1/messages": CHAT,
        "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
        "/inference/v1/generate": {"token_ids": [1], "sampling_params": {"max_tokens": 2}},
    }.items():
        assert admin.ask(route, body | {"model": "team/sql"})[1]["model"] == "team/sql", route
        assert admin.submitted[-1].resolved.adapter == digest, route
    assert admin.ask("/tokenize", {"model": "team/sql", "prompt": "a"})[0] == 200
    assert admin.ask("/health")[1]["adapters"] == 1


def test_only_the_model_field_chooses_an_adapter(admin, tmp_path):
    load(admin, "a", write_adapter(tmp_path))
    digest = adapter_of(admin, model="a")
    assert adapter_of(admin, adapter=digest) == ""
    admin.ask(
        "/inference/v1/generate", {"token_ids": [1], "sampling_params": {"max_tokens": 1, "adapter": digest}}
    )
    assert admin.submitted[-1].resolved.adapter == ""


def test_a_name_is_replaced_only_in_place_and_is_gone_once_unloaded(admin, tmp_path):
    load(admin, "a", write_adapter(tmp_path))
    first = adapter_of(admin, model="a")
    assert "load_inplace" in load(admin, "a", write_adapter(tmp_path, 2.0))[1]["error"]["message"]
    assert adapter_of(admin, model="a") == first
    assert load(admin, "a", str(tmp_path), load_inplace=True)[0] == 200
    assert adapter_of(admin, model="a") != first
    assert post(admin, "/v1/unload_lora_adapter", lora_name="a")[0] == 200
    assert admin.ask("/v1/completions", {"prompt": "a", "model": "a"})[0] == 404
    assert post(admin, "/v1/unload_lora_adapter", lora_name="a")[0] == 404


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/load_lora_adapter", {"lora_name": "a"}, "lora_path"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": ""}, "lora_path"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "/no/such/folder"}, "lora_path"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "/a\0b"}, "lora_path"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "/" + "a" * 9000}, "lora_path"),
        ("/v1/load_lora_adapter", {"lora_name": "tiny", "lora_path": "/a"}, "lora_name"),
        ("/v1/load_lora_adapter", {"lora_name": "a\n", "lora_path": "/a"}, "lora_name"),
        ("/update_weights_from_disk", {"model_path": "/no/such/folder"}, "model_path"),
        ("/update_weight_version", {"new_version": ""}, "weight_version"),
        ("/finish_weight_update", {"baseline": {"a": "b"}}, "baseline"),
        ("/abort_requests", {"request_ids": "a"}, "request_ids"),
        ("/pause?mode=freeze", {}, "mode"),
        ("/sleep?level=3", {}, "level"),
        ("/wake_up?tags=all", {}, "tags"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_bad_input_names_its_field_and_changes_nothing(admin, path, body, field):
    before = admin.frontend.operations.desired
    status, reply = post(admin, path, **body)
    assert status == 400
    assert reply["error"]["param"] == field
    assert admin.frontend.operations.desired == before


def test_a_change_goes_on_when_its_client_hangs_up(admin, tmp_path, hold):
    release = hold(admin, 2)
    with contextlib.closing(admin.send("/v1/completions", {"prompt": "a", "max_tokens": 3})) as running:
        until(lambda: admin.live)
        pausing = admin.send("/pause?mode=wait", b"", ADMIN)
        until(lambda: admin.frontend.client.session.questions)
        body = {"lora_name": "late", "lora_path": write_adapter(tmp_path)}
        loading = admin.send("/v1/load_lora_adapter", body, ADMIN)
        until(lambda: len(admin.frontend.client.session.questions) == 2)
        pausing.close()
        loading.close()
        release.set()
        assert running.getresponse().status == 200
    until(lambda: admin.frontend.operations.adapter("late"))
    assert admin.ask("/is_paused", None, ADMIN)[1] == {"is_paused": True}


def test_a_request_is_aborted_by_its_id(admin, hold):
    release = hold(admin, 2)
    body = {"prompt": "a", "max_tokens": 9, "request_id": "mine"}
    with contextlib.closing(admin.send("/v1/completions", body)) as running:
        until(lambda: admin.live)
        assert post(admin, "/abort_requests", request_ids=["other"])[1]["aborted"] == 0
        assert post(admin, "/abort_requests", request_ids=["cmpl-mine"])[1]["aborted"] == 1
        assert json.load(running.getresponse())["choices"][0]["finish_reason"] == "abort"
    release.set()


def test_sleep_shows_everywhere_and_ends_when_the_cache_is_woken(admin):
    assert post(admin, "/sleep?level=2")[1] == {"status": "sleeping", "level": 2}
    status, health = admin.ask("/health")
    assert status == 200
    assert health["sleep_level"] == admin.ask("/status")[1]["sleep_level"] == 2
    assert 'sleep_state="discard_all"} 1.0' in admin.ask("/metrics")[1]
    assert post(admin, "/wake_up?tags=weights")[1] == {"status": "sleeping", "tags": ["weights"]}
    assert admin.ask("/is_sleeping", None, ADMIN)[1] == {"is_sleeping": True}
    assert post(admin, "/wake_up?tags=kv_cache")[1]["status"] == "awake"
    assert 'sleep_state="awake"} 1.0' in admin.ask("/metrics")[1]


def test_disagg_status_shows_the_adapters_the_version_and_a_pause(admin, tmp_path, capsys):
    load(admin, "[red]a", write_adapter(tmp_path))
    post(admin, "/update_weight_version", new_version="v2")
    post(admin, "/pause?mode=keep")
    status_command(url=admin.url)
    *_, version, adapters, paused = capsys.readouterr().out.splitlines()
    assert version == "version    v2"
    assert adapters == "adapters   [red]a"
    assert paused == "paused     in mode keep, until /resume"


def test_a_front_end_is_unhealthy_until_the_first_adapters_are_loaded(admin, tmp_path, monkeypatch):
    monkeypatch.setattr(admin.frontend, "_first_adapters", ["first"])
    assert admin.ask("/health")[0] == 503
    assert admin.ask("/v1/completions", {"prompt": "a", "model": "first"})[0] == 503

    async def start():
        operations = admin.frontend.operations
        with operations.staging():
            await operations.load_modules(
                await operations.stage_modules([LoraModule("first", write_adapter(tmp_path))])
            )

    asyncio.run_coroutine_threadsafe(start(), admin._loop).result()
    assert admin.ask("/health")[0] == 200
    post(admin, "/v1/unload_lora_adapter", lora_name="first")
    assert admin.ask("/health")[0] == 200


def test_the_metrics_name_the_adapters_in_use(admin, tmp_path, hold):
    load(admin, 'a"b', write_adapter(tmp_path))
    release = hold(admin, 2)
    with contextlib.closing(admin.send("/v1/completions", {"prompt": "a", "model": 'a"b'})):
        labels = r'{max_lora="2",running_lora_adapters="a\"b",waiting_lora_adapters=""}'
        until(lambda: f"vllm:lora_requests_info{labels}" in admin.ask("/metrics")[1])
        release.set()


def test_a_large_mixtures_announcement_is_not_too_large(admin):
    names = [f"model.layers.{index // 900}.mlp.experts.{index}.gate_proj.weight" for index in range(70_000)]
    info = {"names": names, "dtype_names": ["bfloat16"] * len(names), "shapes": [[2048, 7168]] * len(names)}
    assert post(admin, "/update_weight_version", new_version="1", update_info=info)[0] == 413
    assert (
        "no trainer is connected" in post(admin, "/update_weights", update_info=info)[1]["error"]["message"]
    )


def test_a_version_is_renamed(admin):
    assert post(admin, "/update_weight_version", new_version="step 7")[1]["new_version"] == "step 7"
    assert admin.ask("/weight_info", None, ADMIN)[1] == {"weight_version": "step 7"}


def test_server_info_has_what_trl_reads_and_no_key(admin):
    info = admin.ask("/server_info?config_format=json", None, ADMIN)[1]
    config = info["vllm_config"]
    assert config["weight_transfer_config"] == {"backend": "gloo"}
    assert config["lora_config"]["max_loras"] == 2
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert config["model_config"]["quantization"] is None
    assert config["model_config"]["logprobs_mode"] == "raw_logprobs"
    assert "root" not in json.dumps(info)


def test_a_long_change_keeps_no_other_changes_bundles(admin, tmp_path):
    operations = admin.frontend.operations
    load(admin, "a", write_adapter(tmp_path, 7.0))
    bundle = operations.adapter("a").bundle
    with operations.staging():
        post(admin, "/v1/unload_lora_adapter", lora_name="a")
        until(lambda: not operations.shelf.holds(bundle))


def test_weights_that_no_process_holds_are_replaced_only_by_whole_ones(serve, smollm, tmp_path):
    def update(name):
        save_file({name: np.random.default_rng().random(4)}, tmp_path / "model.safetensors")
        return post(server, "/update_weights_from_disk", model_path=str(tmp_path), weight_version=name)

    def prepare(state, sources, done):
        done("no process holds them" if state.weights == lost else None)

    server = serve(**ALL_ON)
    operations = server.frontend.operations
    update("first")
    lost = operations.desired.weights
    operations.shelf.keep_only([])
    until(lambda: not files.search(lost.digest))
    assert update("unreached")[0] == 503  # the worker still has them
    server.worker.prepare = prepare
    server.dispatcher.workers[0].sync.applied = None  # as after its restart
    until(lambda: not server.frontend.healthy)
    assert "an update must be whole" in update("partial")[1]["error"]["message"]
    shutil.copy(smollm / "config.json", tmp_path)
    assert update("whole")[0] == 200
    until(lambda: server.frontend.healthy)
