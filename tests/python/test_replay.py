"""`moorage replay`, from the command line."""

import json
import lzma

import pytest
from monitoring_support import DATA, MiB, Site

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
