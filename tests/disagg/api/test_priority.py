"""A request's `priority`, on its way to the router. tests/sim/test_agents.py shows what it does there."""

import pytest

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HI, "max_tokens": 4},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": HI, "max_tokens": 4},
}


@pytest.mark.parametrize(("policy", "expected"), [("fcfs", [0, 0, 5]), ("priority", [-5, 0, 5])])
def test_a_client_overtakes_others_only_if_the_operator_allows_it(serve, policy, expected):
    server = serve(scheduling_policy=policy)
    for path, body in BODIES.items():
        for priority in (-5, 0, 5):
            assert server.ask(path, body | {"priority": priority})[0] == 200
        assert [each.resolved.priority for each in server.submitted[-3:]] == expected
