# Finds what the next torch release would break. Like a wheel, pyops is built against a released
# torch, and is not built again after the upgrade.
name: Nightly torch

on:
  schedule:
    - cron: "23 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nightly:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Build against the released torch
        run: |
          pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
          pip install --editable ".[test]"
        env:
          PYOPS_BUILD_ISA: native
          PYOPS_CUDA: "OFF"
      - name: Upgrade to nightly torch
        run: >-
          pip install --upgrade --pre torch torchvision
          --index-url https://download.pytorch.org/whl/nightly/cpu
      - run: pyops info
      - run: >-
          python -m pytest -n auto
          tests/ops tests/fuzz tests/nn tests/patching tests/package/test_private_names.py
        env:
          OMP_WAIT_POLICY: passive
