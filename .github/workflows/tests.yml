name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for a CUDA build of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install micromamba and nvcc
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: cuda
          create-args: cuda-nvcc-impl cuda-version=12.9
          init-shell: none
      - name: Build, test and lint
        run: CUDACXX="$MAMBA_ROOT_PREFIX/envs/cuda/bin/nvcc" PYOPS_CUDA=REQUIRED .ci/run
