"""Drives a runner's model without a scheduler."""

import random
from concurrent.futures import ThreadPoolExecutor

import torch

from cache_manager import KVPool
from disagg.kernels.torch_set import TorchKernels
from disagg.models.parallel.collectives import Collectives
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Growth, SampleRequest, SeqInput, SeqSetup, Step, Streams
from disagg.runner import load_runner
from tests.disagg.kernels.batches import make_batch

PAGES_EACH = 8
SEQUENCES = 4


def random_tokens(count, seed=0, vocab_size=500):
    return random.Random(seed).choices(range(vocab_size), k=count)


TOKENS = random_tokens(61)
CHUNKS = (1, 36, 2, 17, 1, 1, 3)  # shorter and longer than a convolution, across pages, and decoding


def start(folder, **options):
    """A runner whose pool is full of NaN, so that reading what was never written shows."""
    torch.set_num_threads(1)  # on tiny tensors and shared cores, more only spin
    runner = load_runner(folder, max_model_len=PAGES_EACH * 16, **options)
    pool = KVPool(
        runner.layout,
        PAGES_EACH * SEQUENCES,
        SEQUENCES if runner.layout.states else 0,
        *[PAGES_EACH * SEQUENCES for _ in runner.layout.groups.windows],
        device=runner.kernels.device,
    )
    pool.buffer.fill_(255)
    runner.attach(pool)
    return runner


def window_pages_of(sequence):
    """A window's pages are numbered unlike the others, so that reading the wrong table shows."""
    return pages_of(sequence)[::-1]


def pages_of(sequence):
    """Each of the sequences has its own slot, and its own scattered pages."""
    return list(range(sequence, PAGES_EACH * SEQUENCES, SEQUENCES))[::-1]


def setup(num_prompt=0, history=(), **params):
    return SeqSetup(SamplingParams(**params), num_prompt, list(history))


def work(sequence, tokens, first=0, *, samples=(), scored=(), setup=None, windows=()):
    """Scores `scored[i]` after `tokens[i]`, and draws `samples` after the last. Position 0 sets it up.

    `windows` are those of the model's layout.
    """
    end = first + len(tokens)
    requests = [SampleRequest(row, token=token) for row, token in enumerate(scored)]
    requests += [SampleRequest(end - first - 1, sample) for sample in samples]
    setup = setup or (None if first else SeqSetup(SamplingParams(temperature=0, logprobs=0), 0))
    listed = slice(0 if setup else first // 16, -(-end // 16))
    pages, of_windows = pages_of(sequence)[listed], [window_pages_of(sequence)[listed] for _ in windows]
    return SeqInput(sequence, first, tokens, pages, sequence, requests, setup, windows=of_windows)


def streams(*sequences, inputs=(), **columns):
    """A step in which these sequences go on from their last draw, with all their pages."""
    growth = [Growth(each, PAGES_EACH * 16, pages_of(each), each) for each in sequences]
    return Step(list(inputs), streams=Streams(list(sequences), **columns), growth=growth)


def step_logits(runner, items):
    spans, sequences = [(item.start, item.end) for item in items], [item.sequence for item in items]
    tokens = [token for item in items for token in item.tokens]
    windows = {key: list(map(window_pages_of, sequences)) for key in runner.layout.groups.windows}
    batch = make_batch(spans, list(map(pages_of, sequences)), sequences, tokens, windows=windows)
    return runner.model.logits(runner.model.forward(batch))


def forced_logits(runner, tokens=TOKENS, chunks=CHUNKS, between=lambda: None):
    """The logits after every token, computed a chunk a step."""
    assert sum(chunks) == len(tokens)
    logits, first = [], 0
    for count in chunks:
        logits.append(step_logits(runner, [work(1, tokens[first : first + count], first)]))
        first += count
        between()
    return torch.cat(logits)


def together(job, items):
    """job(item) for all at once, as collectives need."""
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(job, items))


def on_ranks(size, scratch, job, whole_experts=False):
    """job(ranks) for every rank of one Gloo group."""
    rest = size, scratch / "store", "cpu", whole_experts
    return together(lambda rank: job(Collectives.connect(rank, *rest)), range(size))


def fuse_sums_into_norms(monkeypatch):
    """Makes the torch kernels sum the ranks' parts within a norm. Returns a list that each sum adds to."""
    fused = []

    def add_norm(self, x, addends, part, weight, eps):
        fused.append(len(addends))
        x += addends.sum(0)
        part.zero_()
        return self.rms_norm(x, weight, eps)

    monkeypatch.setattr(TorchKernels, "add_norm", add_norm, raising=False)
    monkeypatch.setattr(TorchKernels, "ordered_sum", lambda _, addends: addends.sum(0), raising=False)
    return fused
