"""Generated calls of every op, against the references. `make fuzz` runs many more.

PYOPS_FUZZ is the number of calls, or a range such as 500:501 to repeat one. The emulator gets a
tenth as many.
"""

import faulthandler
import os
import sys

import pytest

from tests.fuzz import attention, losses, mask_logits, pixels, regions, rotated
from tests.fuzz.operators import repeat_and_spoil
from tests.fuzz.source import Source
from tests.helpers import Recorder

CALLS = (
    losses.CALLS
    + regions.CALLS
    + pixels.CALLS
    + attention.CALLS
    + mask_logits.CALLS
    + rotated.CALLS
)
_HANG_SECONDS = 120


def numbers(backend):
    first, _, end = os.environ.get("PYOPS_FUZZ", "1500").rpartition(":")
    if first:
        return range(int(first), int(end))
    return range(int(end) // (10 if backend.name.startswith("emulated") else 1))


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_generated_calls(backend, call):
    for number in numbers(backend):
        if CALLS[number % len(CALLS)] is not call:
            continue
        source = Source(number, backend)
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True, file=sys.__stderr__)
        try:
            with Recorder("pyops") as recorder:
                call(source)
            for (operator, arguments), result in zip(recorder.calls, recorder.results, strict=True):
                if operator.__name__ != "check.default":
                    repeat_and_spoil(source, operator, arguments, result)
        except Exception as error:
            error.add_note(f"To repeat this call: PYOPS_FUZZ={number}:{number + 1}")
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
