"""Builds a real engine, with a cache manager but no tensors."""

import os
import random
from typing import Any, NoReturn

from disagg.protocol.costs import Costs
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.peers import PoolMap, Role, WorkerInfo
from disagg.protocol.sampling_params import SamplingParams
from disagg.worker.engine.engine import Engine
from disagg.worker.engine.sequence import Constrain

_SIZES: dict[str, Any] = {
    "page_size": 16,
    "num_pages": 1 << 16,
    "max_model_len": 1 << 20,
    "max_num_seqs": 4096,
    "chunk": 8192,
}


def no_grammars(params: SamplingParams) -> NoReturn:
    raise NotImplementedError("a fake worker has no tokenizer")


def fake_info(role: Role, model: ModelIdentity, vocab_size: int, **fields: Any) -> WorkerInfo:
    """Returns a fake worker's `WorkerInfo`. `fields` override the defaults."""
    names: dict[str, Any] = {"id": f"fake-{role}", "pid": os.getpid(), "kernels": "fake", "transport": "fake"}
    names["pool"] = PoolMap([random.randbytes(8)], [1, 0])
    return WorkerInfo(role=role, model=model, vocab_size=vocab_size, **names | _SIZES | fields)


def fake_engine(
    role: Role,
    model: ModelIdentity,
    vocab_size: int,
    step_seconds: float,
    constrain: Constrain = no_grammars,
    **fields: Any,
) -> Engine:
    """Returns a real engine for a fake worker. `fields` override the defaults of its `WorkerInfo`."""
    info = fake_info(role, model, vocab_size, **fields)
    return Engine(info, info.manager(), Costs(step_seconds, 1e-7, 1e-7, 1e-9, 1e-9), constrain)
