#!/usr/bin/env bash
# sysroot.sh FOLDER PACKAGE...
# Unpacks the arm64 builds of these packages, and all that they need, into FOLDER. apt works from a
# scratch state, so this needs no root, and the system gains no second architecture.
set -euo pipefail

folder=$1
shift
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$state"/{lists,archives}/partial
touch "$state/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
  -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends "$@"

rm -rf "$folder"
mkdir -p "$folder/usr/lib"
ln -s usr/lib "$folder/lib"
for package in "$state"/archives/*.deb; do
  dpkg-deb --fsys-tarfile "$package" | tar x --keep-directory-symlink --no-same-owner -C "$folder"
done
