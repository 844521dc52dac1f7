"""Ranks that hold whole experts."""

from itertools import product

import pytest
import torch

from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.kernels.native import instruction_sets
from disagg.models.loader import Formats
from disagg.models.outline import outline
from disagg.models.parallel.collectives import Collectives
from disagg.models.parallel.experts import busiest_share
from disagg.planning import profiles
from disagg.planning.workload import Workload
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from tests.checkpoints import FAMILIES, make_checkpoint, reference_logits
from tests.disagg.models.driving import TOKENS, forced_logits, on_ranks, start
from tests.disagg.models.test_quantized import typical_error
from tests.quantizing import quantize

native = pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
MIXTURES = [family for family, (_, sizes) in FAMILIES.items() if any("experts" in option for option in sizes)]


def on_whole_experts(size, scratch, folder, **options):
    """Returns each rank's logits."""
    return on_ranks(size, scratch, lambda ranks: forced_logits(start(folder, ranks=ranks, **options)), True)


@pytest.mark.parametrize("family", MIXTURES)
def test_ranks_match_transformers_and_each_other(checkpoint, tmp_path, family):
    first, second = on_whole_experts(2, tmp_path, checkpoint(family), dtype="float32")
    assert (first - reference_logits(checkpoint(family), TOKENS)).abs().max() < 2e-4
    assert torch.equal(first, second)


def test_a_rank_packs_only_its_own_experts(checkpoint):
    whole, last = (
        start(checkpoint("mixtral"), dtype="float32", ranks=ranks).model.stack.blocks[1].layers[0].experts
        for ranks in (Collectives(), Collectives(3, 4, whole_experts=True))
    )
    assert len(last) == 2
    assert torch.equal(last[0][1].weight, whole[6][1].weight)


def test_latent_experts_whose_width_does_not_divide_run_whole(tmp_path):
    options = {"moe_intermediate_size": 42, "moe_latent_size": 32, "mlp_bias": True}
    folder = make_checkpoint("nemotron_h_moe", tmp_path, **options)
    with pytest.raises(DisaggError, match=r"moe_intermediate_size \(42\); --enable-expert-parallel"):
        outline(Config(folder), tp=4)
    assert outline(Config(folder), tp=4, whole_experts=True).weights == outline(Config(folder)).weights
    logits = on_whole_experts(4, tmp_path, folder, dtype="float32")[0]
    assert (logits - forced_logits(start(folder, dtype="float32"))).abs().max() < 2e-4


@native
@pytest.mark.parametrize("name", ["awq", "compressed-nvfp4"])
def test_groups_that_slices_would_cut_stay_whole(tmp_path, name):
    source = make_checkpoint("minimax_m2", tmp_path / "source", intermediate_size=96)
    folder, plain = quantize(source, name, tmp_path)
    with pytest.raises(DisaggError, match=r"w2: 24 inputs .*; --enable-expert-parallel"):
        start(folder, ranks=Collectives(1, 4))
    logits = on_whole_experts(4, tmp_path, folder, kernels="native")[0]
    assert typical_error(logits, reference_logits(plain, TOKENS)) < 0.1


@native
@pytest.mark.parametrize("kind", [None, "int8"])
def test_native_ranks_do_not_depend_on_chunking(checkpoint, tmp_path, kind):
    folder = checkpoint("glm4_moe")

    def run(ranks):
        runner = start(folder, kernels="native", ranks=ranks, formats=Formats(kind))
        return torch.equal(forced_logits(runner), forced_logits(runner, chunks=[len(TOKENS)]))

    assert on_ranks(4, tmp_path, run, whole_experts=True) == [True] * 4


def test_experts_that_do_not_divide_are_refused(checkpoint):
    with pytest.raises(DisaggError, match="cannot divide 6 experts among 4 ranks"):
        outline(Config(checkpoint("qwen3_moe")), tp=4, whole_experts=True)


@pytest.mark.parametrize("chance", [0.0, 0.3, 1.0])
def test_the_busiest_ranks_share_is_that_of_all_outcomes(chance):
    expected = sum(
        chance ** sum(read) * (1 - chance) ** (6 - sum(read)) * max(map(sum, (read[:2], read[2:4], read[4:])))
        for read in product([0, 1], repeat=6)
    )
    assert busiest_share(6, chance, 3) == pytest.approx(expected / 2)


def test_a_plan_waits_for_the_busiest_rank_and_has_the_same_memory(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "minimax_m2", "num_hidden_layers": 8, "vocab_size": 1024, "hidden_size": 3072,'
        '"intermediate_size": 1536, "num_attention_heads": 48, "num_local_experts": 256,'
        '"num_experts_per_tok": 8}'
    )
    load, options = Workload((99, 99), (9, 9), 0, 1, 1.0, 1.0), {"speculative_config": "off"}
    sliced, whole = (
        profiles.of_card(
            WorkerSpec(id="w", role="decode", model=str(tmp_path), tp=8, options=each), "h100", load
        )
        for each in (EngineOptions(**options), EngineOptions(enable_expert_parallel=True, **options))
    )
    assert whole.num_pages == sliced.num_pages
    assert 1.03 < whole.decode.step / sliced.decode.step < 1.15
