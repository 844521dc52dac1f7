"""Both ends of a pull of a bundle from another host, which is encrypted under the cluster key."""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Iterator, Mapping

import xxhash
import zmq

from disagg import memfd, net
from disagg.bundles import files, layout
from disagg.bundles.files import OpenFile
from disagg.errors import DisaggError
from disagg.process import open_files
from disagg.protocol import wire
from disagg.protocol.desired import Bundle

PURPOSE = b"bundles"  # keeps this socket's key apart from the router's
SILENCE_SECONDS = 10.0  # a source is given up if its next chunk takes this long
_CHUNK_BYTES, _CHUNKS_AHEAD = 1 << 20, 8
_CLAIM = "disagg-pull-"
_POLL_SECONDS = 0.02


def answer(held: Mapping[str, OpenFile], question: bytes) -> list[bytes]:
    """Returns the chunk that a puller asks for by digest and offset. It is empty for an unknown digest."""
    with contextlib.suppress(wire.MalformedError, OSError, OverflowError):
        digest, start = wire.decode(question, tuple[str, int])
        if file := held.get(digest):
            return [os.pread(file.descriptor, _CHUNK_BYTES, start)]
    return [b""]


def obtain(bundle: Bundle, sources: list[str], key: bytes) -> OpenFile:
    """Pulls a bundle from the first of `sources` that supplies it.

    If another process of this host is already pulling the bundle, waits for that pull and shares its file.
    """
    with _turn(bundle.digest) as claim:
        if file := files.search(bundle.digest):
            return file
        file, failures = files.create(bundle.nbytes), []
        for source in sources:
            os.utime(claim)
            try:
                _pull(bundle, source, key, file, claim)
            except _SourceError as error:
                failures.append(f"{source} {error}")
            else:
                return files.publish(file, bundle.digest)
    reasons = "; ".join(failures) or "no other host is known to hold them"
    raise DisaggError(f"cannot get the tensors with the digest {bundle.digest}: {reasons}")


class _SourceError(Exception):
    """One source has failed to supply a bundle. Another source may still succeed."""


def _pull(bundle: Bundle, source: str, key: bytes, file: OpenFile, claim: int) -> None:
    starts, digest = range(0, bundle.nbytes, _CHUNK_BYTES), xxhash.xxh3_128()
    try:
        # Try a plain connection first. ZeroMQ would not report that the source has exited, but keep
        # redialing.
        socket.create_connection(net.split_address(source), SILENCE_SECONDS).close()
        with contextlib.closing(net.Caller(source, key, PURPOSE)) as caller:
            for start in starts[:_CHUNKS_AHEAD]:
                caller.socket.send(wire.encode((bundle.digest, start)))
            for start in starts:
                if not caller.socket.poll(int(SILENCE_SECONDS * 1000)):
                    raise _SourceError("does not answer")
                chunk = caller.socket.recv()
                if len(chunk) != min(_CHUNK_BYTES, bundle.nbytes - start):
                    raise _SourceError(
                        "sent other bytes than were asked for" if chunk else "does not hold them"
                    )
                if (ahead := start + _CHUNKS_AHEAD * _CHUNK_BYTES) < bundle.nbytes:
                    caller.socket.send(wire.encode((bundle.digest, ahead)))
                if start == 0:  # the copy must not state its digest before it is verified
                    chunk = layout.without_digest(chunk)
                digest.update(chunk)
                files.write(file, chunk, start)
                os.utime(claim)
    except (OSError, zmq.ZMQError) as error:
        raise _SourceError(f"cannot be reached ({error}); it may have ended, or need --advertise") from None
    if digest.hexdigest() != bundle.digest:
        raise _SourceError("sent other bytes than were asked for")


@contextlib.contextmanager
def _turn(digest: str) -> Iterator[int]:
    """Waits for this host's earlier pulls of a bundle. Later ones then wait for the `with` block.

    Each pull holds a claim: a locked memfd whose name has the time at which the pull began. The block gets
    the claim's descriptor, and must update its time with `os.utime`, or later pulls stop waiting.
    """
    name = f"{_CLAIM}{digest}-{time.monotonic_ns():020}"
    with contextlib.ExitStack() as closing:
        closing.callback(os.close, own := memfd.create(name))
        fcntl.flock(own, fcntl.LOCK_EX)
        claims = open_files(f"{_CLAIM}{digest}-")
        for claim in claims.values():
            closing.callback(os.close, claim)
        while any(_is_active(claim) for other, claim in claims.items() if other < name):
            os.utime(own)
            time.sleep(_POLL_SECONDS)
        yield own


def _is_active(claim: int) -> bool:
    try:
        fcntl.flock(claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return time.time() - os.fstat(claim).st_mtime < 2 * SILENCE_SECONDS
    return False
