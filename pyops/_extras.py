"""Optional dependencies."""

from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    """Raises an error that names `extra` unless all of `modules` are installed."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ModuleNotFoundError(
            f"{', '.join(missing)} must be installed for this. Install pyops with its {extra!r} "
            f'extra: in a checkout, pip install ".[{extra}]"'
        )
