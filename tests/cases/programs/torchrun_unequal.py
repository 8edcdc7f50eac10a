"""`moorage torchrun` starts a job on two nodes, with three workers on the first and one on the
second. Both launchers run on this machine.

torchrun gives ranks 0 to 3 of 4. Right: the same.
"""

import os
import socket
import sys

from common import check, expect


def worker():
    os.write(1, f"{os.environ['RANK']}/{os.environ['WORLD_SIZE']}\n".encode())


def scenario(machine):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = ("torchrun", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    launchers = []
    for node, (workers, gpus) in enumerate([(3, "0,1,2"), (1, "3")]):
        machine.environment["CUDA_VISIBLE_DEVICES"] = gpus
        place = (f"--node-rank={node}", f"--nproc-per-node={workers}")
        launchers.append(machine.moorage(*job, *place, os.path.abspath(sys.argv[0]), "worker"))
    endings = [launcher.wait() for launcher in launchers]
    ranks = sorted(word for _, output, _ in endings for word in output.split())
    statuses = [status for status, _, _ in endings]
    seen = f"the workers had RANK/WORLD_SIZE {ranks}, and the launchers' statuses were {statuses}"
    expect(ranks == ["0/4", "1/4", "2/4", "3/4"] and not any(statuses), seen)
    return seen


check(scenario, alone=False)
