#!/usr/bin/env bash
# Cross-builds the wheel's binaries and the C++ tests in build/aarch64. Its arguments go to ninja.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD/build/aarch64-root

# CMake asks Arm's own Python for its headers and for the name of an extension module.
cat >"$root/python" <<END
#!/bin/sh
PYTHONPATH='$root/pypi' exec qemu-aarch64 -L '$root' '$root/usr/bin/python3' "\$@"
END
chmod +x "$root/python"

[ -e build/aarch64/build.ninja ] || cmake -B build/aarch64 -G Ninja --log-level=WARNING \
  --toolchain cmake/Aarch64.cmake -DCMAKE_SYSROOT="$root" -DPython_EXECUTABLE="$root/python" \
  -DPython_INCLUDE_DIR="$(echo "$root"/usr/include/python3.*)" -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 \
  -DMOORAGE_SELF_CONTAINED=ON -DMOORAGE_TESTS=ON
ninja -C build/aarch64 "$@"
