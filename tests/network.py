"""Tests that download something skip for a missing network, and for no other reason.

The check calls no code of ours, so that no fault of ours can look like a missing network.
"""

from urllib.request import urlopen

import pytest

#: How such a skip's reason starts. The end of the run lists them.
NO_NETWORK = "no network:"


def require_hub(*models):
    """Skips the test unless Hugging Face's hub answers for each of these models."""
    hub = pytest.importorskip("huggingface_hub")
    for model in models:
        try:
            urlopen(hub.hf_hub_url(model, "config.json"), timeout=10).close()
        except OSError as error:
            pytest.skip(f"{NO_NETWORK} {model} cannot be reached ({error})")
