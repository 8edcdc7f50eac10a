"""TensorFlow keeps the allocator that it or the program chooses, and the guard serves that
allocator's driver calls. Its stream-ordered one would ignore memory limits and unified memory.
"""

import os

from moorage import _core
from moorage._sharing import is_served, serves_cuda_malloc


def attach() -> None:
    if not is_served("tensorflow"):
        raise _core.Error("only the guard can serve it, and this process has none")
    is_stream_ordered = os.environ.get("TF_GPU_ALLOCATOR") == "cuda_malloc_async"
    if not is_stream_ordered and not serves_cuda_malloc("tensorflow"):
        raise _core.Error("--memory plain leaves cudaMalloc to the driver")
