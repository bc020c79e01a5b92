"""A pytest plugin that replaces an xdist worker once its GPU has become unusable.

After an illegal access or a device assert, every later test of that process would fail too.
"""

import os
import sys


def pytest_runtest_logfinish():
    cuda = sys.modules.get("torch.cuda")
    if "PYTEST_XDIST_WORKER" in os.environ and cuda and cuda.is_initialized():
        try:
            cuda.synchronize()
        except RuntimeError:
            os._exit(1)  # The test's own report has been sent, and xdist starts another worker.
