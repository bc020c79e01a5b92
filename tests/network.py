"""Tests that download something skip for a missing network, and for no other reason.

The check calls no code of ours, so that no fault of ours can look like a missing network.
"""

import pytest

#: How such a skip's reason starts. The end of the run lists them.
NO_NETWORK = "no network:"


def require_hub(*models):
    """Skips the test unless Hugging Face's hub answers for each of these models."""
    hub = pytest.importorskip("huggingface_hub")
    httpx = pytest.importorskip("httpx")
    for model in models:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(model, "config.json"), timeout=10)
        except (httpx.HTTPError, hub.errors.OfflineModeIsEnabled) as error:
            pytest.skip(f"{NO_NETWORK} {model} cannot be reached ({type(error).__name__})")
