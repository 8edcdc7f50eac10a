"""Real Spark, in local and local-cluster mode, on a simulated machine."""

import json

import moorage
import moorage.spark
import pytest
from engine_support import MIB, cpus_near, play, two_sockets, uuids
from moorage.spark._orders import Orders

GPUS = [name[4:] for name in uuids("dgx-1")]
TOTAL = sum(range(0, 60000, 2))
HEADROOM, SAM = "spark.rapids.ml.sam.headroom", "spark.rapids.ml.sam.enabled"


def with_hmm(machine):
    two_sockets(machine)
    for gpu in machine["gpus"]:
        gpu["addressing"] = "hmm"


@pytest.fixture
def spark(cli, machine_file, tmp_path):
    env = {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
        "SPARK_WORKER_DIR": tmp_path,
        "CUDA_VISIBLE_DEVICES": "5,2",
    }
    return lambda scene: play(
        cli, machine_file(change=with_hmm), "spark_job.py", scene, tmp_path, env
    )


def assert_on(task, index):
    assert task["sees"] == task["contexts"] == task["early"] == [GPUS[index]]
    assert task["bound"][4:] == GPUS[index]
    assert task["cpus"] == cpus_near(index)
    assert task["guarded"]


def test_local_mode_moves_one_reused_worker_between_gpus(spark):
    found = spark("local")
    tasks = found["tasks"] + found["again"] + found["same"]
    for task, index in zip(tasks, [5, 2, 5, 5, 5], strict=True):
        assert_on(task, index)
        assert (task["env"]["MOORAGE_MEMORY"], task["limit"]) == ("managed", 1024 * MIB)
    assert len({task["pid"] for task in tasks}) == 1
    # Each binding has a job name of its own: a worker that stays on its GPU is not started afresh.
    assert len({task["env"]["MOORAGE_JOB"] for task in tasks}) == 3
    assert sum(task["total"] for task in found["tasks"]) == found["again"][0]["total"] == TOTAL

    assert found["udf"] == f"system {2048 * MIB} 1"
    assert "are both true; choose one" in found["both"]


def test_local_cluster_binds_each_task_to_the_address_that_spark_gave_it(spark):
    tasks = spark("local_cluster")["tasks"]
    for task in tasks:
        assert_on(task, int(*task["assigned"]))
        assert task["env"]["MOORAGE_MEMORY"] == "system"
        assert task["env"]["MOORAGE_HEADROOM"] == str(512 * MIB)
        half = moorage.devices("dgx-1")[0]["memory_bytes"] // 2
        assert task["limit"] == half - 512 * MIB
    assert {task["assigned"][0] for task in tasks} == {"5", "2"}
    assert len({task["pid"] for task in tasks}) < len(tasks)
    assert sum(task["total"] for task in tasks) == TOTAL


def discovered(cli, machine, **options):
    return cli("simulate", machine, "--", moorage.spark.discovery_script(), **options)


def test_discovery_speaks_sparks_protocol(cli):
    assert json.loads(discovered(cli, "polaris").stdout) == {"name": "gpu", "addresses": [*"0123"]}
    addresses = json.loads(discovered(cli, "dgx-a100-mig-mixed").stdout)["addresses"]
    for address, device in zip(addresses, moorage.devices("dgx-a100-mig-mixed"), strict=True):
        assert address == (device["uuid"] if ":" in device["label"] else str(device["index"]))
    assert any(address.startswith("MIG-") for address in addresses)

    refused = discovered(cli, "polaris", env={"CUDA_VISIBLE_DEVICES": ""}, status=1)
    assert (refused.stdout, "leaves no GPU" in refused.stderr) == ("", True)


def test_bind_alone_is_repeatable_and_says_when_it_is_too_late(cli):
    code = """if True:
        import sys, types, moorage.spark
        sys.path.append(sys.argv[1])
        from engine_support import whereabouts
        gpu = types.SimpleNamespace(addresses=[sys.argv[2]])
        task = types.SimpleNamespace(resources=lambda: {"gpu": gpu}, getLocalProperty={}.get)
        context = types.SimpleNamespace(get=lambda: task)
        sys.modules["pyspark"] = types.SimpleNamespace(TaskContext=context)
        for _ in range(2):
            print(moorage.spark.bind()["uuid"][4:], *whereabouts()["contexts"])
        gpu.addresses = ["0"]
        moorage.spark.bind()
    """
    slice_ = uuids("dgx-a100-mig-mixed")[-1]
    for machine, address, wanted, visible in [
        ("dgx-1", "2", GPUS[2], None),
        ("dgx-1", "2", GPUS[2], "0,1,2,3"),
        ("dgx-a100-mig-mixed", slice_, slice_[4:], None),
    ]:
        here, env = __file__.rpartition("/")[0], {"CUDA_VISIBLE_DEVICES": visible}
        done = cli.python(machine, code, here, address, env=env, status=1)
        assert done.stdout.split() == [wanted] * 4
        assert "CUDA has already started" in done.stderr


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("1", 1), ("300b", 300), ("4k", 4096), (" 512M ", 512 * MIB), ("2gb", 2048 * MIB)],
)
def test_headroom_is_in_sparks_binary_units(text, size):
    options = Orders().options_for({SAM: "true", HEADROOM: text}.get)
    assert options == {"memory": "system", "headroom": f"{size}B"}


@pytest.mark.parametrize(
    "bad", [{HEADROOM: "1.5g"}, {HEADROOM: "-1g"}, {HEADROOM: "g"}, {SAM: "yes"}]
)
def test_a_bad_setting_is_named(bad):
    ((name, text),) = bad.items()
    with pytest.raises(moorage.RequestError, match=f"{name} is '{text}'; write"):
        Orders().options_for(({SAM: "true"} | bad).get)


@pytest.mark.parametrize("tasks", range(1, 40))
def test_the_share_gives_spark_and_the_worker_the_same_count(tasks):
    share = moorage.spark.settings("yarn", workers_per_gpu=tasks)["spark.task.resource.gpu.amount"]
    assert int(1 / float(share)) == tasks


@pytest.mark.parametrize("master", ["local", "local[*]", "local[4,2]", "local-cluster[2,1,1024]"])
def test_no_gpus_are_asked_of_a_master_that_cannot_assign_them(master):
    assert not [name for name in moorage.spark.settings(master) if "resource" in name]
    with pytest.raises(moorage.RequestError, match="assigns no GPUs"):
        moorage.spark.settings(master, gpus_per_executor=2)
