#!/usr/bin/env bash
# Runs the tests of build/aarch64, and the tarball in dist/aarch64, under qemu. Its arguments go to
# the first ctest.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD/build/aarch64-root
build=$PWD/build/aarch64
export QEMU_LD_PREFIX=$root
# qemu keeps a record of each page that is reserved. Under a limit, the pool reserves in small steps.
ulimit -Sv $((288 << 20)) -c 0

# The tarball and the Python package, in a folder whose programs the system can start.
prefix=$build/installed
rm -rf "$prefix"
mkdir "$prefix"
tar xf dist/aarch64/*.tar.gz --strip-components=1 -C "$prefix"
cp -r python/moorage/* "$build"/moorage/_core.*.so "$prefix/lib/moorage"
# As pip would leave it. --lines passes over installed packages.
mkdir "$prefix/lib/moorage.dist-info"
echo moorage/ >"$prefix/lib/moorage.dist-info/RECORD"
cp tools/aarch64/{cc,emulate} "$root"/usr/bin/{python3,env} "$prefix/bin"
cc -O1 -static tools/aarch64/stand_in.c -o "$prefix/bin/stand-in" -DROOT="\"$root\"" \
  -DQEMU="\"$(command -v qemu-aarch64)\""
"$prefix/bin/emulate" "$prefix"/bin/{moorage,python3,env} "$prefix"/lib/moorage/libexec/*

# joined SEPARATOR FILE...: the names of cases in these lists.
joined() { grep -hv '^#\|^$' "${@:2}" | sed -z "s/\n/$1/g; s/$1\$//"; }

run_ctest() {
  ctest --test-dir "$build" -j "${JOBS:-$(nproc)}" --timeout 600 --no-tests=error --output-on-failure "$@"
}

# The preloaded guard, the command and the Python module, in Arm's own Python.
run_pytest() {
  PATH=$prefix/bin:$PATH PYTHONHOME=$root/usr PYTHONPATH=$prefix/lib:$root/pypi python3 -m pytest -q \
    tests/aarch64 tests/python/test_{own_symbols,loading,guard_preload}.py "$@"
}

skipped=tools/aarch64/skipped.txt
small=tools/aarch64/small_pages.txt
status=0
# Grace's pages have 64 KiB.
export QEMU_PAGESIZE=65536
run_ctest -E "($(joined '|' $skipped $small))(/|$)" "$@" || status=1
run_pytest -k "not ($(joined ' or ' $skipped $small))" || status=1
export QEMU_PAGESIZE=4096
run_ctest -R "($(joined '|' $small))(/|$)" || status=1
run_pytest -k "$(joined ' or ' $small)" || status=1
cat $skipped - $small <<<""
[ $status = 0 ] && echo "The other cases passed under qemu." || echo "Some cases FAILED: see above."
exit $status
