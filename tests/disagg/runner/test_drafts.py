"""Steps with drafts against the same tokens one at a time, and the three proposers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from disagg.checkpoint.tensors import weight_files
from disagg.errors import DisaggError
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import Proposal, SampleRequest, Step
from disagg.runner.proposers.ngram import Ngram
from disagg.settings.options import EngineOptions
from tests.disagg.kernels.batches import make_batch
from tests.disagg.models.driving import TOKENS, on_ranks, pages_of, setup, start, work

PROMPT = TOKENS[:12]  # the drafts cross a page
PENALIZED = {"seed": 3, "logprobs": 2, "repetition_penalty": 1.5, "frequency_penalty": 1.0}
NGRAM = Speculation("ngram")


def prefill(runner, sequence=1, prompt=PROMPT, **params):
    rules = setup(len(prompt), prompt, **params)
    return runner.launch(Step([work(sequence, prompt, samples=[0], setup=rules)]))()[0].drawn


def stream(sequence, tokens, first, asked=0, told=()):
    """A token and its drafts."""
    item = work(sequence, tokens, first)
    item.requests, item.drafts = [SampleRequest(row) for row in range(len(tokens))], len(tokens) - 1
    item.proposal = Proposal(asked, list(told), 1.0) if asked else None
    item.pages = pages_of(sequence)[first // 16 : -(-item.reach // 16)]
    return item


def plain(runner, count, sequence=2, **params):
    """The choices, and the slot's bytes after each."""
    choices, slots = prefill(runner, sequence, **params), []
    while len(choices) < count:
        item = stream(sequence, [choices[-1].token], len(PROMPT) + len(choices) - 1)
        choices += runner.launch(Step([item]))()[0].drawn
        slots.append(states(runner, sequence))
    return choices, slots


def states(runner, slot):
    return [runner.pool.state(spec.name)[slot].clone() for spec in runner.layout.states]


def verify(runner, accepted, **params):
    """Four drafts a step, of which so many are right, beside another stream. Yields (found, expected)."""
    expected, slots = plain(runner, 2 + sum(accepted) + len(accepted) + 4, **params)
    tokens = [choice.token for choice in expected]
    choices, _ = prefill(runner, **params), prefill(runner, 0, temperature=0)
    for step, right in enumerate(accepted):
        at = len(choices)
        drafts = [token ^ (row == right) for row, token in enumerate(tokens[at : at + 4])]
        items = [
            stream(0, [7], len(PROMPT) + step),
            stream(1, [tokens[at - 1], *drafts], len(PROMPT) + at - 1),
        ]
        output = runner.launch(Step(items))()[1]
        choices += output.drawn
        assert (output.computed, len(output.drawn)) == (len(PROMPT) + at + right, right + 1)
        yield (output.drawn, states(runner, 1)), (expected[at : len(choices)], slots[len(choices) - 2])


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "qwen3_next", "nemotron_h"])
def test_a_rejection_at_each_position_changes_no_bit(checkpoint, family):
    runner = start(checkpoint(family), kernels="native")
    for (drawn, slot), (choices, state) in verify(runner, [4, 0, 1, 2, 3, 4, 0, 0], **PENALIZED):
        assert drawn == choices
        assert all(map(torch.equal, slot, state))


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_the_other_kernels_verify_too(checkpoint, family, kernels):
    pytest.importorskip(kernels)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"max_num_seqs": 3, "max_prefill_tokens": 15, "device": device}
    runner = start(checkpoint(family), kernels=kernels, dtype="float32", speculation=NGRAM, **sizes)
    for (drawn, slot), (choices, state) in verify(runner, [1, 0, 2], temperature=0, frequency_penalty=-0.6):
        assert drawn == choices
        torch.testing.assert_close(slot, state, atol=1e-4, rtol=1e-4)


def test_ranks_verify_and_draft_alike(checkpoint, tmp_path):
    def run(ranks):
        runner = start(checkpoint("qwen3_next"), ranks=ranks, speculation=Speculation("mtp", tune=False))
        for (drawn, slot), (choices, state) in verify(runner, [2, 0, 4], **PENALIZED):
            assert drawn == choices
            assert all(map(torch.equal, slot, state))
        return drafts_after(runner, PROMPT)

    first, second = on_ranks(2, tmp_path, run)
    assert first == second


def drafts_after(runner, prompt, count=3):
    """Returns the tokens up to the second draw, and the drafts after them. The prompt comes in two chunks."""
    head = work(3, prompt[:5], setup=setup(temperature=0))
    head.following = prompt[5]
    runner.launch(Step([head]))
    [first] = runner.launch(Step([work(3, prompt[5:], 5, samples=[0])]))()[0].drawn
    [output] = runner.launch(Step([stream(3, [first.token], len(prompt), count, [*prompt, first.token])]))()
    return [*prompt, first.token, output.drawn[0].token], output.drafts


def reference_layer(folder):
    """transformers' generic prediction layer. The result gives its logits and output, for tokens[1:]."""
    from transformers.modeling_layers import MtpLayer

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    decoder = model.model
    layer = MtpLayer(model.config, type(decoder.layers[1]), type(decoder.norm), 1)
    stored = {name: t.float() for path in weight_files(folder) for name, t in load_file(path).items()}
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

    def predict(tokens, hidden):
        positions = torch.arange(len(hidden))[None]
        rotary = decoder.rotary_emb(hidden, positions[None].expand(3, 1, -1))
        mask = torch.full((len(hidden),) * 2, -torch.inf).triu(1)[None, None]
        out = layer(
            decoder.embed_tokens(torch.tensor([tokens[1:]])), hidden[None], rotary, mask, positions, None
        )[0]
        return model.lm_head(out), out

    return lambda tokens: decoder(torch.tensor([tokens]), use_cache=False).last_hidden_state[0], predict


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("kernels", ["torch", "triton"])
@torch.no_grad()
def test_the_prediction_layer_matches_transformers(checkpoint, family, kernels):
    pytest.importorskip(kernels)
    if kernels == "triton" and torch.cuda.is_available():
        pytest.skip("it runs under the interpreter")
    hidden_of, predict = reference_layer(checkpoint(family))
    sizes = {"max_num_seqs": 2, "max_prefill_tokens": 15, "speculation": Speculation("mtp", tune=False)}
    runner = start(checkpoint(family), kernels=kernels, dtype="float32", **sizes)

    hidden = hidden_of(TOKENS[:20])
    batch = make_batch([(0, 20)], [pages_of(0)], tokens=TOKENS[1:21])
    logits = runner.model.logits(runner.prediction.forward(batch, hidden))
    torch.testing.assert_close(logits, predict(TOKENS[:21], hidden)[0], atol=2e-4, rtol=1e-4)

    tokens, drafts = drafts_after(runner, TOKENS[:13], 4)
    hidden = hidden_of(tokens[:-1])
    for draft in drafts:
        logits, out = predict(tokens, hidden)
        assert draft == logits[-1].argmax()
        tokens, hidden = [*tokens, draft], torch.cat([hidden, out[-1:]])
    assert len(drafts) == 4


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, family):
    """Also after its drafts were ignored or cut short, and once it has caught up with a long prompt."""
    folder = checkpoint(family)
    runner = start(folder, speculation=Speculation("draft_model", str(folder), tune=False))
    tokens = [*TOKENS[:40], prefill(runner, prompt=TOKENS[:40], temperature=0)[0].token]
    told, drafts, accepted = 0, [], []
    for used in [0, 0, 0, 4, 1, 0, 4, 2, 4]:
        item = stream(1, [tokens[-1], *drafts[:used]], len(tokens) - 1, 4, tokens[told:])
        [output], told = runner.launch(Step([item]))(), len(tokens)
        tokens += [choice.token for choice in output.drawn]
        drafts = output.drafts
        accepted.append(len(output.drawn) - 1)
    assert accepted == [0, 0, 0, 4, 1, 0, 4, 2, 4]


@pytest.mark.parametrize(
    ("text", "keys", "drafts"),
    [
        ("abcdefg abcd", {}, "efg "),
        ("abcdefg ab", {}, "cd"),
        ("abcdefg ab", {"tune": False}, "cdefg"),
        ("xab1 ab2 xab", {}, "1 a"),
        ("ab1 ab2,ab", {}, "2,"),
        ("xab1 ab2,xab", {"prompt_lookup_max": 2}, "2,"),
        ("abababab", {}, "ababa"),
        ("abcdefg a", {}, ""),
        ("abc ab", {"prompt_lookup_min": 3}, ""),
        ("a", {}, ""),
    ],
)
def test_ngram_continues_the_latest_longest_match(text, keys, drafts):
    assert Ngram(Speculation("ngram", **keys))._continue(text, 5) == drafts


@pytest.mark.parametrize(
    ("config", "method", "max_drafts"),
    [
        ({"method": "qwen3_next_mtp", "num_speculative_tokens": 2, "moe_backend": "triton"}, "mtp", 2),
        ({"model": "[ngram]", "prompt_lookup_max": 4, "revision": None}, "ngram", 15),
        ({"model": "small", "draft_tensor_parallel_size": 1}, "draft_model", 5),
    ],
)
def test_vllms_configs_are_read(config, method, max_drafts):
    for given in (config, json.dumps(config)):
        speculation = EngineOptions(speculative_config=given).speculation()
        assert (speculation.method, speculation.max_drafts) == (method, max_drafts)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("on", "JSON object"),
        ({}, "method must be"),
        ({"method": "eagle3", "model": "x"}, "not eagle3"),
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_token": 3}, "unknown field `num_speculative_token`"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "prompt_lookup_min"),
    ],
)
def test_a_bad_config_is_refused_by_name(config, cause):
    with pytest.raises(DisaggError, match=cause):
        EngineOptions(speculative_config=config)
