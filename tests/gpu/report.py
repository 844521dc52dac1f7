"""`make test-gpu`: runs each part within a time limit, goes on after a failure, and writes one report.

Each part's result is kept beside the report, so parts that are run one at a time add up to the same report.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PART_SECONDS = 450
_PYTEST = "pytest -q -rfEs --tb=short -m gpu"
_KERNELS = "torch triton msgspec huggingface_hub psutil xxhash"
_SERVER = f"{_KERNELS} zmq tokenizers jinja2"
_BENCH = f"{_SERVER} typer rich"
_HTTP = f"{_BENCH} starlette uvicorn uvloop"
# It kills the prefill worker, freezes the decode worker, and fails if any answer differs from the calm one's.
_CHAOS = "disagg bench chaos hybrid --policy strict --streams 32 --duration 40 --interval 20"
_STEP = "disagg bench step qwen3.5-0.8b --device cuda --no-torch --cases 1/256,16/256,64/1024,+2048,+8192"


class Part(NamedTuple):
    command: str  # after `python -m`
    modules: str  # that it needs
    cards: int = 1
    says: tuple[str, ...] = ()  # what its output must hold, where its exit status tells nothing


PARTS = {
    "kernels": Part(
        f"{_PYTEST} tests/gpu/test_kernels.py tests/gpu/test_recurrent.py tests/gpu/test_sampler.py"
        " tests/gpu/test_rank_sums.py tests/gpu/test_windows.py tests/gpu/test_latents.py"
        " tests/gpu/test_prediction.py",
        f"{_KERNELS} pytest transformers",
    ),
    "products": Part(
        f"{_PYTEST} tests/gpu/test_product.py tests/gpu/test_tune.py", f"{_BENCH} pytest transformers"
    ),
    "models": Part(
        f"{_PYTEST} tests/gpu/test_runner.py tests/gpu/test_drafts.py", f"{_KERNELS} pytest transformers"
    ),
    "bits": Part(f"{_PYTEST} tests/gpu/test_same_bits.py -k not(drafts)", f"{_HTTP} pytest transformers"),
    "drafts": Part(f"{_PYTEST} tests/gpu/test_same_bits.py -k drafts", f"{_HTTP} pytest transformers"),
    "adapters": Part(
        f"{_PYTEST} tests/gpu/test_lora.py tests/gpu/test_adapter_steps.py",
        f"{_SERVER} pytest transformers peft",
    ),
    "transports": Part(f"{_PYTEST} tests/transfer/test_contract.py", f"{_KERNELS} pytest transformers"),
    "handoff": Part(
        f"{_PYTEST} tests/gpu/test_handoff.py -k not(two_cards)", f"{_SERVER} pytest transformers"
    ),
    "cards": Part(f"{_PYTEST} tests/gpu/test_handoff.py -k two_cards", f"{_SERVER} pytest transformers", 2),
    "doctor": Part("disagg doctor", _BENCH, 1, ("cuda yes", "triton yes", "tcp yes", "auto yes")),
    "server": Part(_CHAOS, f"{_HTTP} aiohttp", 1, ("pause for a kill", "pause for a freeze")),
    "steps": Part(f"{_STEP} --profile", _BENCH),
    "peer": Part(f"{_STEP} --transformers", f"{_BENCH} transformers"),
    "transfers": Part("disagg bench transfer --device cuda", _BENCH),
}


def run(command, seconds=PART_SECONDS):
    """The verdict and the output. Whatever the command has started ends with it."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            verdict = "failed" if child.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = f"failed: stopped after {seconds:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0)
        return verdict, output.read()


def cards():
    program = "from torch.cuda import *; [print('card', get_device_name(n)) for n in range(device_count())]"
    lines = run([sys.executable, "-c", program])[1].splitlines()
    return [line.removeprefix("card ") for line in lines if line.startswith("card ")]


def versions():
    found = [f"Python {platform.python_version()}"]
    for name in ("torch", "triton", "transformers", "nixl"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    with contextlib.suppress(OSError):
        found.append(Path("/proc/driver/nvidia/version").read_text().partition("\n")[0])
    return ", ".join(found)


def outcome(part, present):
    if missing := [name for name in part.modules.split() if not importlib.util.find_spec(name)]:
        return f"skipped: Python lacks {', '.join(missing)}", ""
    if len(present) < part.cards:
        return f"skipped: it needs {part.cards} GPUs, and torch sees {len(present)}", ""
    began = time.monotonic()
    verdict, output = run([sys.executable, "-u", "-m", *part.command.split()], PART_SECONDS)
    unsaid = [words for words in part.says if words not in " ".join(output.split())]
    if unsaid and verdict == "passed":
        verdict = f"failed: it does not say {', '.join(unsaid)}"
    return f"{verdict} ({time.monotonic() - began:.0f} s)", output


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--folder", type=Path, default=Path("build/gpu"))
    given = parser.parse_args(arguments)
    if unknown := set(given.parts) - PARTS.keys():
        parser.error(f"no part is named {', '.join(sorted(unknown))}: choose from {', '.join(PARTS)}")
    present, verdicts, report = cards(), [], given.folder / "report.md"
    given.folder.mkdir(parents=True, exist_ok=True)
    machine = f"Cards: {', '.join(present) or 'none'}. {versions()}."
    for name in given.parts or PARTS:
        verdict, output = outcome(PARTS[name], present)
        verdicts.append(verdict)
        print(f"{name}: {verdict}", flush=True)
        shown = f"\n```text\n$ python -m {PARTS[name].command}\n{output}```\n" * bool(output)
        (given.folder / f"{name}.part").write_text(
            f"## {name}: {verdict}\n\n{time.strftime('%F %R')}. {machine}\n{shown}"
        )
        kept = (given.folder / f"{each}.part" for each in PARTS)
        report.write_text(
            "\n".join(["# GPU report\n", *(path.read_text() for path in kept if path.exists())])
        )
    print(f"The report is {report}")
    return any(each.startswith("failed") for each in verdicts) or not any(
        each.startswith("passed") for each in verdicts
    )


if __name__ == "__main__":
    sys.exit(int(main()))
