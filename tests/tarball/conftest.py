"""The tarball that `make tarball` left in dist/, in a root with no Python and no compiler.

The root has only Debian's packages of glibc and libgcc, unless BARE_ROOT names another.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    if other := os.environ.get("BARE_ROOT"):
        shutil.copytree(other, root, symlinks=True, dirs_exist_ok=True)
    else:
        packages = tmp_path_factory.mktemp("packages")
        subprocess.run(["apt-get", "download", "libc6", "libgcc-s1"], cwd=packages, check=True)
        for name in "lib", "lib64":
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        for package in packages.glob("*.deb"):
            files = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
            subprocess.run(
                ["tar", "x", "--keep-directory-symlink"], input=files, cwd=root, check=True
            )
    for name in "proc", "dev", "tmp", "sys", "run":
        (root / name).mkdir(exist_ok=True)
    return root


@pytest.fixture(scope="session")
def folder(root):
    """The unpacked tarball, inside the root. Its name has a space, which LD_PRELOAD cannot hold."""
    (tarball,) = SOURCE.glob("dist/moorage-*-linux-*.tar.gz")
    folder = root / "any where"
    folder.mkdir()
    subprocess.run(["tar", "xf", tarball, "--strip-components=1"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def program(root, folder):
    """The path in the root of tests/programs/holds_blocks.c, built for any glibc."""
    parts = SOURCE / "build/tarball/old-glibc"
    old_glibc = [parts / "stand-ins.o", *parts.glob("lib*.so.?"), "-Wl,--wrap=__libc_start_main"]
    words = ["cc", "-O1", SOURCE / "tests/programs/holds_blocks.c", "-o", root / "holds_blocks"]
    driver = folder / "lib/moorage/lib/simulator/libcuda.so.1"
    subprocess.run([*words, driver, *old_glibc, "-Wl,--gc-sections"], check=True)
    return "/holds_blocks"
