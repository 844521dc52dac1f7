"""What scripts for vLLM rely on in `LLM`: scores of a prompt, priorities, and results after a failure."""

import pickle

import numpy as np
import pytest

import disagg.offline.llm
from disagg import LLM, InvalidRequestError, SamplingParams, UnfinishedError
from disagg.errors import UnavailableError

SHORT = SamplingParams(max_tokens=2, ignore_eos=True)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(smollm):
    with LLM(smollm, prefill=0, max_model_len=256, max_num_seqs=1, scheduling_policy="fcfs") as llm:
        yield llm


def finishing_order(call, *arguments, **options):
    order = []
    call(*arguments, on_output=lambda index, _: order.append(index), **options)
    return order


def test_each_entry_of_prompt_logprobs_is_about_the_token_at_its_index(llm):
    params = SamplingParams(max_tokens=1, prompt_logprobs=1, detokenize=False)
    output, single = llm.generate(["The capital of France is Paris", [7]], params)
    assert output.prompt_logprobs[0] is None
    assert [entry.token for entry in output.prompt_logprobs[1:]] == output.prompt_token_ids[1:]
    assert output.prompt_logprobs[-1][output.prompt_token_ids[-1]].decoded_token == " Paris"
    assert single.prompt_logprobs == [None]
    assert output.metrics is None
    assert pickle.loads(pickle.dumps(output)) == output


def test_priorities_order_more_prompts_than_are_sent_at_once(llm, monkeypatch):
    monkeypatch.setattr(disagg.offline.llm, "_REQUESTS_AT_ONCE", 2)
    priorities = np.array([3, 0, -1, 0, -7])
    assert finishing_order(llm.generate, [*"abcde"], SHORT, priority=priorities) == [4, 2, 1, 3, 0]
    assert finishing_order(llm.chat, [HI] * 3, SHORT, priority=[1, 0, -1]) == [2, 1, 0]
    assert finishing_order(llm.generate, [*"abc"], [SHORT, SHORT, SHORT.clone(priority=-1)]) == [2, 0, 1]


def test_a_negative_priority_reaches_the_workers(llm, monkeypatch):
    session, seen = llm._frontend.client.session, []
    submit = session.submit
    monkeypatch.setattr(session, "submit", lambda each: (seen.append(each.params.priority), submit(each)))
    llm.generate(["a", "b"], SHORT, priority=-3)
    assert seen == [-3, -3]


@pytest.mark.parametrize(
    ("priority", "cause"), [([1], "2 prompts and 1 priorities"), ("hi", "priority"), ([0, 0.5], "prompt 2")]
)
def test_a_bad_priority_is_refused(llm, priority, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        llm.generate(["a", "b"], SHORT, priority=priority)


def test_finished_outputs_outlive_the_loss_of_the_server(llm):
    def lose_the_server(index, output):
        async def fail():
            llm._frontend.client.session.fail_all(UnavailableError("no worker"))

        llm._server.run(fail())

    long = SamplingParams(max_tokens=250, n=16, ignore_eos=True)
    with pytest.raises(UnfinishedError, match="no worker") as caught:
        llm.generate(["a", "b"], [SHORT, long], on_output=lose_the_server)
    finished, unfinished = caught.value.outputs
    assert len(finished.token_ids) == 2
    assert unfinished is None
