"""Creates and finds bundles' files. A file has no name, so it is deleted when its last holder closes it.

The file is in $TMPDIR or else /var/tmp. This user's other processes on the host find it through /proc. The
digest in its first bytes is written last, so nobody finds an unfinished bundle.
"""

import contextlib
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PosixPath

from disagg.errors import DisaggError
from disagg.process import reopen_files

_NAME = "disagg-bundle-"
_LINK = re.compile(rf".*/{_NAME}\w+ \(deleted\)", re.DOTALL)
_FOLDERS = ("/var/tmp", "/tmp")  # /tmp comes second, because many hosts keep it in memory
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its header
_STRIPE_BYTES, _TOUCH_BYTES = 32 << 20, 1 << 20


class OpenFile(PosixPath):
    """The path of a file that this process has open. The file stays open for as long as this object lives."""

    descriptor: int


_open_bundles: "weakref.WeakValueDictionary[str, OpenFile]" = weakref.WeakValueDictionary()  # by digest


def _own(descriptor: int) -> OpenFile:
    file = OpenFile(f"/proc/self/fd/{descriptor}")
    file.descriptor = descriptor
    weakref.finalize(file, os.close, descriptor).atexit = False
    return file


def _folder() -> str:
    usable = (folder for folder in _FOLDERS if os.access(folder, os.W_OK))
    return os.environ.get("TMPDIR") or next(usable, _FOLDERS[0])


@contextlib.contextmanager
def _explaining(nbytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DisaggError(
            f"cannot keep {nbytes:,} bytes of tensors in {_folder()}: {error.strerror}; "
            "make room there, or set TMPDIR to a writable folder that has room"
        ) from None


def create(nbytes: int) -> OpenFile:
    """Returns a new file without a name, for which `nbytes` of the disk are reserved."""
    with _explaining(nbytes):
        descriptor, path = tempfile.mkstemp(prefix=_NAME, dir=_folder())
        file = _own(descriptor)
        os.unlink(path)
    reserve(file, 0, nbytes)
    return file


def reserve(file: OpenFile, start: int, nbytes: int) -> None:
    """Takes disk space for this range of a file, so that a full disk is reported before any work is done."""
    with _explaining(nbytes):
        disk = os.fstatvfs(file.descriptor)
        # Check the free space first. A reservation that is too large would fill the disk before it failed,
        # and so harm the host's other programs.
        if disk.f_blocks and nbytes > (free := disk.f_bavail * disk.f_frsize):
            raise OSError(0, f"only {free:,} bytes are free")
        if nbytes:
            os.posix_fallocate(file.descriptor, start, nbytes)


def write(file: OpenFile, data: bytes | memoryview, start: int) -> None:
    view, done = memoryview(data), 0
    with _explaining(max(os.fstat(file.descriptor).st_size, start + len(view))):
        while done < len(view):
            done += os.pwrite(file.descriptor, view[done:], start + done)


@contextlib.contextmanager
def filling(file: OpenFile, start: int) -> Iterator[Callable[[memoryview], None]]:
    """Yields a function that writes one block after another into a reserved file, from `start` on.

    In a virtual machine, most of a write's time goes to the first touch of the page cache's memory. So a
    thread reads every other stripe of the file ahead of the writes, and touches those pages on another core.
    """
    helper, scratch, at, ahead = ThreadPoolExecutor(1), bytearray(_TOUCH_BYTES), start, _STRIPE_BYTES

    def touch(stripe: int) -> None:
        for piece in range(stripe, stripe + _STRIPE_BYTES, _TOUCH_BYTES):
            os.preadv(file.descriptor, [scratch], piece)

    def append(block: memoryview) -> None:
        nonlocal at, ahead
        if at >= ahead - _STRIPE_BYTES:
            helper.submit(touch, ahead)
            ahead += 2 * _STRIPE_BYTES
        write(file, block, at)
        at += len(block)

    try:
        yield append
    finally:
        helper.shutdown(cancel_futures=True)


def label(digest: str) -> bytes:
    """Returns the text with which the header of this bundle starts."""
    return b'{"__metadata__":{"digest":"%s"' % digest.encode()


def publish(file: OpenFile, digest: str) -> OpenFile:
    """Lets `find` see a finished file. Returns it, or an equal bundle that this process already has open."""
    if known := _open_bundles.get(digest):
        return known
    write(file, label(digest), _LENGTH_BYTES)
    return _open_bundles.setdefault(digest, file)


def search(digest: str) -> OpenFile | None:
    """Returns the bundle with this digest, if a process of this user on this host holds it."""
    if known := _open_bundles.get(digest):
        return known
    wanted = label(digest)
    for _, descriptor in reopen_files(_LINK.fullmatch, os.O_RDONLY):
        file = _own(descriptor)
        if os.pread(descriptor, len(wanted), _LENGTH_BYTES) == wanted:
            return _open_bundles.setdefault(digest, file)
    return None


def find(digest: str) -> Path:
    """Returns the path of a bundle that a process of this user on this host holds.

    Keep the returned object while you use the path. Unless a `Shelf` of this process holds the bundle, the
    path stops being valid when that object is freed.
    """
    if file := search(digest):
        return file
    raise DisaggError(f"no process on this host holds the tensors with the digest {digest}")
