"""Classes that a release has renamed or moved. They are not swapped, but they are reported."""

import pkgutil

from pyops.patching import libraries
from pyops.patching.checks import names_read
from pyops.patching.declaration import Swap, full_name


def _resembles(kind: type, swap: Swap) -> bool:
    """Whether it has the swap's method and calls, and either its class's name or its package."""
    if swap.method not in vars(kind):
        return False
    package, _, name = swap.owner_name.rsplit(".", 2)
    is_near = kind.__name__ == name or kind.__module__.rpartition(".")[0] == package
    calls = {path.rpartition(".")[2] for path in swap.replaces}
    return is_near and calls <= names_read(getattr(kind, swap.method))


def _is_gone(swap: Swap) -> bool:
    module, _, name = swap.owner_name.rpartition(".")
    try:
        return full_name(pkgutil.resolve_name(f"{module}:{name}")) != swap.owner_name
    except (ImportError, AttributeError):
        return True


def missed_swaps(kind: type) -> list[tuple[Swap, str]]:
    """The swaps that `kind` would have under its earlier name, each with the report's reason."""
    found, missed = {swap.method for swap in libraries.swaps_for(kind)}, {}
    for base in kind.__mro__:
        library = libraries.library_of(base.__module__)
        for swap in libraries.declared_swaps(library) if library in libraries.LIBRARIES else ():
            if not isinstance(swap, Swap) or swap.method in found:
                continue
            if _resembles(base, swap) and _is_gone(swap):
                reason = (
                    f"pyops does not recognise {libraries.release(library)}: it has "
                    f"{full_name(base)}, and no {swap.owner_name}"
                )
                missed[swap.what] = swap, reason
    return list(missed.values())
