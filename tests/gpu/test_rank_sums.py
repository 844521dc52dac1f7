"""Tensor-parallel ranks add their parts in rank order, on fake cards whose all-reduce is a ring's."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cache_manager import KVPool
from disagg.kernels.triton import TritonKernels
from disagg.models.parallel import collectives
from disagg.models.parallel.collectives import Collectives
from disagg.protocol.step import Step
from disagg.runner import load_runner
from disagg.runner.graph import GraphRunner
from tests.checkpoints import reference_logits
from tests.disagg.models.driving import TOKENS, work
from tests.gpu.comparing import MARKS, moved
from tests.gpu.fakes import TORCH_2_16, Machine

pytestmark = MARKS

RANKS = 4
WIDE = 1 << 18  # fp32 elements, of which four ranks have more than they would gather


def on_fake_cards(folder, job, *arguments, plant=""):
    """Runs job(ranks, device, *arguments) in a process for each rank. Returns the machine and the results."""
    machine = Machine(folder, RANKS, plant=plant)
    program = f"import sys, {__name__} as tests; tests.run_ranks(*sys.argv[1:])"
    command = [sys.executable, "-c", program, folder, job.__name__, *arguments]
    done = subprocess.run(command, env=os.environ | machine.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert machine.seen("fault") == []
    return machine, [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def run_ranks(folder, job, *arguments):
    def run(rank):
        torch.cuda.set_device(device := torch.device("cuda", RANKS - 1 - rank))  # no rank has its own number
        ranks = Collectives.connect(rank, RANKS, Path(folder) / "store", device)
        torch.save(globals()[job](ranks, device, *arguments), Path(folder) / f"{rank}.pt")

    forked = [multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in range(RANKS)]
    for process in forked:
        process.start()
    for process in forked:
        process.join()
    sys.exit(any(process.exitcode for process in forked))


def part_of(rank):
    return torch.randn(WIDE, generator=torch.Generator().manual_seed(rank))


def add_parts(ranks, device):
    """The sums of the parts' first 64 elements, and of all."""
    totals = [torch.ones(size, device=device) for size in (64, WIDE)]
    for total in totals:
        ranks.add(total, part_of(ranks.rank)[: len(total)].to(device))
    return [total.cpu().tolist() for total in totals]


@pytest.mark.parametrize("plant", ["", TORCH_2_16], ids=["connects at first use", "connects when made"])
def test_small_and_large_parts_are_added_in_rank_order(tmp_path, plant):
    machine, results = on_fake_cards(tmp_path, add_parts, plant=plant)
    expected = 1 + (part_of(0) + part_of(1) + part_of(2) + part_of(3))
    for small, large in results:
        assert torch.equal(torch.tensor(small), expected[:64])
        assert torch.equal(torch.tensor(large), expected)
    assert set(machine.seen("all-to-all of")) == {expected.nbytes}
    assert max(machine.seen("all-gather into")) == expected.nbytes


def score_in_company(ranks, device, model):
    """One prompt's logprobs: alone, behind a short one, and behind one so long that the ranks use shares."""
    collectives._GATHER_BYTES = RANKS * 8 * 64 * 2  # eight rows of bf16
    GraphRunner._rehearse = lambda *_: None  # it would take most of the time
    sizes = {"max_model_len": 32, "max_num_seqs": 2, "max_prefill_tokens": 2}
    runner = load_runner(model, kernels="triton", device=device, ranks=ranks, enforce_eager=True, **sizes)
    runner.attach(KVPool(runner.layout, 32, 0, device=device))
    prompt = work(1, TOKENS[:3], scored=TOKENS[1:4])
    steps = [prompt], [work(0, TOKENS[5:7]), prompt], [work(0, TOKENS[5:16]), prompt]
    return [[choice.logprob for choice in runner.launch(Step(items))()[-1].scored] for items in steps]


def test_a_prompt_on_four_ranks_has_the_same_bits_in_any_company(tmp_path, dense_model):
    machine, results = on_fake_cards(tmp_path, score_in_company, dense_model)
    alone = results[0][0]
    assert results == [[alone] * 3] * RANKS
    assert alone == pytest.approx(
        reference_logits(dense_model, TOKENS[:3]).log_softmax(1)[range(3), TOKENS[1:4]].tolist(), abs=0.1
    )
    assert set(machine.seen("all-to-all of")) == {14 * 64 * 2}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_norm_adds_the_same_bits_as_the_ordered_sum(device, dtype):
    kernels, x, weight = TritonKernels(dtype, device), torch.randn(20, 70), torch.randn(70, device=device)
    addends = (torch.randn(5, 20, 70) * 10 ** torch.randn(5, 20, 70).clamp(-3, 3)).to(dtype)
    expected = sum(addend.float() for addend in addends).to(dtype)
    total = kernels.ordered_sum(moved(addends, device))
    assert torch.equal(total.cpu(), expected)
    norms = []
    for given in (moved(addends, device), total[None]):
        residual = moved(x, device)
        norms.append(kernels.add_norm(residual, given, total.clone(), weight, 0.01))
        assert torch.equal(residual.cpu(), x + expected)
    assert torch.equal(*norms)
