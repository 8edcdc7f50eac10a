"""`moorage replay`, from the command line."""

import json
import lzma

import pytest
from monitoring_support import DATA, MiB, Site

ACCESSES = DATA / "accesses-version-1.txt"
# Written by RMM 26.10's logging_resource_adaptor.
RMM_LOG = DATA / "rmm-26.10.csv"
PEAK = 3_000_000 + 123_456_789


@pytest.fixture
def replay(cli):
    return lambda *words, **options: cli.on("dgx-1", "replay", *words, **options)


def test_a_log_written_by_rmm_is_replayed(replay):
    done = replay(RMM_LOG, "--json")
    result = json.loads(done.stdout)
    assert (result["operations"], result["peak_live_bytes"]) == (8, PEAK)
    assert result["peak_held_bytes"] >= PEAK and result["fits"] and result["simulated"]
    assert "failed when the log was made: 1" in done.stderr


def as_spreadsheet(text):
    rows = [";".join(f'"{cell}"' for cell in line.split(",")) for line in text.upper().splitlines()]
    return "\r\n".join(["Overnight run;;;;;", "", *rows, ";;;;;", ""]).encode("utf-8-sig")


@pytest.mark.parametrize(
    "save",
    [
        as_spreadsheet,
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: lzma.compress(text.encode()),
    ],
)
def test_a_log_saved_again_reads_the_same(replay, tmp_path, save):
    (tmp_path / "log").write_bytes(save(RMM_LOG.read_text()))
    result = json.loads(replay(tmp_path / "log", "--json").stdout)
    assert (result["operations"], result["peak_live_bytes"]) == (8, PEAK)


def test_the_smallest_limit_fits_and_a_page_less_does_not(replay):
    limit = json.loads(replay(RMM_LOG, "--find-limit", "--json").stdout)["smallest_limit_bytes"]
    replay(RMM_LOG, "--pool-limit", limit)
    assert (
        "does not fit: line 7" in replay(RMM_LOG, "--pool-limit", limit - 2 * MiB, status=1).stderr
    )


def test_a_damaged_row_is_named_by_its_line(replay):
    text = RMM_LOG.read_text().replace("3000000", "3E+06", 1)
    assert "line 3: Size is '3E+06'" in replay("/dev/stdin", input=text, status=2).stderr


def test_a_runs_own_allocation_log_is_replayed(cli, replay, tmp_path):
    site = Site(cli, tmp_path)
    site.run("kept = take(3); take(5); take(2); del kept", "--log-allocations")
    (log,) = site.logs.glob("run-*/allocations-*.csv")
    result = json.loads(replay(log, "--json").stdout)
    assert (result["operations"], result["peak_live_bytes"]) == (6, 8 * MiB)
    assert "add --log-dir" in cli.on("dgx-1", "plan", "--log-allocations", status=2).stderr


# A kernel of the simulator that is given a block, and computes for a millisecond.
ROUNDS = """
cuda, Address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64
blocks = [take(SIZE) for _ in range(COUNT)]
context, kernel = ctypes.c_void_p(), ctypes.c_void_p()
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: cuda.moorage_sim_compute(Address(10**6)))
cuda.moorage_sim_function(body, (ctypes.c_size_t * 1)(8), Address(1), ctypes.byref(kernel))
for block in blocks:
    assert cuda.cuMemsetD8Async(Address(block.ptr), 0, Address(block.nbytes), None) == 0
for block in blocks * ROUNDS:
    address = Address(block.ptr)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    assert cuda.cuLaunchKernel(kernel, 4, 1, 1, 1, 1, 1, 0, None, parameters, None) == 0
    assert cuda.cuCtxSynchronize() == 0
"""


def test_a_runs_own_accesses_predict_its_paging(cli, tmp_path):
    site = Site(cli, tmp_path)
    site.run("SIZE, COUNT, ROUNDS = 8, 12, 5" + ROUNDS, "--log-allocations")
    (log,) = site.logs.glob("run-*/accesses-*.txt")
    times = [row.split()[1:] for row in log.read_text().splitlines() if row.startswith("took")]
    assert [int(number) for number, _ in times] == list(range(1, 73))
    assert int(times[-1][1]) == pytest.approx(10**6, rel=0.02)

    done = cli("replay", log, "--pool-limit", "64MiB", "--json")
    result = json.loads(done.stdout)
    assert (result["launches"], result["peak_live_bytes"], done.stderr) == (72, 96 * MiB, "")
    (tight,) = result["limits"]
    assert tight["least_bytes"] == 5 * 32 * MiB
    assert tight["overflow"]["paged_in_bytes"] >= tight["least_bytes"]
    assert tight["overflow"]["predicted_warm_slowdown"] > 1
    (roomy,) = json.loads(cli("replay", log, "--pool-limit", "50%", "--json").stdout)["limits"]
    assert (roomy["least_bytes"], roomy["paged"]["predicted_slowdown"]) == (0, 1)


def test_a_stored_access_log_reads_the_same_however_it_was_saved(cli, tmp_path):
    clean = cli("replay", ACCESSES).stdout
    assert "30 launches and copies; peak live 18.00 MiB" in clean and "a prediction" in clean
    assert max(map(len, clean.splitlines())) <= 80
    text = ACCESSES.read_text()
    assert cli("replay", "/dev/stdin", input=text).stdout == clean
    for saved in lzma.compress(text.encode()), ("\n" + text).replace("\n", "\r\n").encode("utf-16"):
        (tmp_path / "log").write_bytes(saved)
        assert cli("replay", tmp_path / "log").stdout == clean


def test_each_kind_of_log_refuses_the_others_options(cli):
    assert "allocations-*.csv" in cli("replay", ACCESSES, "--find-limit", status=2).stderr
    assert "accesses-*.txt" in cli("replay", RMM_LOG, "--link-rate", "9GB", status=2).stderr
    assert "as in 24GB" in cli("replay", ACCESSES, "--link-rate", "24", status=2).stderr


def test_several_logs_are_each_replayed_and_the_worst_status_counts(replay, tmp_path):
    (small := tmp_path / "small.csv").write_text("Action,Pointer,Size\nallocate,0x10,512\n")
    done = replay(RMM_LOG, small, "--pool-limit", "64MiB", "--json", status=1)
    results = map(json.loads, done.stdout.splitlines())
    assert [(one["log"], one["fits"]) for one in results] == [
        (str(RMM_LOG), False),
        (str(small), True),
    ]
    (tmp_path / "empty.csv").touch()
    done = replay(tmp_path / "empty.csv", ACCESSES, small, status=2)
    assert f"{ACCESSES}:\n30 launches" in done.stdout and f"{small}:\noperations" in done.stdout
    assert "empty.csv: it is empty" in done.stderr
