"""Every process of a server sees the flags that change a model's files, as if the files were edited."""

import json
import shutil

from disagg import LLM, SamplingParams, StructuredOutputsParams
from tests.checkpoints import edit_config
from tests.disagg.models.driving import random_tokens
from tests.e2e.cluster import serve, wait_for

CONFIG = {"rms_norm_eps": 0.5}
SAMPLING = {"temperature": 0, "max_new_tokens": 6}
PROMPT = random_tokens(200, 3)
DIGITS = StructuredOutputsParams(regex="[0-9]{40}")


def test_flags_give_what_edited_files_give(dense_model, tmp_path):
    edited = shutil.copytree(dense_model, tmp_path / "edited")
    edit_config(edited, **CONFIG)
    bare = shutil.copytree(dense_model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    flags = {"tokenizer": dense_model, "hf_overrides": CONFIG, "override_generation_config": SAMPLING}
    flags |= {"download_dir": tmp_path / "downloads", "store_memory": "64M"}
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0, structured_outputs=DIGITS)

    def answer(model, **options):
        with LLM(str(model), prefill=0, **options) as llm:
            return llm.generate([PROMPT], params)[0].outputs[0]

    expected = answer(edited)
    assert answer(bare, **flags) == expected

    words = [
        f"--{name}={json.dumps(value) if isinstance(value, dict) else value}" for name, value in flags.items()
    ]
    with serve(bare, "--prefill", 0, *words) as server:
        wait_for(lambda: server.status()["stores"])
        body = {"prompt": PROMPT, "structured_outputs": {"regex": DIGITS.regex}, "return_token_ids": True}
        [served] = server.call("/v1/completions", body | {"logprobs": 0})["choices"]
    assert served["token_ids"] == list(expected.token_ids)
    assert sum(served["logprobs"]["token_logprobs"]) == expected.cumulative_logprob
    assert not flags["download_dir"].exists()
