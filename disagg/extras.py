"""Advice for a user who lacks one of the optional extras."""

import shlex


def install_command(extra: str) -> str:
    """Returns the command that installs an extra's packages.

    It names the packages themselves, so it works beside a wheel, a git URL and a clone alike.
    """
    from importlib import metadata  # imported here, so that no command waits for it at its start

    try:
        requirements = metadata.requires("disagg") or []
    except metadata.PackageNotFoundError:  # a clone that runs without having been installed
        requirements = []
    marker = f'; extra == "{extra}"'
    packages = [each.removesuffix(marker) for each in requirements if each.endswith(marker)]
    return shlex.join(["pip", "install", *(packages or [f".[{extra}]"])])
