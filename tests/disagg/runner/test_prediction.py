"""The multi-token-prediction layer: against references, and after hits, hand-offs and rejected drafts."""

import copy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from cache_manager.groups import PAGES, SLOTS
from disagg.checkpoint.tensors import weight_files
from disagg.errors import DisaggError
from disagg.models.parallel.sharding import pieces
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import Growth, Step, Streams
from disagg.runner.rows import Fields
from tests.checkpoints import edit_config, make_checkpoint
from tests.disagg.models.driving import TOKENS, on_ranks, pages_of, setup, start, work
from tests.quantizing import SIZES, quantize

MTP = Speculation("mtp", tune=False)
FAMILIES = ["qwen3_5", "nemotron_3"]


@pytest.fixture(scope="module")
def checkpoint(checkpoint, tmp_path_factory):
    """Also gives "nemotron_3": latent experts and a prediction layer, as Nemotron 3 Super has."""
    options = SIZES["nemotron_h_moe"] | {"num_nextn_predict_layers": 1, "moe_latent_size": 32}
    folder = make_checkpoint("nemotron_h_moe", tmp_path_factory.mktemp("nemotron_3"), **options)
    return lambda family: folder if family == "nemotron_3" else checkpoint(family)


def begin(runner, sequence, prompt, first=0, pages=None):
    """Computes `prompt` from position `first` on, and returns its greedy draw."""
    item = work(sequence, prompt[first:], first, samples=[0], setup=setup(len(prompt), temperature=0))
    pages = pages or pages_of(sequence)
    item.pages = pages[: len(item.pages)]
    [output] = runner.launch(Step([item]))()
    runner.launch(Step([], growth=[Growth(sequence, 16 * len(pages), pages, sequence)]))()
    return output.drawn[0].token


def advance(runner, sequence, drafts=(), asked=0):
    streams = Streams(
        [sequence], drafts={sequence: drafts} if drafts else {}, asked={sequence: asked} if asked else {}
    )
    return runner.launch(Step([], streams=streams))()[0]


@torch.inference_mode()
def draft_logits(runner, sequence):
    """Returns the logits of the first draft after the sequence's last draw."""
    resident, fields, layer = runner.residents[sequence], Fields(), runner.prediction
    fields.add(resident.index, resident.slot, resident.length, resident.output[-1:])
    hidden = layer.latest(torch.tensor([resident.slot], dtype=torch.int32))
    return runner.model.logits(layer.predict(runner.batch(fields), hidden))[0]


def stored_tensors(folder):
    return {name: t.float() for path in weight_files(folder) for name, t in load_file(path).items()}


def qwen_reference(model, stored):
    """transformers' generic prediction layer, as a function of the embeddings and the hidden states."""
    from transformers.modeling_layers import MtpLayer

    decoder = model.model
    layer = MtpLayer(model.config, type(decoder.layers[1]), type(decoder.norm), 1)
    names = {
        "pre_fc_norm_embedding": "enorm",
        "pre_fc_norm_hidden": "hnorm",
        "fc": "eh_proj",
        "norm": "post_norm",
    }
    own = {f"{theirs}.weight": stored[f"mtp.{ours}.weight"] for ours, theirs in names.items()}
    own |= {
        name.replace("mtp.layers.0", "mtp_block"): t for name, t in stored.items() if "mtp.layers" in name
    }
    layer.load_state_dict(own)

    def predict(embedded, hidden):
        positions = torch.arange(len(hidden))[None]
        rotary = decoder.rotary_emb(hidden, positions[None].expand(3, 1, -1))
        mask = torch.full((len(hidden),) * 2, -torch.inf).triu(1)[None, None]
        return layer(embedded[None], hidden[None], rotary, mask, positions, None)[0]

    return predict


def nemotron_reference(model, stored):
    """The layer as vLLM wires it, from copies of transformers' own blocks, which has no such layer."""
    own = {name.removeprefix("mtp.layers."): t for name, t in stored.items() if name.startswith("mtp.")}
    for name in ("up_proj", "down_proj"):
        each = [own.pop(f"1.mixer.experts.{expert}.{name}.weight") for expert in range(8)]
        own[f"1.mixer.experts.{name}"] = torch.stack(each)
    outer = ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")
    enorm, hnorm, join, final = (own.pop(f"{name}.weight") for name in outer)
    blocks = torch.nn.ModuleList(copy.deepcopy(model.model.layers[index]) for index in (2, 1))
    blocks.load_state_dict(own)

    def norm(x, weight):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, model.config.layer_norm_epsilon)

    def predict(embedded, hidden):
        x = torch.cat([norm(embedded, enorm), norm(hidden, hnorm)], 1)[None] @ join.T
        mask = torch.full((len(hidden),) * 2, -torch.inf).triu(1)[None, None]
        return norm(blocks[1](blocks[0](x, attention_mask=mask))[0], final)

    return predict


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "nemotron_3"])
@torch.no_grad()
def test_the_drafts_are_those_of_the_layer_as_it_is_trained(checkpoint, family):
    """In the reference, the pair of hidden state i and token i + 1 lies at position i."""
    folder = checkpoint(family)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    reference = nemotron_reference if family == "nemotron_3" else qwen_reference
    predict, embed = reference(model, stored_tensors(folder)), model.get_input_embeddings()
    runner = start(folder, kernels="torch", dtype="float32", speculation=MTP)
    runner.launch(Step([work(1, TOKENS[:5], setup=setup(13, temperature=0))]))()
    tokens = [*TOKENS[:13], begin(runner, 1, TOKENS[:13], 5)]
    output = advance(runner, 1, asked=4)
    tokens.append(output.drawn[0].token)
    hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]

    expected = model.lm_head(predict(embed(torch.tensor(tokens[1:])), hidden)[-1])
    torch.testing.assert_close(draft_logits(runner, 1), expected, atol=2e-4, rtol=1e-4)
    assert len(output.drafts) == 4
    for draft in output.drafts:
        last = predict(embed(torch.tensor(tokens[1:])), hidden)[-1:]
        assert draft == model.lm_head(last).argmax()
        tokens, hidden = [*tokens, draft], torch.cat([hidden, last])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prefix_serves_a_prompt_that_goes_on_differently(checkpoint, family):
    runner = start(checkpoint(family), kernels="native", speculation=MTP)
    prompt = [*TOKENS[:16], *TOKENS[40:47]]
    begin(runner, 0, prompt)
    runner.launch(Step([work(1, TOKENS[:16], setup=setup(30, temperature=0))]))()
    runner.launch(Step([work(1, TOKENS[16:30], 16)], copies=[[], [(1, 2)]]))()
    begin(runner, 2, prompt, 16, pages_of(1)[:1] + pages_of(2)[1:])
    assert torch.equal(draft_logits(runner, 2), draft_logits(runner, 0))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("right", [0, 1, 3])
def test_rejected_drafts_leave_no_trace(checkpoint, family, right):
    runner = start(checkpoint(family), kernels="native", speculation=MTP)
    for sequence in (0, 1, 2):
        begin(runner, sequence, TOKENS[:14])
    answer = [advance(runner, 0).drawn[0].token for _ in range(3)]
    for _ in range(right + 1):
        advance(runner, 1)
    output = advance(runner, 2, [token ^ (row == right) for row, token in enumerate(answer)], asked=4)
    assert len(output.drawn) == right + 1
    assert torch.equal(draft_logits(runner, 2), draft_logits(runner, 1))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)])
def test_a_hand_off_between_unlike_sizes_keeps_the_drafts(checkpoint, tmp_path, family, sizes):
    def ranks_of(size, job):
        (scratch := tmp_path / job.__name__).mkdir()
        options = {"kernels": "torch", "dtype": "float32", "speculation": MTP}
        return on_ranks(size, scratch, lambda ranks: job(start(checkpoint(family), ranks=ranks, **options)))

    def block(runner, group, number):
        pool, size = runner.pool, runner.layout.block_bytes[group]
        return pool.buffer[runner.layout.offsets(*pool.counts)[group] + number * size :][:size]

    def prefill(runner):
        runner.launch(Step([work(1, TOKENS[:20], setup=setup(21))]))()
        return runner

    def decode(runner):
        ranks = runner.model.ranks
        for group, number in (SLOTS, 1), (PAGES, pages_of(1)[0]), (PAGES, pages_of(1)[1]):
            for rank, at, to, count in pieces(runner.runs[group], len(sources), ranks.rank, ranks.size):
                block(runner, group, number)[to:][:count] = block(sources[rank], group, number)[at:][:count]
        begin(runner, 1, TOKENS[:21], 20)
        begin(runner, 2, TOKENS[:21])
        return draft_logits(runner, 1), draft_logits(runner, 2)

    sources = ranks_of(sizes[0], prefill)
    for handed_off, local in ranks_of(sizes[1], decode):
        torch.testing.assert_close(handed_off, local, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["modelopt-mixed", "block-fp8", "gptq"])
def test_a_quantized_layer_drafts_as_the_values_that_it_stands_for(checkpoint, tmp_path, family, name):
    found = []
    for folder in quantize(checkpoint(family), name, tmp_path, prediction_layer=True):
        runner = start(folder, kernels="torch", dtype="float32", speculation=MTP)
        begin(runner, 1, TOKENS[:20])
        found.append(draft_logits(runner, 1))
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("M*", "layer of linear_attention, full_attention is not"),
        ("**", "is not implemented"),
        (7, "no blocks"),
    ],
)
def test_other_blocks_in_the_layer_are_refused(checkpoint, tmp_path, pattern, cause):
    folder = shutil.copytree(checkpoint("nemotron_3"), tmp_path / "model")
    edit_config(folder, mtp_hybrid_override_pattern=pattern)
    with pytest.raises(DisaggError, match=cause):
        start(folder, speculation=MTP)


def test_a_fingerprint_names_the_layer_and_the_option_behind_it(checkpoint):
    plain, predicting = (start(checkpoint("qwen3_5"), speculation=each).fingerprint for each in (None, MTP))
    assert [name for name in plain if plain[name] != predicting[name]] == ["prediction layer"]
    assert "--speculative-config" in predicting["prediction layer"]
