import errno
import os

import pytest

from disagg import memfd


def test_a_memfd_has_its_name_and_is_not_inherited():
    with open(memfd.create("a name"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:a name (deleted)"
        assert not os.get_inheritable(file.fileno())


def test_a_failure_raises_its_errno():
    with pytest.raises(OSError, match=os.strerror(errno.EINVAL)):
        memfd.create("n" * 300)
