"""Keys, origins and TLS."""

import contextlib
import http.client
import socket
import ssl

import pytest
import trustme

from disagg import DisaggError
from disagg.api.access import tls_context
from disagg.settings.options import ServerOptions
from tests.disagg.api.served import until

ROLE = "/workers/decode-0/role", {"role": "decode"}


def headers_of(server, method, path, headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, dict(response.getheaders())


@pytest.mark.parametrize(
    ("api_key", "expected"),
    [
        ("one two", {"": (401, 401), "one": (200, 403), "two": (200, 403), "root": (200, 200)}),
        (None, {"": (200, 403), "one": (200, 403), "root": (200, 200)}),
    ],
)
def test_only_the_admin_key_changes_a_worker(serve, api_key, expected):
    server = serve(api_key=api_key, admin_key="root")
    for key, statuses in expected.items():
        headers = {"authorization": f"Bearer {key}"}
        assert (server.ask("/v1/models", None, headers)[0], server.ask(*ROLE, headers)[0]) == statuses
    assert server.ask("/workers/decode-0/drain", {}, {"x-api-key": "one"})[0] == 403
    assert not server.dispatcher.workers[0].draining


def test_only_the_named_origins_may_call(serve):
    server = serve(api_key="key", allowed_origins='["http://good"]')
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    status, headers = headers_of(server, "OPTIONS", "/v1/completions", asking | {"origin": "http://good"})
    assert (status, headers["access-control-allow-origin"]) == (200, "http://good")
    assert headers_of(server, "OPTIONS", "/v1/completions", asking | {"origin": "http://bad"})[0] == 400
    status, headers = headers_of(server, "GET", "/v1/models", {"origin": "http://good"})
    assert (status, headers["access-control-allow-origin"]) == (401, "http://good")
    assert (
        "access-control-allow-origin"
        not in headers_of(serve(), "GET", "/health", {"origin": "http://good"})[1]
    )


def test_tls_with_clients_certificates(serve, tmp_path):
    authority, pem, ca = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    server = serve(ssl_certfile=str(pem), ssl_ca_certs=str(ca), ssl_cert_reqs=2)
    until(lambda: hasattr(server.http, "acceptor"))
    context = ssl.create_default_context(cafile=ca)

    def stream():
        with contextlib.closing(
            http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
        ) as client:
            client.request("POST", "/v1/completions", b'{"prompt": "a", "stream": true}')
            return client.getresponse().read()

    with socket.create_connection(("127.0.0.1", server.port)):  # one that never shakes hands
        for refused in (stream, lambda: server.ask("/health")):
            with pytest.raises((OSError, http.client.HTTPException)):
                refused()
        authority.issue_cert("client").configure_cert(context)
        assert stream().count(b"data: ") == 17


def test_a_wrong_certificate_is_named(tmp_path):
    (tmp_path / "empty.pem").touch()
    with pytest.raises(DisaggError, match="cannot use ssl_certfile"):
        tls_context(ServerOptions(ssl_certfile=str(tmp_path / "empty.pem")))
    with pytest.raises(DisaggError, match="TLS needs ssl_certfile"):
        ServerOptions(ssl_keyfile="key.pem")
