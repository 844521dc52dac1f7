import json
import re
import shlex
from pathlib import Path

import pytest

from disagg import DisaggError, cli

YARN = '{"rope_type": "yarn", "factor": 4.0}'


def parse(line, name="serve"):
    params = cli.build([name]).commands[name].make_context(name, shlex.split(line)).params
    given = {key: value for key, value in params.items() if value not in (None, (), [], False)}
    return {key: [*value] if isinstance(value, tuple) else value for key, value in given.items()}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("M -tp 2 --block_size=32 --dtype half", {"tp": 2, "page_size": 32, "dtype": "float16"}),
        ("--model M -dp 4 --max-model-len -1 --no-async-scheduling -O3", {"decode": 4}),
        ("M --served-model-name a b --api-key k l", {"served_model_name": ["a", "b"], "api_key": ["k", "l"]}),
        ("--served-model-name a M --port 1", {"served_model_name": ["a"], "port": 1}),
        ("--api-key k --served-model-name a b M", {"served_model_name": ["a", "b"], "api_key": ["k"]}),
        ("--config t.toml --api-key k M", {"config": Path("t.toml"), "api_key": ["k"]}),
        ("M --hf-token --dry-run --kv-offloading-size 0", {"dry_run": True}),
        ("M --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("M --block-size 8 --page-size 4 --cudagraph-capture-sizes 1 2 -cc.mode=3", {"page_size": 4}),
        (
            "M -q gptq_marlin --kv-cache-dtype fp8_e4m3",
            {"quantization": "published", "kv_cache_dtype": "fp8"},
        ),
        ("M --quantization mxfp4", {"quantization": "published"}),
        (f"M --rope-scaling '{YARN}'", {"hf_overrides": f'{{"rope_scaling": {YARN}}}'}),
        (
            "M -sc.method mtp --spec-tokens 2",
            {"speculative_config": '{"num_speculative_tokens": 2, "method": "mtp"}'},
        ),
        (
            "M --speculative_config off --chat-template=a_b.c",
            {"speculative_config": "off", "chat_template": "a_b.c"},
        ),
        (
            "M --mamba_ssm_cache_dtype float32 --reasoning-parser-plugin p.py --reasoning-parser nano_v3 -ep",
            {"reasoning_parser": "nemotron_v3", "enable_expert_parallel": True},
        ),
    ],
)
def test_spellings(line, expected):
    assert parse(re.sub(r"\bM\b", "o/m", line)) == expected | {"model": "o/m"}


def test_an_ignored_flag_gets_one_line(caplog):
    parse("M --trust-remote-code --pipeline-parallel-size 1 --skip-mm-profiling")
    assert [message.split()[1] for message in caplog.messages] == [
        "--trust-remote-code",
        "--pipeline-parallel-size",
        "--skip-mm-profiling",
    ]


@pytest.mark.parametrize(
    "flags",
    ["--headless", "--pipeline-parallel-size 2", "--model-impl transformers", "--runner pooling"],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_its_reason(flags):
    with pytest.raises(DisaggError, match=f"{flags.split()[0]} cannot be honoured: .{{15}}"):
        parse(f"M {flags}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-dp 8 --enable-expert-parallel", "give -tp 8"),
        ("-ep --data_parallel_size=8", "give -tp 8"),
        ("-dp 4 --data-parallel-size-local 2", "all its workers on this host"),
        ("-dp 4 --data-parallel-backend ray", "workers on this host"),
        ("--distributed-executor-backend external_launcher", "its own ranks"),
        ("--dtype half --kv-cache-dtype bfloat16", "has --dtype"),
    ],
)
def test_flags_that_would_take_another_meaning_are_refused(flags, cause):
    with pytest.raises(DisaggError, match=cause):
        parse(f"M {flags}")


@pytest.mark.parametrize(
    "flags", ["-dp 1 -ep", "-dp 2 --no-enable-expert-parallel", "-dp 2 --data-parallel-size-local 2"]
)
def test_replicas_that_mean_the_same_are_accepted(flags):
    assert parse(f"M {flags}")["decode"] == int(flags.split()[1])


def test_vllms_config_file(tmp_path):
    path = tmp_path / "vllm.yaml"
    path.write_text(
        "model: M\nport: 1\ntensor_parallel_size: 2\ntrust-remote-code: true\nserved-model-name: [a, b]\n"
        "hf-overrides:\n  rope_theta: 5\n"
    )
    given = parse(f"--config {path} --port 2")
    assert json.loads(given.pop("hf_overrides")) == {"rope_theta": 5}
    assert given == {"model": "M", "port": 2, "tp": 2, "served_model_name": ["a", "b"]}
    assert (
        parse(f"o/n --config={path}")["model"] == parse(f"--config {path} --api-key k o/n")["model"] == "o/n"
    )
    assert parse(f"--config {path} --api-key k l")["api_key"] == ["k", "l"]


@pytest.mark.parametrize("name", ["serve", "run-batch", "decode", "generate"])
def test_help_is_grouped_and_fits_80_columns(name, capsys):
    assert cli.build([name]).main([name, "--help"], "disagg", standalone_mode=False) == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert {"Options:", "Files:", "Engine:"} <= set(lines)
    assert "  --max-num-batched-tokens" in {line[:26] for line in lines}
