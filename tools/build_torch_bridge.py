"""Compile the PyTorch bridge against a release that is not installed: `VERSION`, such as 2.16.0."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from moorage import Error
from moorage.adapters.torch_bridge import bridge_for

NEEDED = ("torch/include/", "torch/lib/libc10", "torch/version.py")


def unpacked(version: str) -> Path:
    folder = Path(__file__).resolve().parent.parent / "build" / f"torch-{version}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            download = ["download", "-q", "--no-deps", "-d", scratch, f"torch=={version}"]
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(scratch, [n for n in wheel.namelist() if n.startswith(NEEDED)])
            Path(scratch, "torch").rename(folder)
    return folder


def main(version: str) -> None:
    bridge = bridge_for(unpacked(version))
    if bridge is None:
        raise SystemExit(f"the wheel of torch {version} has no CUDA")
    try:
        bridge.build()
    except Error as error:
        raise SystemExit(f"torch {version}: {error}") from None
    print(f"The bridge compiles against torch {version}")


if __name__ == "__main__":
    main(sys.argv[1])
