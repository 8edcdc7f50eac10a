"""The Spark settings that put moorage to work."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from moorage import _assignment, _core
from moorage._options import WorkerOptions
from moorage.spark._orders import Orders, is_local

if TYPE_CHECKING:
    from typing_extensions import Unpack


def discovery_script() -> str:
    """The path of the program that lists a machine's GPUs and MIG slices for Spark."""
    return str(Path(_core.__file__).absolute().parent / "libexec/spark-gpus")


def settings(
    master: str, *, gpus_per_executor: int = 1, **options: Unpack[WorkerOptions]
) -> dict[str, str]:
    """The settings for a session on `master`, such as "local[8]", "yarn" or "spark://host:7077".

    Options are those of `moorage.attach`; `workers_per_gpu` tasks run on each GPU at once.
    """
    words = _assignment.as_text(options)
    if not isinstance(gpus_per_executor, int) or gpus_per_executor < 1:
        raise _core.RequestError(
            f"gpus_per_executor is {gpus_per_executor!r}; give a whole number from 1"
        )
    found = {
        "spark.python.use.daemon": "true",
        "spark.python.daemon.module": "moorage.spark._daemon",
        "spark.python.worker.module": Orders.template(words),
        "spark.master": master,
    }
    if not _can_assign_gpus(master):
        if gpus_per_executor != 1:
            raise _core.RequestError(
                f"Spark assigns no GPUs on {master}, where tasks take all of them in turn; leave "
                "gpus_per_executor out, or use local-cluster[1,CORES,MIB]"
            )
        return found
    found |= {
        "spark.executor.resource.gpu.discoveryScript": discovery_script(),
        "spark.executor.resource.gpu.amount": str(gpus_per_executor),
        "spark.task.resource.gpu.amount": _share(int(words.get("workers_per_gpu", 1))),
    }
    if master.startswith("local-cluster"):
        found["spark.worker.resource.gpu.discoveryScript"] = discovery_script()
        found["spark.worker.resource.gpu.amount"] = str(gpus_per_executor)
    return found


def _can_assign_gpus(master: str) -> bool:
    """Several workers of a local-cluster would each hand out the same first GPU."""
    return not is_local(master) or re.match(r"local-cluster\[\s*1\s*,", master) is not None


def _share(tasks: int) -> str:
    """Rounded down, since Spark fits as many tasks as whole shares."""
    return "1" if tasks == 1 else f"{10**9 // tasks / 10**9:.9f}".rstrip("0")
