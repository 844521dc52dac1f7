"""Under `tie_word_embeddings`, the stored tensors decide what the embedding and the head are."""

import shutil

import pytest
import torch

from disagg.checkpoint.config import Config
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker.sizing import weight_bytes
from tests.checkpoints import edit_config, reference_logits
from tests.disagg.models.driving import TOKENS, forced_logits, on_ranks, start
from tests.disagg.models.test_quantized import typical_error
from tests.disagg.models.test_weights import rewrite
from tests.quantizing import quantize

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def differ_in_the_last_row(tensors):
    tensors[HEAD] = torch.cat([tensors[EMBEDDING][:-1], tensors[HEAD][-1:]])


STORED = {
    "both": lambda tensors: None,
    "nearly equal": differ_in_the_last_row,
    "equal": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
    "head": lambda tensors: tensors.pop(EMBEDDING),
    "embedding": lambda tensors: tensors.pop(HEAD),
}


def size(folder):
    spec = WorkerSpec(id="", role="decode", model=str(folder), options=EngineOptions())
    return weight_bytes(spec, Config(folder))


@pytest.mark.parametrize("stored", STORED)
def test_tables_match_transformers_and_are_held_once_if_equal(dense_model, tmp_path, stored):
    folder = shutil.copytree(dense_model, tmp_path / "model")
    edit_config(folder, tie_word_embeddings=True)
    rewrite(folder, STORED[stored])
    expected, tied = reference_logits(folder, TOKENS), stored not in ("both", "nearly equal")

    def check(ranks=None):
        runner = start(folder, dtype="float32", ranks=ranks)
        torch.testing.assert_close(forced_logits(runner), expected, atol=2e-4, rtol=0)
        assert (runner.model.head is runner.model.embedding) == tied

    check()
    on_ranks(2, tmp_path, check)
    first, second = (start(folder, kernels="native", share=True) for _ in range(2))
    assert typical_error(forced_logits(first), expected) < 0.03
    assert torch.equal(forced_logits(second), forced_logits(first))
    assert (size(folder) < size(dense_model)) == tied


@pytest.mark.parametrize("stored", ["both", "head"])
def test_a_quantized_head_is_used(dense_model, tmp_path, stored):
    folder, plain = quantize(dense_model, "gptq", tmp_path)
    for each in (folder, plain):
        edit_config(each, tie_word_embeddings=True)
        rewrite(each, STORED[stored])
    assert (
        typical_error(forced_logits(start(folder, kernels="native")), reference_logits(plain, TOKENS)) < 0.03
    )
