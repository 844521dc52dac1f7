"""The floor of a run: the min time that its work could take on the local CPU, in bf16 and without drafts."""

import ipaddress
import math
from itertools import accumulate
from pathlib import Path
from urllib.parse import urlsplit

from disagg.bench.floor import Machine
from disagg.bench.serve.results import Run
from disagg.models.outline import Outline

_BYTES = 2  # of a bf16 value
_PACED = ("poisson", "trace")  # workloads whose arrivals, and not the server, set the rate


def local_model(url: str, model: str) -> Path | None:
    """Returns the folder of a server's model, or None if the server is remote or the model is not on disk."""
    from huggingface_hub import try_to_load_from_cache

    try:
        if (host := urlsplit(url).hostname) != "localhost" and not ipaddress.ip_address(
            host or ""
        ).is_loopback:
            return None
        config = Path(model, "config.json")
        found = str(config) if config.exists() else try_to_load_from_cache(model, "config.json")
    except ValueError:
        return None
    return Path(found).parent if isinstance(found, str) else None


def add_floor(run: Run, model: Outline, machine: Machine) -> None:
    """Adds to a run's metrics the tokens a second that the floor allows, and the run's time over the floor.

    The floor assumes that each prompt takes one step, and that each decode step has as many streams as ever
    ran at once. A step takes max(weight read, GEMMs) + max(cache read, attention), as in `disagg bench step`.
    """
    streams = [each for each in run.streams if each.times]
    own = [each for each in streams if not each.intruder]
    if run.workload in _PACED or not own or not (rate := run.metrics.get("tokens_per_s")):
        return

    def products(tokens: float, draws: float) -> float:
        weights = _BYTES * sum(matrix.elements * matrix.share_read(tokens) for matrix in model.matrices)
        return machine.seconds(weights, 2 * (tokens * model.token_products + draws * model.head_products))

    tokens = sum(len(each.times) for each in own)
    # Leave out a long prompt that ended after the period over which `rate` was measured. It may have waited
    # throughout, and so have taken none of that time.
    streams = [each for each in streams if not each.intruder or each.times[-1] <= tokens / rate]
    seconds = decode_bytes = decode_products = 0.0
    for each in streams:
        computed = each.cached_tokens or 0, each.prompt_tokens
        seconds += products(computed[1] - computed[0], 1)
        seconds += machine.seconds(model.chunk_bytes(*computed), 2 * model.attention_products(*computed))
        answer = each.prompt_tokens, each.prompt_tokens + len(each.times) - 1
        decode_bytes += model.decode_bytes(*answer)
        decode_products += model.attention_products(*answer)
    changes = sorted(change for each in own for change in ((each.sent, 1), (each.times[-1], -1)))
    lanes = max(accumulate(change for _, change in changes))
    if steps := math.ceil((decoded := sum(len(each.times) - 1 for each in streams)) / lanes):
        seconds += steps * products(decoded / steps, decoded / steps)
    seconds += machine.seconds(decode_bytes, 2 * decode_products)
    floor = tokens / seconds
    run.metrics |= {"floor_tokens_per_s": floor, "over_floor": floor / rate}
