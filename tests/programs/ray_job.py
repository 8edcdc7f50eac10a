"""A real Ray node for test_ray.py."""

import os
import tempfile

import moorage.ray
import ray
from engine_support import Eager, open_context, outgrow, perform, whereabouts


@ray.remote(num_cpus=0)
class Actor:
    def __init__(self):
        self.first = whereabouts()

    def look(self):
        return whereabouts() | {"assigned": ray.get_gpu_ids(), "early": self.first["contexts"]}

    def trespass(self, ordinal):
        return open_context(ordinal)


def task(early):
    return whereabouts() | {"assigned": ray.get_gpu_ids(), "early": early["contexts"]}


def jobs():
    found = {}
    actor = Actor.options(num_gpus=1).remote()
    found["actor"] = ray.get(actor.look.remote())
    found["task"] = ray.get(ray.remote(num_gpus=1)(task).remote(Eager()))
    found["paged"] = ray.get(ray.remote(num_gpus=0.05)(outgrow).remote())
    found["no gpu"] = ray.get(ray.remote(lambda: dict(os.environ)).remote())

    pair = Actor.options(num_gpus=2).remote()
    found["pair"] = ray.get(pair.look.remote()) | {"peer": ray.get(pair.trespass.remote(1))}
    ray.kill(pair)

    parts = [Actor.options(num_gpus=share).remote() for share in (0.25, 0.75)]
    found["parts"] = ray.get([part.look.remote() for part in parts])
    for part in parts:
        ray.kill(part)

    unset = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    wide = Actor.options(num_gpus=1, runtime_env=unset).remote()
    found["wide"] = ray.get(wide.look.remote()) | {"stray": ray.get(wide.trespass.remote(0))}

    # The one idle worker stays on its GPU, and is then given a task for another.
    reused = ray.remote(num_gpus=1, max_calls=0)(task)
    found["reused"] = [ray.get(reused.remote(Eager()))]
    ray.kill(actor)
    holder = Actor.options(num_gpus=0.5, runtime_env=unset).remote()
    ray.get(holder.look.remote())
    found["reused"].append(ray.get(reused.options(num_gpus=0.5).remote(Eager())))
    return found


def node():
    # Ray's sockets need a shorter path than pytest's folders have.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as short:
        ray.init(
            address="local",
            num_cpus=1,
            include_dashboard=False,
            object_store_memory=100 << 20,
            runtime_env=moorage.ray.runtime_env(pool_limit="8GiB", memory="paged", guard="strict"),
            _node_ip_address="127.0.0.1",
            _temp_dir=short,
        )
        try:
            return jobs()
        finally:
            ray.shutdown()


if __name__ == "__main__":
    perform(globals())
