"""A memory pool asks for hardware decompression, as RMM's does on every GPU.

Right: it counts against the limit, unless the GPU has such an engine. Then it needs the driver's
own pages.
"""

import ctypes as C
import os

from common import U64, Cuda, GiB, case, change_driver, expect, run

DRIVER = """
int cuDeviceGetAttribute(int* value, int which, int device) {
  if (which != 136) return NEXT(cuDeviceGetAttribute)(value, which, device);
  return *value = atoi(getenv("ALGORITHMS")), 0;
}
"""
OUT_OF_MEMORY = 2


def job():
    cuda = Cuda()
    properties = (C.c_int * 22)(1, 0, 1, 0)
    properties[8] = 2  # Its usage.
    mempool = cuda.get("cuMemPoolCreate", properties)
    result = cuda.raw.cuMemAllocFromPoolAsync(C.byref(U64()), U64(2 * GiB), mempool, None)
    expect(result == (OUT_OF_MEMORY if os.environ["ALGORITHMS"] == "0" else 0), f"it gave {result}")


def main():
    change_driver(DRIVER)
    for algorithms in ("0", "7"):
        run(job, "--pool-limit", "1GiB", ALGORITHMS=algorithms)


case(main)
