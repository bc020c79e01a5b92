"""Errors in a form that users can publish. A saved run holds no other text from their machine."""

import contextlib
import getpass
import re
import socket

# A path may have spaces, so its end cannot be found. Everything from its first word on is dropped.
_FROM_FIRST_PATH = re.compile(r"\S*[/\\].*")


def _private_names() -> list[str]:
    host = socket.gethostname()
    names = [host, host.partition(".")[0]]
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.append(getpass.getuser())
    return [name for name in names if name]


def summary(error: BaseException) -> str:
    """The error's type and first line, without paths, the host's name or the user's."""
    line = _FROM_FIRST_PATH.sub("[path]", str(error).strip().partition("\n")[0])
    for name in _private_names():
        whole_word = rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])"
        line = re.sub(whole_word, "[name]", line, flags=re.IGNORECASE)
    return f"{type(error).__name__}: {line}"
