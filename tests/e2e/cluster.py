"""Real processes for end-to-end tests. Each is ended, with all its children, when its `with` block ends."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.request

import psutil

from tests import forking

DISAGG = [sys.executable, "-m", "disagg"]
PATIENCE = 120
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, what="a condition", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.01)
    return result


def held(status):
    """How many blocks and leases the workers hold."""
    kinds = "pages_in_use", "slots_in_use", "window_pages_in_use", "leases"
    return sum(worker[kind] for worker in status["workers"] for kind in kinds)


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run(*arguments, **options):
    """A command that ends by itself."""
    command = [*DISAGG, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def succeed(*arguments, **options):
    """Runs a command that must end with status 0."""
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done


def refusal(*arguments, status=1, **options):
    """Runs a command that must end with `status`, and returns its standard error."""
    done = run(*arguments, **options)
    assert done.returncode == status, done.stderr
    return done.stderr


class Command:
    """A running `disagg ...`. `output` holds what it has printed, on either stream."""

    def __init__(self, *arguments, env=None, prefix=()):
        self.process = subprocess.Popen(
            [*prefix, *DISAGG, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | (env or {}),
        )
        self.pid = self.process.pid
        self.output = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output += line

    def expect(self, pattern):
        def found():
            reading = self._reader.is_alive()
            match = re.search(pattern, self.output)
            assert match or reading, f"it ended without printing {pattern!r}:\n{self.output}"
            return match

        return wait_for(found, lambda: f"{pattern!r} in:\n{self.output}")

    def wait(self):
        """Its exit status, once all its output has been read."""
        code = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return code

    def children(self):
        try:
            return forking.children(self.pid, recursive=True)
        except psutil.NoSuchProcess:
            return []

    def close(self):
        children = self.children() if self.process.poll() is None else []
        self.process.kill()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(signal.SIGKILL)
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.close()
        if kind:
            print(self.output)


class Server(Command):
    """`disagg serve` or `disagg router` on a free port; ready once made."""

    def __init__(self, command, *arguments, **options):
        super().__init__(command, "--port", 0, *arguments, **options)
        try:
            self.url = self.expect(r"Serving .* at (http://\S+)\n")[1]
        except BaseException:
            self.close()
            raise
        joining = re.search(r"can join at (\S+)", self.output)
        self.control = joining and joining[1]

    def request(self, path, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"} | (headers or {})
        )
        return _OPENER.open(request, timeout=PATIENCE)

    def call(self, path, body=None):
        with self.request(path, body) as response:
            return json.load(response)

    def stream(self, **body):
        """Yields each chunk of a streamed completion. Closing the generator disconnects."""
        with self.request("/v1/completions", body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])

    def tokens(self, prompt, max_tokens=8, **body):
        """The token ids of a completion, greedy unless the body says otherwise."""
        fixed = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True}
        return self.call("/v1/completions", {"temperature": 0} | fixed | body)["choices"][0]["token_ids"]

    def status(self):
        return self.call("/status")

    def workers(self, count):
        """Waits until exactly so many have joined."""

        def joined():
            status = self.status()
            return len(status["workers"]) == count and status

        return wait_for(joined, lambda: f"{count} workers:\n{self.output}")["workers"]

    def settled(self):
        """The status, once no request is live and no worker holds anything."""

        def empty():
            status = self.status()
            return not held(status) and not status["requests"] and status

        return wait_for(empty, lambda: f"nothing to be held: {self.status()}")


def serve(model, *flags, **options):
    return Server("serve", model, *flags, **options)


def router(model, *flags, control="127.0.0.1:0", **options):
    return Server("router", model, "--control", control, *flags, **options)


def worker(role, model, control, *flags, **options):
    return Command(role, model, "--router", control, *flags, **options)
