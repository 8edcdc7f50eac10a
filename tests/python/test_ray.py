"""A real Ray node on a simulated machine."""

import json

import moorage
import moorage.ray
import pytest
from engine_support import HERE, assert_paged, cpus_near, play, two_sockets, uuids

GIB = 1 << 30
GPUS = [name[4:] for name in uuids("dgx-1")]
NOT_PERMITTED = 800


def loopback_only(home):
    # Even with reporting off, Ray asks the clouds' metadata servers unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": home,
        "RAY_USAGE_STATS_ENABLED": "0",
        # "No cluster": Ray takes 127.0.0.1 instead of looking for a route to the internet.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ADDRESS": None,
        "RAY_DEDUP_LOGS": "0",
        "RAY_memory_monitor_refresh_ms": "0",
    }


def test_tasks_and_actors_get_the_gpu_that_ray_assigned(cli, machine_file, tmp_path):
    env = loopback_only(tmp_path) | {"CUDA_VISIBLE_DEVICES": "6,1,4"}
    found = play(cli, machine_file(change=two_sockets), "ray_job.py", "node", tmp_path, env)

    alone = [found["actor"], found["task"], *found["parts"], *found["reused"]]
    for worker in [*alone, found["wide"]]:
        (index,) = map(int, worker["assigned"])
        assert worker["contexts"] == worker["early"] == [GPUS[index]]
        assert worker["cpus"] == cpus_near(index)
        assert worker["guarded"]
    assert all(worker["sees"] == worker["contexts"] for worker in alone)
    assert found["actor"]["contexts"] != found["task"]["contexts"]
    assert "MOORAGE_DEVICE_UUID" not in found["no gpu"]

    assert found["actor"]["limit"] == found["task"]["limit"] == 8 * GIB
    assert [part["limit"] for part in found["parts"]] == [2 * GIB, 6 * GIB]
    assert [worker["limit"] for worker in found["reused"]] == [8 * GIB, 4 * GIB]

    assert_paged(found["paged"])

    pair = found["pair"]
    assert sorted(pair["sees"]) == sorted(GPUS[int(index)] for index in pair["assigned"])
    assert pair["peer"] == 0 and pair["env"]["MOORAGE_GUARD"] == "strict"
    assert pair["cpus"] == sorted({cpu for gpu in pair["assigned"] for cpu in cpus_near(int(gpu))})

    assert found["wide"]["sees"] == [GPUS[6], GPUS[1], GPUS[4]]
    assert found["wide"]["stray"] == NOT_PERMITTED
    assert "CUDA_VISIBLE_DEVICES" not in found["output"]


def test_a_reused_worker_moves_while_it_has_not_started_cuda(cli, machine_file):
    code = """
import json, os, sys, moorage.ray
sys.path.append(sys.argv[1])
from engine_support import whereabouts
placer = moorage.ray._Placer(dict, {"pool_limit": "100%"})
for gpus, share in [(["6"], 0.5), (["1", "4"], 1.0), (["4"], 1.0), (["1"], 0.25)]:
    placer._place(gpus, share)
    moorage.stats()
print(json.dumps(whereabouts()))
"""
    env = {"CUDA_VISIBLE_DEVICES": "6,1,4"}
    found = json.loads(cli.python(machine_file(change=two_sockets), code, HERE, env=env).stdout)
    assert found["sees"] == found["contexts"] == [GPUS[1]]
    assert found["cpus"] == cpus_near(1)
    assert found["limit"] == moorage.devices("dgx-1")[1]["memory_bytes"] // 4


def test_a_fraction_alone_caps_nothing_and_keeps_the_worker(cli):
    code = """
import json, sys, moorage.ray
sys.path.append(sys.argv[1])
from engine_support import whereabouts
placer = moorage.ray._Placer(dict, {})
for fraction in (0.4, 1.0, 0.2):
    placer._place(["3"], fraction)
    moorage.Buffer(moorage.devices()[0]["memory_bytes"] * 3 // 4).free()
    print(whereabouts()["limit"])
"""
    assert cli.python("dgx-1", code, HERE).stdout.split() == ["None"] * 3


def test_a_size_from_the_users_defaults_is_divided_too(cli, tmp_path):
    code = """
import json, os, sys, moorage.ray
made = moorage.ray.runtime_env(config=sys.argv[1])["env_vars"]["MOORAGE_RAY_OPTIONS"]
os.remove(sys.argv[1])  # Another node need not have the file.
os.environ["MOORAGE_OPTIONS"] = "--pool-size 1GiB"
moorage.ray._Placer(dict, json.loads(made))._place(["3"], 0.25)
moorage.Buffer(1)
print(moorage.stats()["limit_bytes"], moorage.stats()["held_bytes"])
"""
    (tmp_path / "defaults.toml").write_text('pool-limit = "8GiB"\n')
    printed = cli.python("dgx-1", code, tmp_path / "defaults.toml").stdout
    assert printed.split() == [str(2 * GIB), str(GIB // 4)]


def test_the_users_runtime_environment_is_kept():
    base = {"pip": ["emoji"], "env_vars": {"A": "1", "LD_PRELOAD": "libmine.so"}}
    made = moorage.ray.runtime_env(base, share=["torch", "cupy"])
    assert (made["pip"], made["env_vars"]["A"]) == (["emoji"], "1")
    assert made["env_vars"]["LD_PRELOAD"].endswith("/libmoorage_guard.so:libmine.so")
    assert base["env_vars"]["LD_PRELOAD"] == "libmine.so"
    assert "moorage_guard" not in json.dumps(moorage.ray.runtime_env(guard="off"))


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        ({}, {"pool_limit": "lots"}, "'lots' is not a size"),
        ({}, {"tp": 2}, "tp"),
        ({}, {"workers_per_gpu": 2}, "num_gpus=0.5"),
        ({}, {"gpus_per_worker": 2}, "num_gpus=2"),
        ({}, {"devices": "free"}, "set CUDA_VISIBLE_DEVICES"),
        ({"worker_process_setup_hook": "mine.setup"}, {}, r"call moorage\.ray\.setup\(\) from it"),
    ],
)
def test_a_bad_request_is_refused_on_the_driver(base, options, message):
    with pytest.raises(moorage.RequestError, match=message):
        moorage.ray.runtime_env(base, **options)
