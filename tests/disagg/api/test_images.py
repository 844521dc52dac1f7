"""Images through each API of a real front end, with SmolVLM's files and a scripted worker."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import transformers

from disagg.api import pictures as loading
from disagg.api.frontend import FrontEnd
from disagg.checkpoint.hub import resolve
from tests.disagg.api.served import Served, until
from tests.disagg.api.test_agents import CHAT, MESSAGES, RESPONSES, connect
from tests.disagg.images.test_sources import HERE, serving
from tests.pictures import b64, claiming, data_url, noise, saved

QUESTION = {"type": "text", "text": "What is it?"}
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def started(folder, **options):
    """A server whose `decoded` has the plan of each picture that its sandbox was asked to decode."""
    server = Served(resolve(str(folder)), **options)
    server.decoded = []
    if pictures := server.frontend.pictures:
        call = pictures.library.sandbox.call

        def record(job, *arguments, **keywords):
            server.decoded += job[1:] if job[1] else ()
            return call(job, *arguments, **keywords)

        pictures.library.sandbox.call = record
    return contextlib.closing(server)


@pytest.fixture(scope="module")
def shared(smolvlm_files):
    with started(smolvlm_files, limit_mm_per_prompt={"image": 8}, **HERE) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.decoded.clear()
    yield shared
    intake = shared.http.app.intake
    until(lambda: not (intake.pixel_charges.held or intake.download_charges.held))
    assert intake.pixel_charges.unprepared == intake.download_charges.unprepared == 0


def strip(seed):
    """A picture of 5 tiles."""
    return noise(20, 100, seed)


def part(picture):
    return {
        "type": "image_url",
        "image_url": {"url": picture if isinstance(picture, str) else data_url(picture)},
    }


def block(picture):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": b64(picture)}}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def from_tool(*content):
    result = {"role": "tool", "tool_call_id": "a", "content": list(content)}
    return [*user(QUESTION), {"role": "assistant", "tool_calls": [CALL]}, result]


def chat(server, messages, **fields):
    return server.ask(CHAT, {"messages": messages, "max_tokens": 1} | fields)


def accepted(server, messages, path=CHAT, **fields):
    body = (
        {"input": messages, "max_output_tokens": 1}
        if path == RESPONSES
        else {"messages": messages, "max_tokens": 1}
    )
    status, answer = server.ask(path, body | fields)
    assert status == 200, answer
    return server.submitted[-1]


def refusal(server, messages, **fields):
    status, answer = chat(server, messages, **fields)
    assert status == 400, answer
    return answer["error"]["message"]


def text_of(server, checked):
    return server.frontend.tokenizer.decode(checked.prompt, skip_special_tokens=False)


def test_the_prompt_is_that_of_transformers(server, smolvlm_files):
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(smolvlm_files),
        transformers.AutoTokenizer.from_pretrained(smolvlm_files),
        image_seq_len=64,
        chat_template=server.frontend.tokenizer.template().source,
    )

    def history(first, second):
        return [*user(first, QUESTION), {"role": "assistant", "content": "A cat."}, *user(QUESTION, second)]

    text = processor.apply_chat_template(history(*[{"type": "image"}] * 2), add_generation_prompt=True)
    [expected] = processor(text=text, images=[strip(0), noise(90, 30)])["input_ids"]
    messages = history(part(strip(0)), part(noise(90, 30)))
    assert server.ask("/tokenize", {"messages": messages})[1]["tokens"] == expected
    assert server.decoded == []
    _, answer = chat(server, messages, return_token_ids=True, return_prompt_text=True)
    assert answer["prompt_token_ids"] == expected
    assert answer["prompt_text"] == text
    assert answer["usage"]["prompt_tokens"] == len(expected)


def test_the_sdks_give_one_prompt_through_all_three_apis(server):
    url, common = data_url(strip(1)), {"model": "tiny", "max_tokens": 1}
    with connect(openai, server) as client:
        client.chat.completions.create(messages=user(part(url), QUESTION), **common)
        content = {"type": "input_image", "image_url": url}, QUESTION | {"type": "input_text"}
        client.responses.create(model="tiny", input=user(*content), max_output_tokens=1)
    with connect(anthropic, server) as client:
        client.messages.create(messages=user(block(strip(1)), QUESTION), **common)
        counted = client.messages.count_tokens(model="tiny", messages=user(block(strip(1)), QUESTION))
    first, second, third = (each.pictured for each in server.submitted[-3:])
    assert len(first.images) == 5
    assert first == second == third
    assert counted.input_tokens == len(first.tokens)
    assert len(server.decoded) == 1


def test_a_tools_picture_is_shown_in_each_api(server):
    url = data_url(strip(2))
    expected = accepted(server, from_tool(part(url))).pictured
    assert len(expected.images) == 5
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(strip(2))]}
    assert accepted(server, [*user(QUESTION), use, *user(result)], MESSAGES).pictured == expected
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    for output in (
        {"type": "function_call_output", "output": [{"type": "input_image", "image_url": url}]},
        {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": url}},
    ):
        items = [*user(QUESTION), call, output | {"call_id": "a"}]
        assert accepted(server, items, RESPONSES).pictured == expected


def test_an_agents_old_screenshots_are_not_decoded_again(server):
    for turn in range(1, 4):
        checked = accepted(server, from_tool(*(part(strip(10 + seed)) for seed in range(turn))))
        assert len(server.decoded) == turn
        assert len(checked.pictured.pixels) == 5 * turn
    accepted(server, user(part(strip(10))), cache_salt="another's")
    assert len(server.decoded) == 4


def test_one_picture_in_many_requests_at_once_is_decoded_once(server):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: accepted(server, user(part(strip(3)), part(strip(3)))), range(4)))
    assert len(server.decoded) == 1


def test_the_least_recently_used_picture_is_dropped(smolvlm_files):
    with started(smolvlm_files, mm_processor_cache_gb=8 / 1024) as server:  # room for two strips
        for seed, decoded in ((0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)):
            accepted(server, user(part(strip(seed))))
            assert len(server.decoded) == decoded


@pytest.mark.parametrize(
    ("picture", "cause"),
    [
        (claiming(60_000, 60_000), "over 67,108,864 pixels"),
        (claiming(9000, 8000), "over 67,108,864 pixels"),
        (claiming(1, 70_000), "a side may have 1 to 65,535"),
        (b"%PDF", "not a PNG"),
        ("data:image/svg+xml,<svg/>", "must begin with data:"),
        ("http://localhost:1/a.png", "--allowed-media-domains"),
    ],
    ids=["bomb", "large", "long", "pdf", "svg", "url"],
)
def test_a_bad_picture_is_refused_before_any_is_decoded_unless_it_is_a_tools(server, picture, cause):
    message = refusal(server, user(part(strip(4)), part(picture)))
    assert message.startswith("image 2 cannot be read")
    assert cause in message
    checked = accepted(server, from_tool(part(picture)))
    assert "[image_url: left out, because " in text_of(server, checked)
    assert cause in text_of(server, checked)
    assert checked.pictured is None
    assert server.decoded == []


def test_a_damaged_picture_fails_alone(server):
    half = part(saved(noise(40, 200))[:9000])
    assert "image 1 cannot be read: its file is damaged" in refusal(server, user(half))
    checked = accepted(server, from_tool(half, part(strip(5))))
    assert "its file is damaged" in text_of(server, checked)
    assert len(checked.pictured.images) == 5


@pytest.mark.parametrize(
    ("pictures", "cause"),
    [
        ([strip(6)] * 9, "it has 9 images, and the limit is 8"),
        ([noise(9, 9)] * 2, "its images alone have 2176 tokens"),
        ([bytes(5 << 20)] * 5, "the body is over the limit"),
    ],
    ids=["count", "tokens", "bytes"],
)
def test_too_many_screenshots_get_the_error_on_which_agents_compact(server, pictures, cause):
    with connect(openai, server) as client, pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny", messages=from_tool(*map(part, pictures)))
    assert caught.value.code == "context_length_exceeded"
    assert f"the prompt is too long: {cause}" in caught.value.message
    assert server.decoded == []


def test_a_tools_picture_that_alone_exceeds_the_context_becomes_a_note(server):
    larger = {"size": {"longest_edge": 4096}}
    checked = accepted(server, from_tool(part(noise(9, 9))), mm_processor_kwargs=larger)
    assert "its 4160 tokens do not fit" in text_of(server, checked)


def test_a_request_may_size_its_own_pictures(server):
    messages, whole = user(part(strip(20))), {"images_kwargs": {"do_image_splitting": False}, "fps": 2}
    assert len(accepted(server, messages, mm_processor_kwargs=whole).pictured.images) == 1
    assert len(accepted(server, messages).pictured.images) == 5
    assert (
        len(accepted(server, user(block(strip(20))), MESSAGES, mm_processor_kwargs=whole).pictured.images)
        == 1
    )
    assert len(server.decoded) == 2
    assert "not 'max_pixels'" in refusal(server, messages, mm_processor_kwargs={"max_pixels": 9})
    assert "size must be an object" in refusal(server, messages, mm_processor_kwargs={"size": 9})


def test_what_cannot_be_read_is_named(server):
    for kind in ("video_url", "input_audio", "audio_url", "file"):
        assert f"{kind!r} cannot be read: the server takes no audio" in refusal(server, user({"type": kind}))
    for role in ("system", "assistant"):
        assert "must be in a user's message" in refusal(server, [{"role": role, "content": [part(strip(0))]}])
    assert "stores no files" in refusal(server, user({"type": "input_image", "file_id": "a"}))
    assert "must be a URL" in refusal(server, user({"type": "image_url", "image_url": {"url": 5}}))
    assert "cannot be truncated" in refusal(server, user(part(strip(0))), truncate_prompt_tokens=99)
    assert accepted(server, user(part(strip(0))), truncate_prompt_tokens=-1).pictured


def test_a_placeholder_in_the_text_is_no_picture(server):
    checked = accepted(server, user("<image>", part(strip(0)), "<image>"))
    assert len(checked.pictured.images) == 5
    assert checked.pictured.tokens.count(checked.pictured.placeholder) == 2
    assert checked.pictured.tokens.index(checked.pictured.placeholder) < checked.pictured.images[0].start


def test_marks_count_the_pictures_tokens(server, monkeypatch):
    monkeypatch.setattr(FrontEnd, "_needs_marks", lambda _: True)
    checked = accepted(server, user(part(strip(0)), part(strip(1)), QUESTION))
    after_pictures, before_answer = checked.marks
    assert after_pictures == checked.pictured.images[-1].end
    assert len(checked.prompt) - 6 <= before_answer < len(checked.prompt)


def test_a_url_is_fetched_each_time_but_decoded_once(server, monkeypatch):
    with serving(file=saved(strip(7))) as host:
        picture = part(f"{host.url}/file/a.png")
        assert accepted(server, user(picture)).pictured == accepted(server, user(picture)).pictured
        assert len(host.asked) == 2
        assert len(server.decoded) == 1
        monkeypatch.setattr(loading, "MAX_FETCHED_BYTES", 100)
        assert "image 2 cannot be read: the URLs before" in refusal(
            server, user(picture, picture), cache_salt="a"
        )


def test_a_client_that_leaves_ends_its_download(server):
    charges = server.http.app.intake.download_charges
    with serving() as host:
        with contextlib.closing(server.send(CHAT, {"messages": user(*[part(f"{host.url}/stall/")] * 2)})):
            until(lambda: host.asked)
            assert charges.held == 40 << 20
        until(lambda: not charges.held)
        assert len(host.asked) == 1


def test_a_request_waits_for_room_for_its_pixels(server, monkeypatch):
    charges, release = server.http.app.intake.pixel_charges, threading.Event()
    monkeypatch.setattr(charges, "budget", 8 << 20)
    monkeypatch.setattr(server.worker, "before_token", lambda _: release.wait())
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(chat, server, user(part(strip(seed)))) for seed in (8, 9)]
        try:
            until(lambda: server.live and charges.unprepared)
            assert charges.held == 5 * 512 * 512 * 3
            assert len(server.decoded) == 1
        finally:
            release.set()
        assert [each.result()[0] for each in answers] == [200, 200]


def test_a_body_has_room_for_screenshots_but_not_for_more_values(server):
    large = noise(700, 2800)
    assert len(data_url(large)) > 7 << 20
    assert accepted(server, user(part(large))).pictured
    status, answer = server.ask("/v1/completions", json.dumps({"prompt": [1] * (2 << 20)}))
    assert status == 413
    assert "commas and colons" in answer["error"]["message"]


def test_without_a_tower_only_a_tools_picture_is_let_through(smollm):
    with started(smollm) as server:
        assert "the model has no vision tower" in refusal(server, user(part(strip(0))))
        checked = accepted(server, from_tool(part(strip(0))))
        assert "[image_url: left out, because this model reads only text]" in text_of(server, checked)


def test_a_tools_picture_is_a_note_if_the_workers_have_left_the_tower_out(smolvlm_files, monkeypatch):
    monkeypatch.setattr("tests.disagg.api.served.find_vision", lambda config: None)
    with started(smolvlm_files) as server:
        assert "no worker has loaded the vision tower" in refusal(server, user(part(strip(0))))
        assert "left out, because" in text_of(server, accepted(server, from_tool(part(strip(0)))))


def test_a_limit_of_zero_makes_a_text_model(smolvlm_files):
    with started(smolvlm_files, limit_mm_per_prompt='{"image": {"count": 0}, "video": 0}') as server:
        assert "--limit-mm-per-prompt allows no image" in refusal(server, user(part(strip(0))))
        assert accepted(server, from_tool(part(strip(0)))).pictured is None
