# Needs a runner with the label "gpu", Python 3.11 or later, and the CUDA toolkit on its PATH.
# Pull requests do not start it, because their code would run on that machine.
name: GPU

on:
  schedule:
    - cron: "41 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gpu-check:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make install
      - run: make gpu-check LIMIT=3600
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-check
          path: results/
