"""Compiles, with no driver, the very kernels that published models launch: `python -m tests.gpu.compiling`.

Tensors are on torch's meta device. They have no values, so a step that reads one on the host, which a graph
could not hold, fails here too. For each kernel it prints the most that any of its variants takes. It
fails if one breaks a rule of `faults`.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from cache_manager import KVPool
from disagg.models.adapters import AdapterLimits, AdapterSlots
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.speculation import Speculation
from disagg.runner.graph import GraphRunner
from tests.gpu import lone_launches
from tests.gpu.compiled_models import ADAPTED, DRAFTING, MODELS, QUANTIZED, SHARDED
from tests.gpu.published import META, loader, step, streams

SHARED_KIB = {80: 163, 90: 227, 120: 99}  # the most for one block, from CUDA's programming guide
PREFILL_ONLY = ("_prefill", "_prepare", "_prepare_channels", "_scan")
RESOURCES = ("registers", "spilled", "shared")
_SERVING = []  # holds the runner, once it has started and while it runs steps


def start(load, method=""):
    speculation = Speculation(method) if method else None
    runner = GraphRunner(load, 64, speculation, graphs=True, max_prefill_tokens=4096)
    runner.attach(KVPool(runner.layout, 1000, 64, *[1000] * len(runner.layout.groups.windows), device=META))
    return runner


def launch_steps(runner):
    """Decodes and prefills, small and large, with and without drafts, to make each choice of tiles."""
    windows, method = runner.layout.groups.windows, runner.speculation
    params = SamplingParams(top_p=0.9, logit_bias={1: 1}, presence_penalty=1, logprobs=1, prompt_logprobs=1)
    for lengths in ([1], [1] * 3, [1] * 64, [1, 1, 1999], [64], [17] * 5, [1, 1, 40]):
        work = step(lengths, params)
        for item in work.inputs:
            item.windows = [item.pages] * len(windows)
        runner.launch(work)
    asked = 2 if method else 0
    for count, drafts, inputs in ((1, 0, []), (1, 1, []), (33, 2, []), (64, 0, []), (2, 3, work.inputs[2:])):
        runner.launch(streams(count, drafts if method else 0, asked, inputs))


def serve(runner):
    """Launches the steps of `launch_steps`, and marks any kernel that they compile as late."""
    _SERVING.append(runner)
    try:
        launch_steps(runner)
    finally:
        _SERVING.clear()


def resources(compiled):
    """Bytes, but for the registers. Triton's kernels use their stack only for what they spill."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return dict(zip(RESOURCES, (int(registers), int(stack), compiled.metadata.shared), strict=True))


def waits_first(ptx):
    """Whether a kernel waits for the one before it, ahead of its first use of global memory."""
    first = re.search(r"griddepcontrol\.wait|\b(ld|st|atom|red)\.\S*global|cp\.async", ptx)
    return first[0] == "griddepcontrol.wait"


def ambiguous_globals(function):
    """Returns the names that a kernel and its callees use for constants of different values.

    Triton's key for a kernel lists its constants by name, and those of one name by their modules' addresses.
    """
    values = defaultdict(set)
    for (name, _), (value, _) in function.used_global_vals.items():
        values[name].add(repr(value))
    return [name for name, each in values.items() if len(each) > 1]


def only_compile(architecture):
    """Makes every later launch compile its kernel and not run it. Returns a table that gets their facts."""
    target, found, cached = GPUTarget("cuda", architecture, 32), {}, set()
    triton.knobs.compilation.listener = lambda *, metadata, cache_hit, **_: (
        cache_hit and cached.add(metadata["hash"])
    )
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        compiled = run(function, *arguments, grid=grid, warmup=True, **options)
        if warmup:  # the runner compiles ahead, and will launch this kernel later
            return
        assert all(0 < size < limit for size, limit in zip(grid, (2**31, 2**16, 2**16), strict=False))
        if compiled.hash not in found:
            ptx = compiled.asm["ptx"]
            facts = {
                "name": function.__name__,
                "tensor_cores": sorted({*re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx)}),
                "fp8_cores": bool(re.search(r"mma\S*\.e4m3", ptx)),
                "overlaps": compiled.metadata.launch_pdl,
                "waits_first": waits_first(ptx),
                "options": str(options),
                "cached": compiled.hash in cached,  # whether an earlier process had compiled it
                "late": bool(_SERVING),
                "ambiguous": ambiguous_globals(function),
            }
            found[compiled.hash] = facts | resources(compiled)

    triton.JITFunction.run = compile_only
    return found


def compile_all(architecture, models, dtype):
    """`models` are written NAME[/RANKS[e]][:KIND OF WEIGHT][+PROPOSER][@RANK OF ADAPTERS].

    With e, ranks hold whole experts.
    """
    found = only_compile(architecture)
    for model in models:
        model, _, adapters = model.partition("@")
        model, _, method = model.partition("+")
        model, _, kind = model.partition(":")
        name, _, tp = model.partition("/")
        ranks = int(tp.rstrip("e") or 1)
        load = loader(MODELS[name], dtype, ranks, kind=kind or "float", whole_experts="e" in tp)
        if adapters:
            load.adapters = AdapterSlots(load.kernels, AdapterLimits(8, int(adapters)))
        serve(start(load, method))
    lone_launches.launch_all(dtype)
    return list(found.values())


def faults(kernels, architecture):
    """What is wrong with these compiled kernels, in words."""
    found = []
    for kernel in kernels:
        name = kernel["name"]
        rules = {
            "takes too much shared memory": kernel["shared"] > SHARED_KIB[architecture] * 1024,
            "spills in a decode step": kernel["spilled"] and name not in PREFILL_ONLY,
            "uses no tensor cores": name in ("_prefill", "_decode", "_scan", "_attend_patches")
            and not kernel["tensor_cores"],
            "is not compiled as the runner starts": kernel["late"],
            "has a key in Triton's cache that depends on addresses": kernel["ambiguous"],
            "is launched wrongly": kernel["overlaps"] != (architecture >= 90 and name != "_copy"),
            "does not wait for the kernel before it": kernel["waits_first"] != kernel["overlaps"],
            # Two instructions might round differently, so all the built-in tiles must use the same.
            "uses another tensor-core instruction": name in ("_product", "_shrink")
            and kernel["tensor_cores"] not in ([], ["wgmma" if architecture == 90 else "mma"]),
        }
        found += [f"{name} {fault}: {kernel}" for fault, broken in rules.items() if broken]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, choices=SHARED_KIB)
    parser.add_argument("models", nargs="*", default=[*MODELS, *SHARDED, *QUANTIZED, *DRAFTING, *ADAPTED])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--json", action="store_true", help="print every variant")
    given = parser.parse_intermixed_args()
    kernels = compile_all(given.architecture, given.models, getattr(torch, given.dtype))
    if given.json:
        print(json.dumps(kernels))
        return
    row = "{:<20}{:>10}{:>11}{:>9}{:>9}".format
    print(f"Triton {triton.__version__}, sm_{given.architecture}\n" + row("kernel", "variants", *RESOURCES))
    for name in sorted({kernel["name"] for kernel in kernels}):
        variants = [kernel for kernel in kernels if kernel["name"] == name]
        print(row(name, len(variants), *(max(each[key] for each in variants) for key in RESOURCES)))
    sys.exit("\n".join(faults(kernels, given.architecture)) or 0)


if __name__ == "__main__":
    main()
