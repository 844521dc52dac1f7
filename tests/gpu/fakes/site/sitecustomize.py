"""Installs the fakes as soon as a process has imported torch."""

import sys
from importlib.machinery import PathFinder


def _install():
    from tests.gpu.fakes.runtime import install

    install()


class _AfterTorch:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            _install()

        spec.loader.exec_module = execute_and_install
        return spec


if "torch" in sys.modules:  # in a fork of the tests' fork server
    _install()
else:
    sys.meta_path.insert(0, _AfterTorch)
