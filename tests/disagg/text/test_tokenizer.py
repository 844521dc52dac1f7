import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from disagg.errors import DisaggError, InvalidRequestError
from disagg.text import Tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " the café  12 "},
    {"role": "assistant", "content": "the answer is", "name": None},
]
FRAGMENTS = ["the", " ", "  ", "\n", "12", "é", "日本", "🙂", "<s>", "</s>", "<|im_end|>", "'s", "a"]


@pytest.fixture(scope="module")
def pair(folder):
    return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(text=st.text() | st.lists(st.sampled_from(FRAGMENTS)).map("".join), special=st.booleans())
@example(text="a  123\n\n4</s>the", special=True)  # tokenizer.json alone splits this differently
def test_text_is_tokenized_as_transformers_does(pair, text, special):
    ours, theirs = pair
    ids = ours.encode(text, add_special_tokens=special)
    assert ids == theirs.encode(text, add_special_tokens=special)
    assert ours.decode(ids, skip_special_tokens=special) == theirs.decode(ids, skip_special_tokens=special)


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False, "extra": {"b": "<é>", "a": 1}},
        {"add_generation_prompt": False, "continue_final_message": True},
    ],
)
def test_chats_are_rendered_as_transformers_does(pair, options):
    ours, theirs = pair
    assert ours.render_chat(CHAT, **options) == theirs.apply_chat_template(CHAT, tokenize=False, **options)
    assert ours.encode_chat(CHAT, **options) == theirs.apply_chat_template(CHAT, **options)["input_ids"]


def test_a_chat_has_one_bos(sentencepiece):
    tokenizer = Tokenizer.load(sentencepiece)
    assert tokenizer.encode("the").count(1) == tokenizer.encode_chat(CHAT).count(1) == 1


def test_a_template_can_refuse_a_chat(sentencepiece):
    with pytest.raises(InvalidRequestError, match="no tools here"):
        Tokenizer.load(sentencepiece).encode_chat([{"role": "tool", "content": "x"}])


def test_a_lone_surrogate_is_refused(sentencepiece):
    with pytest.raises(InvalidRequestError, match="Unicode"):
        Tokenizer.load(sentencepiece).encode("a\ud800")


def test_ids_beyond_the_vocabulary_have_no_text(pair):
    assert pair[0].decode([10**6]) == ""
    assert pair[0].piece(10**6) == b""


def test_a_folder_without_a_tokenizer_takes_ids_only(tmp_path):
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.decode([1, 2]) == ""
    with pytest.raises(InvalidRequestError, match="token ids"):
        tokenizer.encode("hello")
    with pytest.raises(InvalidRequestError, match="no chat template"):
        tokenizer.encode_chat(CHAT)


def test_a_truncated_file_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"version": "1.')
    with pytest.raises(DisaggError, match="cannot read the tokenizer"):
        Tokenizer.load(tmp_path)


def test_torch_is_not_imported():
    code = "import sys, disagg.text; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
