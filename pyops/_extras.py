"""Optional dependencies."""

import shlex
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from packaging.requirements import Requirement

_DISTRIBUTION = "pyops-vision"


def require(extra: str, *modules: str) -> None:
    """Raises an error with the command that installs `extra`, unless all `modules` are there."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ModuleNotFoundError(
            f"{', '.join(missing)} must be installed for this. To get pyops' {extra!r} extra, "
            f"run: {_install_command(extra)}"
        )


def _install_command(extra: str) -> str:
    """It names the packages themselves, so that it needs no checkout and leaves pyops as it is."""
    if not _is_installed(_DISTRIBUTION):  # Pyops was imported from a checkout.
        return f'pip install ".[{extra}]"'
    needed = dict.fromkeys(_requirements(extra))
    absent = [requirement for requirement in needed if not _is_installed(requirement.name)]
    packages = [f"{requirement.name}{requirement.specifier}" for requirement in absent or needed]
    return shlex.join(["pip", "install", *packages])


def _requirements(extra: str) -> Iterator[Requirement]:
    for requirement in map(Requirement, metadata.requires(_DISTRIBUTION) or ()):
        if requirement.marker is None or not requirement.marker.evaluate({"extra": extra}):
            continue
        if requirement.name == _DISTRIBUTION:
            for included in sorted(requirement.extras):
                yield from _requirements(included)
        else:
            yield requirement


def _is_installed(name: str) -> bool:
    return any(metadata.distributions(name=name))
