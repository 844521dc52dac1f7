"""Each of several API keys has a prefix cache of its own."""

import pytest
from starlette.datastructures import Headers

from disagg.api.access import authorize
from disagg.settings.specs import ApiKeys

TEXT = "A prompt that is long enough to be cached."
CHAT = [{"role": "user", "content": TEXT}]
BODIES = {
    "/v1/completions": {"prompt": TEXT, "max_tokens": 1},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 16},
    "/v1/messages": {"messages": CHAT, "max_tokens": 1},
}


def test_a_key_finds_only_its_own_prefixes_on_every_route(serve):
    server = serve(api_key="first-key second-key", admin_key="admin-key")

    def hits(path, key, salt):
        before = server.dispatcher.counters.cached_tokens
        assert server.ask(path, BODIES[path] | {"cache_salt": salt}, {"x-api-key": key})[0] == 200
        server.until_nothing_is_held()
        return server.dispatcher.counters.cached_tokens > before

    for path in BODIES:
        assert not hits(path, "first-key", path)
        assert hits(path, "first-key", path)
        assert not hits(path, "second-key", server.submitted[-1].resolved.cache_salt)
        assert not hits(path, "second-key", path)
        assert not hits(path, "admin-key", path)
        assert not hits(path, "first-key", path + " again")
    assert not any("-key" in each.resolved.cache_salt for each in server.submitted)


@pytest.mark.parametrize("keys", [ApiKeys(), ApiKeys(("a",)), ApiKeys(("a", "a")), ApiKeys(("a",), "admin")])
def test_with_one_key_or_none_the_salt_alone_names_a_cache(keys):
    assert authorize("/v1/completions", Headers({"authorization": "Bearer a"}), keys) == ""
