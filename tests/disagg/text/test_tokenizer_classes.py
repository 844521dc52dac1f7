"""Folders whose tokenizer.json has other rules than their class, against `AutoTokenizer`."""

import json
import shutil

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from disagg.checkpoint.hub import resolve
from disagg.checkpoint.identity import identify
from disagg.checkpoint.model_types import FAMILIES, family_of
from disagg.settings.options import FileOptions
from disagg.text import Tokenizer

TEXTS = [
    "नमस्ते दुनिया, आप कैसे हैं?",
    "สวัสดีครับ ยินดีต้อนรับ",
    "مَرْحَبًا 日本語です。",
    "👩‍👩‍👧 ok❤️ 🇳🇴",
    "def f(x):\r\n\treturn x.y[12345]  # I'LL\n\n\n    pass  ",
    "cafe\u0301 café <|endoftext|> the</s>the <s> a",
    " the",
    "whole",
]
MODEL_TYPES = [*FAMILIES, "qwen3_5_text", "qwen3_5_moe_text", "gemma3_text"]
BYTE_CLASSES = [
    *(None, "PreTrainedTokenizerFast", "TokenizersBackend", "GPT2Tokenizer", "GPTNeoXTokenizerFast"),
    *("Qwen2Tokenizer", "Qwen2TokenizerFast", "Qwen3_5Tokenizer", "LlamaTokenizerFast"),
]


@pytest.fixture(scope="module")
def unsplit():
    """A tokenizer.json that splits nothing, with merges across every place where a class would split."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=["<s>"], show_progress=False)
    pieces = [text[at : at + 3] for text in TEXTS[:-1] for at in range(len(text))]
    backend.train_from_iterator(pieces, trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    content = json.loads(backend.to_str())
    content["model"]["vocab"]["whole"] = len(content["model"]["vocab"])  # which no merge leads to
    content["model"]["ignore_merges"] = True
    return json.dumps(content)


def write(folder, content, model_type, **config):
    (folder / "tokenizer.json").write_text(content)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def assert_alike(ours, theirs):
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == theirs.encode(text), text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.eos_id == theirs.eos_token_id


# Gemma's own class, which it gets where none is named, is not byte-level.
@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        (kind, name)
        for kind in MODEL_TYPES
        for name in BYTE_CLASSES
        if name or family_of(kind).tokenizer != "GemmaTokenizer"
    ],
)
def test_a_byte_level_class_gives_transformers_ids(unsplit, tmp_path, model_type, name):
    write(tmp_path, unsplit, model_type, **({"tokenizer_class": name} if name else {}))
    assert_alike(Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    "options", [{"add_prefix_space": True}, {"auto_map": {"AutoTokenizer": ["a.B", None]}}]
)
def test_options_of_a_byte_level_class(unsplit, tmp_path, options):
    write(tmp_path, unsplit, "qwen3_5", tokenizer_class="Qwen2Tokenizer", **options)
    assert_alike(Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False))


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
@pytest.mark.parametrize("name", ["LlamaTokenizer", "CodeLlamaTokenizer", "PreTrainedTokenizerFast"])
def test_a_sentencepiece_class_gives_transformers_ids(sentencepiece, tmp_path, name, options):
    write(tmp_path, (sentencepiece / "tokenizer.json").read_text(), "llama", tokenizer_class=name, **options)
    assert_alike(Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    "options", [{}, {"tokenizer_class": "GemmaTokenizer", "add_prefix_space": True}], ids=str
)
@pytest.mark.parametrize("model_type", ["gemma3", "gemma3_text"])
def test_gemmas_class_gives_transformers_ids(sentencepiece, tmp_path, model_type, options):
    write(tmp_path, (sentencepiece / "tokenizer.json").read_text(), model_type, **options)
    assert_alike(Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


def test_another_models_tokenizer_keeps_its_own_class(unsplit, hybrid_model, tmp_path):
    write(tmp_path, unsplit, "llama", tokenizer_class="GPT2Tokenizer")
    files = FileOptions(tokenizer=str(tmp_path))
    folder = resolve(str(hybrid_model), files=files).tokenizer
    assert_alike(Tokenizer.load(folder), AutoTokenizer.from_pretrained(tmp_path))


def test_a_file_saved_with_other_rules_keeps_its_ids_and_its_digest(unsplit, hybrid_model, tmp_path):
    folders = [shutil.copytree(hybrid_model, tmp_path / name) for name in ("published", "saved")]
    for folder, pre_tokenizer in zip(folders, [pre_tokenizers.ByteLevel(), None], strict=True):
        backend = tokenizers.Tokenizer.from_str(unsplit)
        backend.pre_tokenizer = pre_tokenizer
        backend.save(str(folder / "tokenizer.json"))
    published, saved = map(Tokenizer.load, folders)
    assert saved.encode(TEXTS[0]) == published.encode(TEXTS[0])
    assert len({identify(resolve(str(folder)), None).tokenizer for folder in folders}) == 1
