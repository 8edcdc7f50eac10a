"""What dask-cuda's options become, and which are refused. No worker is started."""

import inspect
import json
import re
from pathlib import Path

import moorage
import pytest
from engine_support import new_uuids
from moorage.dask import CUDAWorker, LocalCUDACluster, _commands
from moorage.dask._settings import OWN_OPTIONS

GIB = 1 << 30
WHOLE = moorage.devices("dgx-1")[0]["memory_bytes"]

# Each case prints what the nanny of GPU 4 would be given, or the refusal.
PROGRAM = """
import asyncio, json, sys
import moorage
from moorage.dask import LocalCUDACluster

async def outcome(options):
    try:
        cluster = LocalCUDACluster(asynchronous=True, host="127.0.0.1", **options)
    except moorage.RequestError as error:
        return str(error)
    keywords = cluster._nanny_keywords[4]
    await cluster.close()
    variables = keywords["seat"].worker["env"]
    return {name.removeprefix("MOORAGE_"): value for name, value in variables.items()} | {
        "spills at": keywords["data"][1]["device_limit"],
        "keeps": keywords["plugins"][0].release_threshold,
        "imports": keywords["plugins"][0].modules,
        "attributes": [cluster.device_memory_limit, cluster.rmm_pool_size, cluster.host],
    }

print(json.dumps([asyncio.run(outcome(options)) for options in json.loads(sys.argv[1])]))
"""

TAKEN = [
    ({}, {"spills at": int(WHOLE * 0.8), "MEMORY": "device"}),
    ({"CUDA_VISIBLE_DEVICES": [1, 4, 6]}, {"CUDA_VISIBLE_DEVICES": "4,6,1"}),
    ({"device_memory_limit": "auto"}, {"spills at": WHOLE}),
    ({"device_memory_limit": 0}, {"spills at": None}),
    ({"device_memory_limit": 1}, {"spills at": 1}),
    ({"device_memory_limit": 1.0}, {"spills at": WHOLE}),
    ({"device_memory_limit": "0.25"}, {"spills at": WHOLE // 4}),
    ({"device_memory_limit": "5 gb"}, {"spills at": 5 * 10**9}),
    ({"device_memory_limit": 1e9}, {"spills at": 10**9}),
    ({"device_memory_limit": 25769803776 * 0.8}, {"spills at": 20615843020}),
    ({"device_memory_limit": "20615843020.8"}, {"spills at": 20615843020}),
    ({"device_memory_limit": False}, {"spills at": None}),
    ({"rmm_pool_size": True}, {"POOL_SIZE": "1"}),
    ({"rmm_pool_size": False}, {"POOL_SIZE": None}),
    ({"rmm_pool_size": GIB * 0.7}, {"POOL_SIZE": "751619276"}),
    ({"rmm_pool_size": "50GB", "rmm_managed_memory": True}, {"POOL_SIZE": None}),
    ({"jit_unspill": False, "shared_filesystem": True}, {"MEMORY": "device"}),
    ({"gpu_size": "10GiB"}, {"GPU_SIZE": str(10 * GIB), "spills at": 8 * GIB}),
    ({"devices": "3-5"}, {"CUDA_VISIBLE_DEVICES": "4,5,3"}),
    ({"gpus_per_worker": 4, "visible": "own"}, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}),
    ({"devices": "4,6"}, {"CUDA_VISIBLE_DEVICES": "4,6"}),
    ({"resources": {"GPU": 1}, "config": {"a": 1}, "lifetime": "1h"}, {"MEMORY": "device"}),
    (
        {"device_memory_limit": "1GiB", "rmm_pool_size": "1GB"},
        {"attributes": [GIB, "1GB", "127.0.0.1"]},
    ),
    ({"rmm_pool_size": "2GiB"}, {"POOL_SIZE": str(2 * GIB)}),
    ({"rmm_maximum_pool_size": "10Gi"}, {"POOL_LIMIT": str(10 * GIB), "spills at": 8 * GIB}),
    ({"headroom": "10GiB"}, {"spills at": int((WHOLE - 10 * GIB) * 0.8)}),
    ({"rmm_managed_memory": True}, {"MEMORY": "managed"}),
    ({"rmm_async": True, "rmm_release_threshold": "1GiB"}, {"keeps": GIB}),
    ({"rmm_allocator_external_lib_list": "torch, cupy"}, {"SHARE": "torch,cupy,rmm"}),
    ({"rmm_allocator_external_lib_list": ["cupy"]}, {"SHARE": "cupy,rmm"}),
    ({"pre_import": "json,csv"}, {"imports": ["json", "csv"]}),
]
REFUSED = [
    ({"rmm_pool_size": "GB"}, "rmm_pool_size: 'GB'"),
    ({"rmm_pool_size": "-1GB"}, "rmm_pool_size: '-1GB'"),
    ({"rmm_pool_size": "2GB", "rmm_maximum_pool_size": "1GB"}, "rmm_maximum_pool_size"),
    ({"device_memory_limit": "1,000"}, "device_memory_limit: '1,000'"),
    ({"memory_limit": "lots"}, "memory_limit: 'lots'"),
    ({"rmm_async": True, "rmm_managed_memory": True}, "does not go with rmm_async"),
    ({"rmm_release_threshold": "1GB"}, "needs rmm_async"),
    ({"rmm_allocator_external_lib_list": "torch,keras"}, "'keras' is not known"),
    ({"enable_cudf_spill": True}, "enable_cudf_spill needs cudf"),
    ({"enable_nvlink": True}, "enable_nvlink needs distributed-ucxx"),
    ({"enable_infiniband": True, "protocol": "tcp"}, "needs protocol 'ucx'"),
    ({"pool_limit": "1GiB"}, "called rmm_maximum_pool_size"),
    ({"worker_class": "os.path"}, "give a Worker or Nanny class"),
    ({"local_directory": "/dev/null/x"}, "local_directory: cannot write in '/dev/null/x'"),
    ({"rmm_log_directory": "/proc"}, "rmm_log_directory: cannot write in '/proc'"),
    ({"jit_unspill": True}, "jit_unspill is not offered"),
    ({"rmm_poolsize": "1GB"}, "not a keyword of LocalCUDACluster; use rmm_pool_size,"),
    ({"devices": "4", "CUDA_VISIBLE_DEVICES": "5"}, "does not go with devices='4'"),
    (
        {"rmm_managed_memory": True, "rmm_pool_size": "60GB", "rmm_maximum_pool_size": "50GB"},
        "'60GB' is more than rmm_maximum_pool_size '50GB'",
    ),
    ({"gpus_per_worker": 2, "n_workers": 5}, "5 workers are more than the 4"),
    ({"processes": False}, "processes=False"),
    ({"n_workers": 9}, "9 workers are more than the 8"),
    ({"threads_per_worker": 0}, "threads_per_worker is 0"),
    ({"CUDA_VISIBLE_DEVICES": "4,9"}, "CUDA_VISIBLE_DEVICES"),
    ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "env sets CUDA_VISIBLE_DEVICES"),
    ({"data": {}, "device_memory_limit": "1GB"}, "data replaces the store"),
]


def outcomes(cli, cases):
    printed = cli.python("dgx-1", PROGRAM, json.dumps([options for options, _ in cases])).stdout
    return zip(cases, json.loads(printed), strict=True)


def test_options_map_onto_the_pool(cli):
    for (options, wanted), found in outcomes(cli, TAKEN):
        assert isinstance(found, dict), (options, found)
        assert {name: found[name] for name in wanted} == wanted, options


def test_a_size_that_cannot_be_reached_gets_a_notice(cli):
    cases = [
        {"device_memory_limit": "2GB", "rmm_maximum_pool_size": "1GB"},
        {"rmm_managed_memory": True, "rmm_pool_size": "2TB", "host_limit": "1GB"},
    ]
    printed = cli.python(
        "dgx-1", PROGRAM, json.dumps(cases), env={"CUDA_VISIBLE_DEVICES": 4}
    ).stderr
    assert "results will not spill" in printed and "raise host_limit" in printed


def test_a_cluster_holds_its_free_gpus_until_it_is_closed_or_fails(cli, machine_file):
    code = """
import asyncio, moorage
from moorage.dask import LocalCUDACluster

def cluster(**more):
    made = LocalCUDACluster(devices="free:2", asynchronous=True, host="127.0.0.1", **more)
    print(*made.cuda_visible_devices)
    return made

async def main():
    first, second = cluster(), cluster()
    await first.close()
    try:
        cluster(n_workers=3)
    except moorage.RequestError:
        await cluster().close()
    await second.close()

asyncio.run(main())
"""
    printed = cli.python(machine_file(change=new_uuids), code).stdout
    assert printed.splitlines() == ["0 1", "2 3", "0 1"]


def test_an_option_that_cannot_be_honoured_is_refused_by_name(cli):
    for (options, wanted), found in outcomes(cli, REFUSED):
        assert isinstance(found, str) and wanted in found, (options, found)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "no scheduler is named"),
        ("127.0.0.1:1 --rmm-pool-size lots", "--rmm-pool-size: 'lots'"),
        ("127.0.0.1:1 --rmm-pool 1GB", "'--rmm-pool' is not an option"),
        (f"127.0.0.1:1 --tls-cert {__file__}", "TLS needs both --tls-ca-file and --tls-cert"),
        ("127.0.0.1:1 --worker-port 9000:9003", "give 9000:9007"),
        ("127.0.0.1:1 --device-memory-limit 1.5", " --device-memory-limit: '1.5'"),
        ("127.0.0.1:1 --devices 9", " --devices: "),
        ("127.0.0.1:1 --enable-jit-unspill", "--enable-jit-unspill is not offered"),
    ],
    ids=["scheduler", "size", "flag", "tls", "ports", "limit", "devices", "jit"],
)
def test_the_command_names_a_bad_flag(cli, flags, message):
    printed = cli.on("dgx-1", "dask-worker", *flags.split(), status=2).stderr
    (line,) = [line for line in printed.splitlines() if "simulated" not in line]
    assert message in line


def test_the_migration_page_has_every_option():
    page = (Path(__file__).resolve().parents[2] / "docs/guides/clusters.md").read_text()
    page = page.partition("## Moving from dask-cuda")[2].partition("\n## ")[0]
    named = {word.replace("-", "_") for word in re.findall(r"`(?:--)?([\w-]+)", page)}
    keywords = {*inspect.signature(LocalCUDACluster).parameters}
    keywords |= {*inspect.signature(CUDAWorker).parameters}
    flags = {option.opts[0].lstrip("-").replace("-", "_") for option in _commands.worker.params}
    assert (keywords | flags) - named - {*OWN_OPTIONS} == {"kwargs"}
