"""The newest CUDA's headers and runtime, which `make test-setup` installs apart from PyTorch's."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def newest_cuda(name):
    path = ROOT / "build/newest-cuda/nvidia/cu13" / name
    assert path.exists(), f"{path} is missing; run `make test-setup`"
    return path
