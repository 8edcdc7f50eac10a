"""Stands in for the user's own program in the manual's commands. With `wait`, it stays."""

import ctypes
import os
import sys

driver = ctypes.CDLL("libcuda.so.1")
context, block = ctypes.c_void_p(), ctypes.c_uint64()
assert driver.cuInit(0) == 0
assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), int(os.getenv("LOCAL_RANK", 0))) == 0
assert driver.cuCtxSetCurrent(context) == 0
assert driver.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(64 << 20)) == 0
assert driver.cuMemsetD8Async(block, 1, ctypes.c_size_t(4096), None) == 0
assert driver.cuCtxSynchronize() == 0
if sys.argv[1:] == ["wait"]:
    print(os.getpid(), flush=True)
    sys.stdin.read()
