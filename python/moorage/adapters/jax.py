"""JAX accepts no allocator, so it takes turns with the pool instead.

It asks the driver for each buffer and returns it when freed. When that would fail, the guard has
the pool give up idle pages. JAX reads these settings when it first uses a device.
"""

import os


def attach() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
