"""A folder with Kimi's `tiktoken.model` or Mistral's `tekken.json`, against tiktoken itself."""

import base64
import json
import random
import shutil

import pytest

from disagg import StructuredOutputsParams
from disagg.checkpoint.hub import Checkpoint, resolve
from disagg.checkpoint.identity import identify
from disagg.errors import DisaggError, InvalidRequestError
from disagg.settings.options import FileOptions
from disagg.text import Tokenizer
from disagg.text.answer import AnswerForm
from disagg.text.grammar.matching import Compiler
from disagg.text.grammar.writing import answer_grammar
from tests.disagg.checkpoint.fake_hub import files_of
from tests.disagg.checkpoint.test_hub import hub  # noqa: F401
from tests.disagg.text.test_tokenizer_classes import TEXTS

# The publisher's pattern, as its tokenization_kimi.py gives it to tiktoken.
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)
ADDED = {0: ("[BOS]", True), 1: ("[EOS]", True), 11: ("<|tool_call_begin|>", False), 255: ("[PAD]", True)}
PIECES = [
    *TEXTS,
    *"aAeé \n\r\t1'中文々の.",
    "'S",
    "the",
    "HTTPServer",
    "    ",
    "[BOS]",
    "<|tool_call_begin|>",
]


@pytest.fixture(scope="module")
def ranks(smollm):
    """SmolLM2's vocabulary, and some tokens that span a place where Kimi's pattern splits."""
    tokenizer = Tokenizer.load(smollm)
    tokens = [bytes([byte]) for byte in range(256)] + [tokenizer.piece(each) for each in range(17, 40_000)]
    tokens += [
        each.encode() for each in ("11", "111", "1111", "aA", "a'", "a'S", "a中", "中文", "中の", ".\n")
    ]
    return {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}


def write_kimi_tokenizer(folder, ranks):
    lines = (b"%b %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            len(ranks) + offset: {"content": name, "special": special, "normalized": False}
            for offset, (name, special) in ADDED.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit")


@pytest.fixture
def kimi(ranks, smollm, tmp_path):
    (folder := tmp_path / "kimi").mkdir()
    shutil.copy(smollm / "config.json", folder)
    write_kimi_tokenizer(folder, ranks)
    return folder


def test_the_ids_are_tiktokens(kimi, ranks):
    tiktoken = pytest.importorskip("tiktoken")
    ids = range(len(ranks), len(ranks) + 256)
    added = {ADDED.get(id_ - len(ranks), [f"<|reserved_token_{id_}|>"])[0]: id_ for id_ in ids}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=added)
    ours, rng = Tokenizer.load(kimi), random.Random(0)
    for text in ["".join(added), *("".join(rng.choices(PIECES, k=12)) for _ in range(500))]:
        tokens = ours.encode(text)
        assert tokens == theirs.encode(text, allowed_special="all"), text
        assert b"".join(map(ours.piece, tokens)) == text.encode()


def test_tekken_has_its_special_tokens_first(ranks, smollm, tmp_path):
    tiktoken = pytest.importorskip("tiktoken")
    shutil.copy(smollm / "config.json", tmp_path)
    config = {"pattern": PATTERN, "default_vocab_size": 5000, "default_num_special_tokens": 100}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in ranks.items()]
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab[:6000]}))
    used = {token: rank for token, rank in ranks.items() if rank < 4900}
    theirs = tiktoken.Encoding("tekken", pat_str=PATTERN, mergeable_ranks=used, special_tokens={})
    ours, text = Tokenizer.load(tmp_path), "".join(PIECES).replace("<", "")
    assert ours.encode(f"[INST]{text}") == [1, 3, *(100 + rank for rank in theirs.encode(text))]
    assert ours.eos_id == 2
    assert identify(Checkpoint("model", tmp_path), "dummy").tokenizer
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config}))
    with pytest.raises(DisaggError, match=r"tekken\.json is malformed: KeyError\('vocab'\)"):
        Tokenizer.load(tmp_path)


def test_the_config_says_which_tokens_are_special(kimi, ranks):
    tokenizer = Tokenizer.load(kimi)
    assert tokenizer.eos_id == len(ranks) + 1
    assert tokenizer.decode(range(len(ranks), len(ranks) + 256)) == "<|tool_call_begin|>"


def test_a_grammar_uses_the_vocabulary(kimi):
    grammar = answer_grammar(StructuredOutputsParams(choice=["中文 yes"]), AnswerForm())
    matcher = Compiler(Checkpoint("kimi", kimi)).matcher(grammar)
    assert matcher.consume_tokens(Tokenizer.load(kimi).encode("中文 yes"))
    assert matcher.is_accepting()


def test_the_identity_follows_the_ranks_and_the_added_tokens(kimi, ranks):
    def digest():
        return identify(Checkpoint("kimi", kimi), None).tokenizer

    first = digest()
    write_kimi_tokenizer(kimi, dict(reversed(ranks.items())))
    assert digest() == first
    config = kimi / "tokenizer_config.json"
    config.write_text(config.read_text().replace("[PAD]", "[MASK]"))
    assert digest() != first
    write_kimi_tokenizer(kimi, ranks | {b"a": ranks[b"b"], b"b": ranks[b"a"]})
    assert digest() != first


def test_the_vocabulary_is_downloaded_and_the_code_is_not(hub, kimi, dense_model):  # noqa: F811
    hub.publish("owner/kimi", files_of(kimi))
    borrowed = resolve(str(dense_model), files=FileOptions(tokenizer="owner/kimi"))
    assert Tokenizer.load(borrowed.tokenizer).encode("Hi") == Tokenizer.load(kimi).encode("Hi")
    assert (resolve("owner/kimi").folder / "tiktoken.model").exists()
    assert "tokenization_kimi.py" not in hub.downloads


def test_another_publishers_file_is_not_split_by_kimis_pattern(kimi):
    (kimi / "tokenizer_config.json").write_text("{}")
    with pytest.raises(InvalidRequestError, match="give token ids"):
        Tokenizer.load(kimi).encode("Hi")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs", "malformed"),
        (b"YQ== 1", "a gap"),
        (b"YQ== 0", "lacks a token for some byte"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(kimi, content, cause):
    (kimi / "tiktoken.model").write_bytes(content)
    with pytest.raises(DisaggError, match=f"^cannot read the tokenizer in [^:]*: [^:]*{cause}"):
        Tokenizer.load(kimi)
