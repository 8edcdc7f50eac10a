"""MOORAGE_STATE_DIR is a relative path, and the wrapped program changes folder before it uses CUDA.

Right: the path means what it meant to `moorage wrap`. So `moorage trim` finds the job from there,
and nothing appears in the program's folder.
"""

import os

from common import GiB, Gpu, check, expect, listen, say


def job():
    os.chdir("data")
    Gpu().allocate(GiB)
    say("running")
    listen()


def scenario(machine):
    data = machine.folder / "data"
    data.mkdir()
    machine.environment["MOORAGE_STATE_DIR"] = "state"
    running = machine.start(job)
    running.hear()
    status, output, errors = machine.moorage("trim", running.pid).wait()
    litter = os.listdir(data)
    seen = f"the job's folder has {litter}; trim said: {(output + errors).strip()}"
    expect(status == 0 and not litter, seen)
    return seen


check(scenario, alone=False)
