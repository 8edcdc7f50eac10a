#!/usr/bin/env bash
# pack_tarball.sh BUILD ARCHITECTURE FOLDER
# Packs a self-contained build as FOLDER/moorage-VERSION-linux-ARCHITECTURE.tar.gz.
set -euo pipefail
cd "$(dirname "$0")/.."

name=moorage-$(sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)-linux-$2
rm -rf "build/$name" "$3"/moorage-*-linux-*.tar.gz
umask 022
cmake --install "$1" --strip --prefix "build/$name" >/dev/null
python3 tools/check_libraries.py "build/$name"
mkdir -p "$3"
# A build with Python has the wheel's module too.
tar czf "$3/$name.tar.gz" --owner=0 --group=0 --sort=name --exclude='_core.*' -C build "$name"
