"""Run directories, and the page that `moorage report` makes of them."""

import json
import re
import shutil

import pytest
from monitoring_support import DATA, MiB, Page, Site, python
from waiting import eventually


@pytest.fixture
def site(cli, tmp_path):
    return Site(cli, tmp_path)


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(DATA / "run-version-1", tmp_path / "sample")


def test_a_run_keeps_its_plan_and_a_peak_too_brief_to_sample(site):
    site.run("kept = take(8, 'trainer'); take(500)", "--pool-limit", "1GiB")
    (plan,) = site.logs.glob("run-*/plan.json")
    assert json.loads(plan.read_text()) == site.cli.plan(
        "dgx-1", "--devices", "2", "--pool-limit", "1GiB"
    )
    rows = site.rows()
    assert (rows[0]["event"], rows[0]["rank"], rows[-2]["event"]) == ("start", 0, "exit")
    assert rows[-3]["peak_bytes"] == 508 * MiB
    assert not list(site.logs.glob("**/*.csv"))

    assert site.cli("report", site.logs).stdout == f"{site.logs}/report.html\n"
    text = Page((site.logs / "report.html").read_text()).text
    for fact in ("Succeeded", "simulated dgx-1", "peak 508.00 MiB", "GPU 2, Tesla V100"):
        assert fact in text


def test_a_run_is_readable_after_its_launcher_is_killed(site):
    words = ["run", "--devices", "2", "--log-dir", site.logs, "--"]
    with site.running("moorage", *words, *python("kept = take(64); stay()")) as launcher:
        eventually(lambda: any(row.get("live_bytes") for row in site.rows()))
        launcher.kill()
        site.workers(lambda workers: not workers)
    text = site.page().text
    assert "Unfinished" in text and "loader up to 64.00 MiB" in text


def test_a_refused_allocation_is_marked(site):
    site.run("kept = take(40); take(40)", "--pool-limit", "64MiB", status=1)
    text = site.page().text
    assert "Out of memory at" in text and "exited with status 1" in text


def test_the_peak_survives_a_kill_right_after_it(site):
    site.run("take(1); kept = take(300); die()", status=137)
    text = site.page().text
    assert "peak 300.00 MiB" in text and "ended abruptly" in text


def test_the_message_of_a_shortage_survives_a_kill_right_after_it(site):
    code = "kept = take(40)\ntry: take(41)\nfinally: die()"
    site.run(code, "--pool-limit", "64MiB", status=137)
    (row,) = [row for row in site.rows() if row["event"] == "out_of_memory"]
    assert row["libraries"] == {"loader": 40 * MiB}
    assert "could not allocate 41.00 MiB" in row["text"] and row["text"] in site.page().text


def test_endless_shortages_do_not_flood_the_timeline(site):
    code = "for _ in range(3000):\n try: take(100)\n except MemoryError: pass"
    site.run(code, "--pool-limit", "64MiB")
    assert 100 <= sum(row["event"] == "out_of_memory" for row in site.rows()) < 300
    assert "3000 allocations were refused" in site.page().text


def test_each_restart_has_a_chart_and_each_run_a_directory(site):
    site.run("take(1)")
    site.run("take(2); sys.exit(3)", "--max-restarts", "1", status=3)
    done = site.cli("report", site.logs, "--output", "-")
    page = Page(done.stdout)
    assert "the latest of 2 runs" in done.stderr
    assert page.tags.count("svg") == 2 and "restart 1" in page.text and "Status 3" in page.text


def test_a_forked_child_leaves_its_parents_timeline_alone(site):
    site.run("""
kept = take(4)
for _ in range(20):
    if os.fork() == 0:
        ctypes.CDLL(None).exit(0)
    assert os.wait()[1] == 0
""")
    events = [row["event"] for row in site.rows() if row["event"] != "sample"]
    assert events == ["start", "exit", "peak"]


def test_a_timeline_that_cannot_be_written_costs_one_line(site):
    done = site.run("os.environ['MOORAGE_RUN_DIR'] = '/dev/null'; take(1); time.sleep(0.1)")
    assert done.stderr.count("the timeline of rank 0 stops here") == 1


def test_findings_are_kept_and_users_text_stays_text(site):
    code = """
del os.environ["CUDA_VISIBLE_DEVICES"]
kept = take(1, '<script>"x"</script>')
ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 1)
sys.exit("</pre><img src=x onerror=alert(1)>\x1b[2J")
"""
    flags = ["--workers", "1", "--log-dir", site.logs]
    site.cli.on("dgx-1", "run", *flags, "--", *python(code), "\udcff", env=site.env, status=1)
    assert [row["kind"] for row in site.rows("events.jsonl") if "kind" in row] == ["stray_context"]
    page = site.page()
    assert '<script>"x"</script>' in page.text and "</pre><img src=x" in page.text
    assert "stray context: rank 0" in page.text and "\x1b" not in page.text
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes


def test_version_1_still_opens(cli):
    done = cli("report", DATA / "run-version-1", "--output", "-")
    page = Page(done.stdout)
    assert done.stderr == "" and page.tags.count("svg") == 2
    for fact in (
        "peak 768.00 MiB",
        "trainer up to 512.00 MiB",
        "could not allocate 512.00 MiB",
        "stray context: rank 1",
        "ended by signal 9",
        "failed with status 137",
    ):
        assert fact in page.text
    assert "Paged" not in page.text


def test_paging_and_sleep_are_reported(cli, sample):
    path = min(sample.glob("timeline-*"))
    last = [row for row in map(json.loads, path.read_text().splitlines()) if "failures" in row][-1]
    moved = {"paged_in_bytes": 3 * MiB, "paged_out_bytes": 2**55, "stalled_seconds": 1.5}
    with path.open("a") as file:
        for later, asleep in (1, True), (3, True), (5, False):
            row = last | moved | {"time": last["time"] + later, "asleep": asleep}
            print(json.dumps(row), file=file)
    done = cli("report", sample, "--output", "-")
    assert done.stderr == ""
    assert "and 3.00 MiB in. Work stalled for 1.5 s. Asleep for 4 s." in Page(done.stdout).text


def test_files_saved_on_windows_read_the_same(cli, sample):
    clean = cli("report", sample, "--output", "-")
    for path in sample.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    saved = cli("report", sample, "--output", "-")
    assert (saved.stdout, saved.stderr) == (clean.stdout, "")


@pytest.mark.parametrize("damage", ['{"event":"sam', "[" * 100_000, "x" * 2 * MiB + "\n"], ids=len)
def test_a_damaged_line_is_named_and_the_rest_is_shown(cli, sample, damage):
    timeline = max(sample.glob("timeline-*"))
    lines = timeline.read_text()
    timeline.write_text(lines + damage)
    done = cli("report", sample, "--output", "-")
    assert f"left out 1 damaged line; line {len(lines.splitlines()) + 1}:" in done.stderr
    assert "peak 768.00 MiB" in done.stdout


def test_what_is_not_a_run_is_refused(cli, sample, tmp_path):
    assert "No such file" in cli("report", tmp_path / "absent", status=2).stderr
    assert "no run is recorded" in cli("report", tmp_path, status=2).stderr
    assert "--output" in cli("report", sample, "--output", tmp_path, status=2).stderr
    description = sample / "run.json"
    description.write_text(description.read_text().replace('"version": 1', '"version": 2'))
    assert "install a newer one" in cli("report", sample, status=2).stderr


def test_the_cause_comes_first_then_every_rank_and_the_stopped_are_not_blamed(site):
    code = """
kept = take(40)
open(f"{os.environ['LEAVE']}-{os.environ['RANK']}", "w").close()
if os.environ["RANK"] != "5":
    stay()
while not all(os.path.exists(f"{os.environ['LEAVE']}-{rank}") for rank in range(8)):
    time.sleep(0.02)
take(41)
"""
    site.run(code, "--devices", "0,1,2,3,4,5,6,7", "--pool-limit", "64MiB", status=1)
    html = site.cli("report", site.logs, "--output", "-").stdout
    opening, rest = Page(html).text.split("Overview")
    overview, charts = rest.split("Memory over time")
    assert "The job ended: rank 5 (simulated GPU 5) exited with status 1" in opening
    assert "MemoryError" in opening and "could not allocate 41.00 MiB" in opening
    assert (overview.count("stopped by moorage"), overview.count("failed with status 1")) == (7, 1)
    assert "abruptly" not in charts
    assert re.findall(r"<details open><summary><b>(Rank \d)", html) == ["Rank 5"]


def test_a_job_that_was_sent_a_signal_blames_no_rank(site):
    words = ["run", "--devices", "2", "--log-dir", site.logs, "--"]
    with site.running("moorage", *words, *python("kept = take(1); stay()")) as launcher:
        eventually(site.rows)
        launcher.terminate()
        launcher.wait(60)
    text = site.page().text
    assert "The job ended: stopped by signal 15" in text and "failed" not in text


def test_a_process_that_attaches_gets_a_run_directory(site):
    code = f"""
moorage.attach(3, log_dir={str(site.logs / "new")!r}, log_allocations=True)
kept = take(64)
moorage.attach(log_dir={str(site.logs / "new")!r})
"""
    site.cli.python("dgx-1", python(code)[-1], env=site.env)
    site.logs /= "new"
    assert len(list(site.logs.glob("run-*"))) == len(list(site.logs.glob("*/*.csv"))) == 1
    text = site.page().text
    assert "The process has exited" in text and "peak 64.00 MiB" in text
    assert "Unfinished" not in text

    code = "import moorage; moorage.attach(3, log_dir='/dev/null/logs')"
    assert "choose a folder" in site.cli.python("dgx-1", code, status=1).stderr


def test_the_figures_show_as_tables_in_a_notebook_and_stay_a_dict(site):
    code = """
import json, pickle, sys
kept = take(3, "<img/src=x>")
assert type(moorage.stats()) is dict
sys.modules["ipykernel"] = sys
stats = moorage.stats()
assert type(pickle.loads(pickle.dumps(stats))) is dict and json.loads(json.dumps(stats)) == stats
print(stats._repr_html_())
"""
    page = Page(site.cli.python("dgx-1", python(code)[-1], env=site.env).stdout)
    assert "<img/src=x>3.00 MiB" in page.text and page.tags.count("table") == 2
    assert "img" not in page.tags


def test_long_lists_in_a_run_directory_are_read_or_refused(cli, sample):
    plan = json.loads((sample / "plan.json").read_text())
    (sample / "plan.json").write_text(json.dumps(plan | {"unknown": [{}] * 200_000}))
    assert cli("report", sample).stderr == ""
    (sample / "plan.json").write_text(json.dumps(plan | {"workers": [{}] * 1025}))
    assert "over 1024 workers" in cli("report", sample).stderr
