"""The floor of a run: the min time that its work could take on the local CPU, in bf16 and without drafts."""

import ipaddress
import math
from itertools import accumulate
from pathlib import Path
from urllib.parse import urlsplit

from disagg.bench.floor import Machine
from disagg.bench.serve.results import Run
from disagg.checkpoint.config import Config
from disagg.checkpoint.size import count_weights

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


def add_floor(run: Run, config: Config, machine: Machine) -> None:
    """Adds to a run's metrics the tokens a second that the floor allows, and the run's time over the floor.

    The floor assumes that each prompt takes one step, and that each decode step has as many streams as ever
    ran at once. A step takes max(weight read, GEMMs) + max(cache read, attention), as in `disagg bench step`.
    """
    streams = [each for each in run.streams if each.times]
    own = [each for each in streams if not each.intruder]
    if run.workload in _PACED or not own or not (rate := run.metrics.get("tokens_per_s")):
        return
    table = config.size("vocab_size") * config.size("hidden_size")
    unread = 0 if config.flag("tie_word_embeddings") else table  # a step does not read an untied embedding
    body, heads = count_weights(config, 1) - unread - table, config.size("num_attention_heads")
    width = config.layer_types().count("full_attention") * config.head_dim
    token_bytes, pair_flops = (
        2 * _BYTES * width * config.size("num_key_value_heads", heads),
        4 * width * heads,
    )

    def products(tokens: float, draws: float) -> float:
        weights = _BYTES * (count_weights(config, tokens) - unread)
        return machine.seconds(weights, 2 * (tokens * body + draws * table))

    tokens = sum(len(each.times) for each in own)
    # Leave out a long prompt that ended after the period over which `rate` was measured. It may have waited
    # throughout, and so have taken none of that time.
    streams = [each for each in streams if not each.intruder or each.times[-1] <= tokens / rate]
    seconds = context = 0.0
    for each in streams:
        cached, prompt, answer = each.cached_tokens or 0, each.prompt_tokens, len(each.times) - 1
        pairs = (prompt**2 - cached**2) / 2
        seconds += products(prompt - cached, 1) + machine.seconds(prompt * token_bytes, pairs * pair_flops)
        context += answer * (prompt + answer / 2)
    changes = sorted(change for each in own for change in ((each.sent, 1), (each.times[-1], -1)))
    lanes = max(accumulate(change for _, change in changes))
    if steps := math.ceil((decoded := sum(len(each.times) - 1 for each in streams)) / lanes):
        seconds += steps * products(decoded / steps, decoded / steps)
    seconds += machine.seconds(context * token_bytes, context * pair_flops)
    floor = tokens / seconds
    run.metrics |= {"floor_tokens_per_s": floor, "over_floor": floor / rate}
