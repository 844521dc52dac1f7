"""Graphs on a fake card: a steady step is one upload, one graph, one download and one wait."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from disagg.protocol.speculation import Speculation
from disagg.runner import captures
from disagg.runner.warmup import Warmup
from tests.gpu.fakes import Machine
from tests.gpu.streaming import Driver, small_model
from tests.gpu.test_drafts import PROMPTS
from tests.gpu.test_runner import start

pytestmark = pytest.mark.triton

GREEDY = {"temperature": 0}
COSTLY = {"top_p": 0.9, "top_k": 20, "repetition_penalty": 1.2, "presence_penalty": 1, "logprobs": 2}
MASKED_TOKEN = 77
# For each proposer, the cases: the two streams' parameters and asks. In "masked", the second has a mask.
CASES = {
    "none": {"plain": (GREEDY, {}), "top-p and penalties": (COSTLY, {}), "masked": (COSTLY, {})},
    "mtp": {"top-p and penalties": (COSTLY, {1: 1, 2: 1}), "masked": (GREEDY, {1: 1})},
    "ngram": {"top-p and penalties": (COSTLY, {1: 1, 2: 1})},
}


def watch(events):
    """Appends to `events` each wait, and each piece of work that the host gives the card outside a graph."""
    from tests.gpu.fakes import cards, tensors

    use, replay, wait_for = tensors.use, torch.cuda.CUDAGraph.replay, cards.wait_for

    def counted_use(stream, used, name):
        on_card = [tensors.is_on_this_card(each) for each in used]
        copies = {(True, False): "upload", (False, True): "download"} if name == "copy_" else {}
        events.append(copies.get(tuple(on_card), name))
        use(stream, used, name)

    def counted_replay(graph):
        events.append("graph")
        with mock.patch.object(tensors, "use", use):
            replay(graph)

    tensors.use, torch.cuda.CUDAGraph.replay = counted_use, counted_replay
    cards.wait_for = lambda clock: (events.append("wait"), wait_for(clock))


def count_steps(model, method):
    """Runs in a process with a fake card, and prints what each case's steady step did."""
    captures.STEPS_BETWEEN_CAPTURES = 0
    speculation = None if method == "none" else Speculation(method, num_speculative_tokens=1, tune=False)
    runner = start(model, torch.device("cuda"), speculation=speculation, max_num_seqs=2, max_prefill_tokens=2)
    only = (1 << MASKED_TOKEN).to_bytes(-(-runner.model.vocab_size // 8), "little")
    watch(events := [])
    found = {}

    def launched(step):
        events.clear()
        collect = runner.launch(step)
        return collect, events[:]

    for name, (params, asked) in CASES[method].items():
        driver, masks = Driver(runner), {2: [only]} if name == "masked" else {}
        prompts = {1: (PROMPTS[1][0][:9], params), 2: (PROMPTS[2][0][:13], params)}
        _, prefill = launched(driver.plan(prompts))
        # By the step in which a stream gets its next page, its form has been captured.
        while not (step := driver.plan(asked=asked, masks=masks)).growth or "graph" not in events:
            launched(step)
        collect, launch = launched(step)
        events.clear()
        last = collect()[1].drawn[-1].token
        found[name] = {"prefill": prefill, "launch": launch, "collect": events[:], "last": last}
    print(json.dumps(found))


def on_a_fake_card(folder, function, *arguments):
    """Returns the machine, and what `function` printed in a process of that machine."""
    machine, call = Machine(folder, 1), f"tests.{function.__name__}(*sys.argv[1:])"
    command = [sys.executable, "-c", f"import sys, {__name__} as tests; {call}", *arguments]
    done = subprocess.run(command, env=os.environ | machine.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert machine.seen("fault") == []
    return machine, json.loads(done.stdout)


def capture_while_serving(model):
    """Prints the outputs of the same steps without graphs, and with graphs that are all captured late."""
    captures.STEPS_BETWEEN_CAPTURES = 0
    Warmup.first_graphs = Warmup.largest_graphs = lambda *_: []
    speculation, found = Speculation("mtp", tune=False), []
    for eager in (True, False):
        driver = Driver(start(model, torch.device("cuda"), speculation=speculation, enforce_eager=eager))
        for starting in (1, None, None, None, 2, 3):
            prompts = {starting: (PROMPTS[starting][0][-3:], PROMPTS[starting][1])} if starting else {}
            driver.run(driver.plan(prompts, {} if starting == 1 else {1: 1}))
        driver.collect()
        found.append([repr((each.drawn, each.drafts)) for own in driver.outputs.values() for each in own])
    print(json.dumps(found))


def test_a_graph_that_is_captured_while_serving_changes_no_output(tmp_path):
    """One graph is of a whole step with drafts, and one of the forward pass of drafts beside a prompt."""
    model = small_model("hybrid", tmp_path / "model")
    machine, (eager, graphed) = on_a_fake_card(tmp_path, capture_while_serving, model)
    assert graphed == eager
    assert len(set(machine.seen("replayed"))) == 2


@pytest.mark.parametrize("method", CASES)
def test_a_steady_step_is_one_upload_one_graph_one_download_and_one_wait(tmp_path, method):
    """The counted step gives a stream a new page, and is launched with earlier steps still unread."""
    _, counted = on_a_fake_card(tmp_path, count_steps, small_model("hybrid", tmp_path / "model"), method)
    assert counted.keys() == CASES[method].keys()
    for name, found in counted.items():
        assert found["launch"] == ["upload", "graph", "download"], name
        assert found["collect"] == ["wait"], name
        assert (found["last"] == MASKED_TOKEN) == (name == "masked"), name
        # A prefill this long has no graph, which shows that kernels and torch's operations are counted.
        assert {"_accept", "index_select"} <= {*found["prefill"]}, name
        assert "wait" not in found["prefill"], name
