"""A picture's file is read only from where the operator allows. Every host here is this test's own server."""

import asyncio
import contextlib
import http.server
import os
import ssl
import threading

import numpy as np
import pytest
import trustme

from disagg.errors import DisaggError, InvalidRequestError
from disagg.images import download
from disagg.images.sources import Sources
from disagg.settings.options import FrontEndOptions
from tests.pictures import data_url, noise

FILE = b"picture" * 100
HERE = {"allowed_media_domains": ["127.0.0.1"]}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, kind, rest = self.path.split("/", 2)
        if kind == "stall":
            self.server.ending.wait()
            return
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(kind, 200))
        self.send_header("location", rest if kind == "to" else self.path)
        if kind != "unsized":
            self.send_header("content-length", len(self.server.file) + (kind == "short"))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(self.server.file)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(tls=None, file=FILE):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.file, server.asked, server.ending = file, [], threading.Event()
        server.url = f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.ending.set()
            server.shutdown()


@pytest.fixture
def host():
    with serving() as server:
        yield server


def read(source, **options):
    return asyncio.run(Sources(FrontEndOptions(**options)).read(source))


def refusal(source, **options):
    with pytest.raises(InvalidRequestError) as caught:
        read(source, **options)
    return str(caught.value)


def test_by_default_nothing_is_fetched(host, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    assert "--allowed-media-domains" in refusal(f"{host.url}/file/a")
    assert "--allowed-local-media-path" in refusal(path.as_uri())
    assert "must begin with data:" in refusal(str(path))
    assert host.asked == []


@pytest.mark.parametrize("path", ["/file/a b/é?x=%20", "/unsized/", "/to//file/a"])
def test_an_allowed_host_is_read(host, path):
    assert read(host.url + path, **HERE).data == FILE


def test_a_redirect_is_checked_again(host, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    with serving() as other:
        elsewhere = f"http://localhost:{other.server_port}/file/a"
        assert "the host 'localhost'" in refusal(f"{host.url}/to/{elsewhere}", **HERE)
        assert other.asked == []
    options = HERE | {"allowed_local_media_path": tmp_path}
    assert "not http or https" in refusal(f"{host.url}/to/{path.as_uri()}", **options)


def test_a_user_name_is_not_the_host(host):
    assert "the host 'localhost'" in refusal(f"http://127.0.0.1@localhost:{host.server_port}/file/a", **HERE)
    assert host.asked == []


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("missing", "status 404"),
        ("loop", "more than 5 times"),
        ("short", "cut short"),
        ("stall", "took over"),
    ],
)
def test_a_failed_download_says_why(host, monkeypatch, kind, cause):
    monkeypatch.setattr(download, "SECONDS", 0.1 if kind == "stall" else 30)
    assert cause in refusal(f"{host.url}/{kind}/", **HERE)


def test_https_checks_the_certificate(monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with serving(tls) as host:
        assert "certificate" in refusal(f"{host.url}/file/a", **HERE)
        authority.configure_trust(trusting := ssl.create_default_context())
        monkeypatch.setattr(download, "_tls", lambda: trusting)
        assert read(f"{host.url}/file/a", **HERE).data == FILE


def test_each_source_has_the_limit_on_bytes(host, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    options = HERE | {"allowed_local_media_path": tmp_path, "max_image_bytes": 699}
    for source in (f"{host.url}/file/", f"{host.url}/unsized/", path.as_uri(), data_url(FILE), FILE, path):
        assert "over the limit of 699 bytes" in refusal(source, **options)


def test_only_files_within_the_allowed_folder_are_read(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (inside := folder / "a b.png").write_bytes(FILE)
    (outside := tmp_path / "media.png").write_bytes(FILE)
    (folder / "link").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    options = {"allowed_local_media_path": folder}
    assert read(inside.as_uri(), **options).data == FILE
    for path in (outside, folder / "link", folder / ".." / "media.png", tmp_path / "missing"):
        assert "outside the folder" in refusal(f"file://{path}", **options)
    assert "regular file" in refusal(f"file://{folder}/pipe", **options)
    assert "No such file" in refusal(f"file://{folder}/missing", **options)
    assert "not a valid path" in refusal(f"file://{folder}/%00", **options)


def test_a_script_may_give_an_array():
    assert read(np.asarray(noise(5, 7))) == read(noise(5, 7))
    assert "uint8 array" in refusal(np.zeros((3, 5, 7), np.float32))


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_local_media_path": "/no/such/folder"},
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_media_domains": ["*"]},
        {"limit_mm_per_prompt": {"image": -1}},
        {"limit_mm_per_prompt": "4"},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(DisaggError, match=min(options)):
        Sources(FrontEndOptions(**options))
