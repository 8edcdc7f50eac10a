"""Real Spark, in local and local-cluster mode, on a simulated machine."""

import json
from types import SimpleNamespace

import moorage
import moorage.spark
import pytest
from engine_support import MIB, assert_paged, cpus_near, new_uuids, play, two_sockets, uuids
from moorage.spark._orders import Orders
from moorage.spark._task import Worker

GPUS = [name[4:] for name in uuids("dgx-1")]
TOTAL = sum(range(0, 60000, 2))
HEADROOM, SAM = "spark.rapids.ml.sam.headroom", "spark.rapids.ml.sam.enabled"
SHARE = "spark.task.resource.gpu.amount"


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
    found = spark("local_cluster")
    tasks = found["tasks"]
    for task in tasks:
        assert_on(task, int(*task["assigned"]))
        assert task["env"]["MOORAGE_MEMORY"] == "system"
        assert task["env"]["MOORAGE_HEADROOM"] == str(512 * MIB)
        half = moorage.devices("dgx-1")[0]["memory_bytes"] // 2
        assert task["limit"] == half - 512 * MIB
    assert {task["assigned"][0] for task in tasks} == {"5", "2"}
    assert len({task["pid"] for task in tasks}) < len(tasks)
    assert sum(task["total"] for task in tasks) == TOTAL
    assert [task["limit"] for task in found["whole"]] == [None]


def test_a_fraction_divides_the_users_limit_and_a_stage_may_ask_for_more(spark):
    found = spark("fractions")
    assert_paged(found["paged"])
    tasks = found["tasks"]
    assert [task["limit"] // MIB for task in tasks] == [1024, 12288, 12288, 12288]
    pair = tasks[2]
    assert sorted(pair["contexts"]) == sorted([GPUS[5], GPUS[2]])
    assert pair["guarded"] and pair["env"]["MOORAGE_GUARD"] == "strict" and pair["peer"] == 0
    assert pair["cpus"] == sorted({*cpus_near(5), *cpus_near(2)})


def test_local_tasks_take_turns_at_groups_of_the_chosen_devices(cli):
    code = """if True:
        import json, types, moorage.spark
        from moorage.spark._task import Orders, Worker
        found = moorage.spark.settings("local[2]", devices="3-7", gpus_per_worker=2)
        worker = Worker()
        worker.orders = Orders.parse(found["spark.python.worker.module"])
        for partition in range(3):
            task = types.SimpleNamespace(
                resources=dict, getLocalProperty={}.get, partitionId=lambda: partition
            )
            assignment = worker.assignment_of(task, always=True)
            print(*assignment.devices)
        worker.take(assignment)
        print(*(device["uuid"] for device in moorage.devices()))
    """
    lines = cli.python("dgx-1", code).stdout.splitlines()
    first, second = uuids("dgx-1")[3:5], uuids("dgx-1")[5:7]
    assert [line.split() for line in lines] == [first, second, first, first]


def test_free_devices_are_chosen_once_and_stay_claimed(cli, machine_file):
    code = """if True:
        import moorage.spark
        for _ in range(2):
            template = str(moorage.spark.settings("local", devices="free:2"))
        print(*(device["index"] for device in moorage.devices() if device["uuid"] in template))
        print(moorage.plan(devices="free:1")["workers"][0]["device"]["index"])
    """
    assert cli.python(machine_file(change=new_uuids), code).stdout.splitlines() == ["0 1", "2"]


@pytest.mark.parametrize(
    ("options", "amounts"),
    [
        ({"gpus_per_worker": 2}, ["2", "2"]),
        ({"gpus_per_worker": 2, "gpus_per_executor": 8}, ["2", "8"]),
        ({"gpus_per_worker": "all", "gpus_per_executor": 4}, ["4", "4"]),
    ],
)
def test_a_cluster_is_asked_for_each_tasks_gpus(options, amounts):
    found = moorage.spark.settings("yarn", **options)
    assert [found[SHARE], found["spark.executor.resource.gpu.amount"]] == amounts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus_per_worker": 4, "gpus_per_executor": 2}, "gpus_per_executor is 2; raise that"),
        ({"gpus_per_worker": 2, "workers_per_gpu": 2}, "cannot share a task's several GPUs"),
        ({"devices": "0-3"}, "devices is Spark's to decide on yarn"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused(options, message):
    with pytest.raises(moorage.RequestError, match=message):
        moorage.spark.settings("yarn", **options)


def task_with(cpus=1, **properties):
    named = {"most": "resource.maxTasksPerExecutor", "cores": "resource.executor.cores"}
    properties = {named.get(name, name): value for name, value in properties.items()}
    resources = {"gpu": SimpleNamespace(addresses=["0"])}
    return SimpleNamespace(
        cpus=lambda: cpus, getLocalProperty=properties.get, resources=lambda: resources
    )


def assignment(task, **options):
    worker = Worker()
    worker.orders = Orders(options, {SHARE: "0.08", "spark.executor.resource.gpu.amount": "2"})
    return worker.assignment_of(task, always=False)


def test_a_fraction_alone_caps_nothing():
    found = assignment(task_with())
    assert (found.options, found.part) == ({}, 1)


@pytest.mark.parametrize(
    ("task", "sharers"),
    [
        (task_with(), 12),
        (task_with(most="24"), 12),
        (task_with(most="4", cores="4"), 12),  # Spark packs these four onto one GPU.
        (task_with(most="2", cores="4"), 1),
        (task_with(most="4", cores="16"), 2),
        (task_with(cpus=7), 1),  # As spark-rapids-ml trains, on a Spark that gives no count.
        (task_with(**{SHARE: "0.5"}), 2),
    ],
)
def test_a_stages_own_demand_replaces_the_sessions_fraction(task, sharers):
    assert assignment(task, pool_limit="1GiB").part == 1 / sharers
    shared = assignment(task, pool_limit="1GiB", workers_per_gpu="12")
    assert (shared.options["workers_per_gpu"], shared.part) == (str(sharers), 1)


def test_a_template_that_an_earlier_release_made_is_still_read():
    orders = Orders.parse("pyspark.worker|pool_limit=1GiB|true|${" + SAM + "}|2g|0.25|yarn")
    assert orders.options_for({}.get) == {"pool_limit": "1GiB", "memory": "managed"}
    assert orders.tasks_per_gpu(task_with()) == 4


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
