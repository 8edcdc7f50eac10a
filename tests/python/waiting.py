"""Waiting for what another process does."""

import time


def eventually(look, seconds=60):
    """The first true result of `look`."""
    deadline = time.monotonic() + seconds
    while not (result := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
