"""A store's folder that a release really wrote gives its hits.

c2287bf wrote `released_store/store`, by serving `PROMPT` with the options and the instruction set below.
"""

import shutil
from pathlib import Path

import pytest

from disagg import LLM, SamplingParams
from disagg.kernels.native import instruction_sets
from tests.checkpoints import write_tokenizer

PROMPT = [3 + n * n % 400 for n in range(1500)]
OPTIONS = {"load_format": "dummy", "prefill": 0, "kernels": "native", "page_size": 128, "max_model_len": 2048}


@pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
def test_its_pages_and_its_state_are_read_as_they_were_meant(tmp_path, monkeypatch):
    monkeypatch.setenv("DISAGG_ISA", "portable")
    root = shutil.copytree(Path(__file__).with_name("released_store"), tmp_path / "copy")
    write_tokenizer(root / "model")

    def logprobs(llm, prompt, salt):
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=5, cache_salt=salt)
        return [logprob for _, logprob in llm.generate(prompt, params)[0].logprobs[0].top]

    with LLM(root / "model", store_dir=root / "store", store_memory="8M", **OPTIONS) as llm:
        stored = logprobs(llm, PROMPT, "")
        assert llm.status()["store_hit_tokens"] == 1408
        assert stored == pytest.approx(logprobs(llm, PROMPT, "cold"), abs=2e-6)
        # That tolerance would show a wrong cache.
        assert stored != pytest.approx(logprobs(llm, [7] * 1408 + PROMPT[1408:], "cold"), abs=2e-5)
