"""A finished request is freed at once, and not by a later garbage collection, which stalls every stream."""

import contextlib
import gc
import weakref

import pytest

from disagg.api.intake import Intake
from tests.disagg.api.served import until
from tests.disagg.api.test_agents import HI, agent  # noqa: F401

BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 3},
    "/v1/chat/completions": {"messages": HI, "max_tokens": 3},
    "/v1/responses": {"input": HI, "max_output_tokens": 3},
    "/v1/messages": {"messages": HI, "max_tokens": 3},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_request_is_freed_without_the_garbage_collector(agent, monkeypatch, path, stream):  # noqa: F811
    stays = []
    begin = Intake.stay

    def watched(intake, receive):
        stays.append(weakref.ref(stay := begin(intake, receive)))
        return stay

    monkeypatch.setattr(Intake, "stay", watched)
    with contextlib.ExitStack() as restoring:
        gc.disable()
        restoring.callback(gc.enable)
        body = BODIES[path] | {"model": "tiny", "stream": stream}
        with contextlib.closing(agent.send(path, body, {"x-api-key": "key"})) as connection:
            response = connection.getresponse()
            assert response.status == 200
            response.read()
        [stay] = stays
        until(lambda: stay() is None)
