"""Plans for a model with a sliding window."""

from dataclasses import replace

import msgspec
import pytest
import transformers

from cache_manager import CacheLayout, PartSpec
from disagg import DisaggError
from disagg.planning import profiles
from disagg.planning.profiles import Profile
from disagg.planning.search import predict
from disagg.planning.simulation import Cluster
from disagg.planning.workload import Workload
from disagg.protocol.costs import Costs
from disagg.settings.options import EngineOptions, ServerOptions
from disagg.settings.specs import WorkerSpec

COSTS = Costs(step=0.01, token=1e-6, sequence=1e-6, context=1e-12, pair=1e-12)
# One layer keeps every token, and 31 keep a window. Each takes 1 KiB a token.
LAYOUT = CacheLayout(1, 1, 256, parts=(PartSpec(31, 1, 256, window=512),))
PROFILE = Profile(COSTS, COSTS, LAYOUT, 1 << 16, 0, 1024, 64, 1, "made up", window_pages=(4096,))
STRICT = ServerOptions(policy="strict")


def streams(count, prompt, output=16):
    return Workload((prompt, prompt), (output, output), 0, count, 100.0, 100.0)


@pytest.mark.parametrize("prompt", [300, 4000, 100_000])
def test_a_hand_off_carries_only_the_window(prompt):
    link = 4e6  # so slow that the second token waits for little but the pull
    found = predict(Cluster(PROFILE, 1, 1, STRICT, link), streams(1, prompt, 2))
    assert found.gap[0] == pytest.approx(LAYOUT.prefix_bytes(prompt) / link, rel=0.1)


def test_the_windows_pages_limit_the_streams():
    def tokens_per_s(windows):
        profile = replace(PROFILE, window_pages=(windows * 33,))
        return predict(Cluster(profile, 0, 1, STRICT, 1e9), streams(32, 8000, 2000)).tokens_per_s

    assert tokens_per_s(40) == pytest.approx(32 / 0.01, rel=0.15)
    assert tokens_per_s(8) == pytest.approx(8 / 0.01, rel=0.25)


def test_a_long_prompt_needs_only_a_window_and_a_chunk():
    peak = LAYOUT.groups.peak_pages(512, 1024)
    cluster = Cluster(replace(PROFILE, window_pages=(peak,)), 1, 1, STRICT, 1e9)
    assert predict(cluster, streams(1, 100_000)).first_token[0] == pytest.approx(98 * 0.01 + 0.1, rel=0.1)
    with pytest.raises(DisaggError, match="holds 1,536 tokens, which is less than one request"):
        predict(replace(cluster, profile=replace(PROFILE, window_pages=(peak - 1,))), streams(1, 100_000))


def test_a_shared_prefix_and_earlier_turns_are_found_in_the_cache():
    load = Workload((200, 200), (50, 50), 2.0, 0, 1.0, 1.0, prefix=8000, turns=8, conversations=8)
    assert predict(Cluster(PROFILE, 1, 1, STRICT, 1e9), load).cached > 0.95


@pytest.fixture
def gemma(tmp_path):
    """A worker of Gemma 3's default config: 4 layers keep every token, and 22 a window of 4,096."""
    transformers.Gemma3TextConfig().save_pretrained(tmp_path)
    return WorkerSpec(id="", role="decode", model=str(tmp_path), options=EngineOptions())


@pytest.mark.parametrize("context", [1000, 65536])
def test_a_cards_costs_count_a_window_as_a_window(gemma, context):
    costs = profiles.of_card(gemma, "h100", streams(1, context)).decode
    read = 4096 * (4 * context + 22 * min(context, 4096))
    assert costs.context * context == pytest.approx(read / (0.75 * 3350e9), rel=0.01)
    pairs = sum(4 * at + 22 * min(at, 4096) for at in range(context))
    assert costs.pair * context**2 / 2 == pytest.approx(pairs * 4 * 8 * 256 / (0.5 * 989e12), rel=0.01)


def test_a_servers_status_gives_the_windows_pages(gemma):
    worker = {"role": "decode", "costs": msgspec.structs.asdict(COSTS), "tp": 1, "chunk": 256}
    worker |= {"page_size": 16, "page_bytes": 16 * 4 * 4096, "num_pages": 900, "num_slots": 0}
    worker |= {"max_num_seqs": 8, "num_window_pages": 300}
    assert profiles.of_server(gemma, {"workers": [worker]}, "it").windows == {4096: 300}
    with pytest.raises(DisaggError, match="another model"):
        profiles.of_server(gemma, {"workers": [worker | {"num_window_pages": 0}]}, "it")
