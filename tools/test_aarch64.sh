#!/usr/bin/env bash
# Cross-compiles the CPU kernels for aarch64, and runs pytest on them under qemu.
#
# Usage: tools/test_aarch64.sh FOLDER [pytest's arguments]
#
# It needs Debian 12 with g++-aarch64-linux-gnu and qemu-user, and installs nothing on the
# system. FOLDER gets an aarch64 Python with torch, about 6 GB, which later runs reuse. $PYTHON is
# the host's interpreter, with pip, CMake and Ninja.
set -euo pipefail
source=$(realpath "$(dirname "$0")/..")
folder=$(realpath --canonicalize-missing "$1")
root=$folder/root
host_python=${PYTHON:-python3}
PATH=$PATH:$("$host_python" -c "import sysconfig; print(sysconfig.get_path('scripts'))")
unset PYTHONPATH

# Unpacks the distribution's arm64 Python. Apt keeps its lists and downloads in the folder.
unpack_python() {
  mkdir -p "$folder"/apt/{lists,archives}/partial "$root"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o Dir::State="$folder/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$folder/apt")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
  for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done

  # With -0 this wrapper becomes sys.executable, so the tests' subprocesses run under qemu too.
  cat >"$root/usr/bin/python" <<'WRAPPER'
#!/bin/sh
exec qemu-aarch64 -cpu cortex-a76 -L "${0%/usr/bin/python}" -0 "$0" "${0}3" "$@"
WRAPPER
  chmod +x "$root/usr/bin/python"
}

# Torch crashes if it reads the host's /proc/cpuinfo. Qemu looks for every file under $root first.
describe_processors() {
  mkdir -p "$root/proc"
  for processor in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\n' "processor : $processor" "CPU implementer : 0x41" "CPU architecture: 8" \
      "CPU variant : 0x4" "CPU part : 0xd0b" "CPU revision : 1" ""
  done >"$root/proc/cpuinfo"
}

install_wheels() {
  local version
  version=$("$root/usr/bin/python" -c "import platform; print(platform.python_version())")
  "$host_python" -m pip install --quiet --no-compile --no-warn-conflicts --only-binary=:all: \
    --target "$root/usr/lib/python3/dist-packages" --python-version "$version" \
    --platform=manylinux{2014,_2_{18..28}}_aarch64 \
    torch torchvision torchmetrics rich typer msgspec pybind11 \
    pytest hypothesis pycocotools shapely scikit-image
  # Compiling bytecode under qemu takes minutes. The host's serves if its Python has that version.
  "$host_python" -m compileall -qq -x '/(tests?|triton)/' "$root"/usr/lib/python3* || true
}

if [[ ! -e $folder/ready ]]; then
  unpack_python
  install_wheels
  touch "$folder/ready"
fi
describe_processors

cmake -S "$source" -B "$folder/build" -G Ninja -DPYOPS_CUDA=OFF \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DPython_EXECUTABLE="$root/usr/bin/python" \
  -DPython_INCLUDE_DIR="$(echo "$root"/usr/include/python3*)"
cmake --build "$folder/build"

# The tests run on a copy, so the checkout keeps its own libraries.
rm -rf "$folder/copy"
mkdir "$folder/copy"
tar -C "$source" -c --exclude='*.so' pyops tests pyproject.toml | tar -C "$folder/copy" -x
cmake --install "$folder/build" --prefix "$folder/copy/pyops"
cd "$folder/copy"
"$root/usr/bin/python" -m pytest "${@:2}"
