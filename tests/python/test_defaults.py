"""Defaults from a file or a variable, mistyped options, help and completion."""

import json
import re

import pytest
from terminal_support import Terminal

GiB = 1 << 30
CLEAN = """\
# Ours
devices = [2, 3]
pool-limit = "4 GiB"  # of 32
share = [
  "torch",  # not jax
  "cupy",
]
guard = 'strict'
"""
FLAGS = ["--devices", "2,3", "--pool-limit", "4GiB", "--share", "torch,cupy", "--guard", "strict"]


@pytest.fixture
def config(tmp_path):
    def write(text=CLEAN):
        path = tmp_path / "job.toml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("pool-limit", "POOL_LIMIT").replace("devices", "\t Devices").rstrip(),
        CLEAN.replace("[2, 3]", '"2,3"').replace("guard", '"guard"'),
        CLEAN.replace("\n", "\r"),
    ],
    ids=["clean", "windows", "case", "quoted", "cr"],
)
def test_a_file_gives_the_plan_of_the_same_flags(cli, config, text):
    plan = cli.plan("dgx-1", "--config", config(text))
    assert plan.pop("origins")["pool-limit"] == {"value": "4 GiB", "from": f"{config()}:3"}
    assert plan == cli.plan("dgx-1", *FLAGS)


@pytest.mark.parametrize(
    ("line", "value", "mended"),
    [
        ("pool-limit = 1.0", "1.0", None),
        ("pool-limit = 2e9", "2e9", None),
        ("pool-limit = 2_000_000_000", "2000000000", None),
        ("share = []", "none", None),
        ("lines = true", "true", None),
        ("log-dir = 1.10", "1.10", None),
        ("log-dir = 2026_01_31", "2026_01_31", None),
        ("log-dir = 2026-01-31", "2026-01-31", None),
        ("log-dir = 'C:\\temp #1'", "C:\\temp #1", None),
        ("pool-limit = 80%  # most", "80%", 'pool-limit = "80%"  # most'),
        ("pool_limit=4GiB", "4GiB", 'pool_limit="4GiB"'),
        ('pool-limit =\xa0"4\xa0GiB"', "4 GiB", 'pool-limit = "4 GiB"'),
        ("lines = True", "True", 'lines = "True"'),
        ("cpus = [0-19, 40]", "0-19,40", 'cpus = ["0-19", "40"]'),
        ("share = [\n torch,\n 'jax'\n]", "torch,jax", '"torch",'),
        ("master-addr = 10.0.0.1", "10.0.0.1", 'master-addr = "10.0.0.1"'),
        ("log-dir = données/1", "données/1", 'log-dir = "données/1"'),
    ],
)
def test_what_release_0_1_read_and_what_people_paste_keeps_its_value(
    cli, config, line, value, mended
):
    done = cli("plan", "--machine=dgx-1", "--json", "--config", config(line))
    (origin,) = json.loads(done.stdout)["origins"].values()
    assert origin["value"] == value
    assert f"write: {mended}\n" in done.stderr if mended else "TOML" not in done.stderr


def test_the_command_line_beats_the_variable_and_that_beats_the_file(cli, config):
    env = {"MOORAGE_OPTIONS": f"--config '{config()}' --pool-limit='8 GiB' --devices 4"}
    (worker,) = cli.plan("dgx-1", "--devices", "5", env=env)["workers"]
    assert (worker["device"]["label"], worker["pool"]["limit_bytes"]) == ("5", 8 * GiB)
    table = cli.on("dgx-1", "plan", "--devices", "5", env=env).stdout.split("\n\n")[1]
    assert [re.split("  +", row) for row in table.splitlines()[1:]] == [
        ["--devices", "5", "command line"],
        ["--guard", "strict", f"{config()}:8"],
        ["--pool-limit", "8 GiB", "MOORAGE_OPTIONS"],
        ["--share", "torch,cupy", f"{config()}:4"],
    ]


def test_one_file_serves_exec_and_python_and_a_switch_can_be_undone(cli, config, tmp_path):
    logs = tmp_path / "logs #1"
    path = config(f'pool-limit = 2e9\nworkers = 1\nlog-dir = "{logs}"\nlog-allocations = true')
    show = ["printenv", "MOORAGE_POOL_LIMIT"]
    limit = cli.on("dgx-1", "exec", "--config", path, "--", *show).stdout
    code = f"import moorage; moorage.run({show}, config={str(path)!r})"
    assert cli.python("dgx-1", code).stdout == limit and 1.99e9 < int(limit) < 2.01e9
    assert list(logs.glob("run-*"))
    code = "import moorage, os; moorage.attach(); print(os.environ['MOORAGE_POOL_LIMIT'])"
    assert cli.python("dgx-1", code, env={"MOORAGE_OPTIONS": f"--config {path}"}).stdout == limit
    words = ["run", "--config", path, "--log-allocations=false", "--", "printenv"]
    assert "MOORAGE_ALLOCATION_LOG" not in cli.on("dgx-1", *words).stdout


def test_attach_in_a_worker_does_not_undo_the_command_line(cli):
    code = "import moorage; moorage.attach(); print(moorage.stats()['limit_bytes'])"
    env = {"MOORAGE_OPTIONS": "--pool-limit 1GiB --workers 1"}
    assert int(cli.workers("dgx-1", code, "--pool-limit", "2GiB", env=env).stdout) == 2 * GiB


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("pool-limt = 5", "did you mean pool-limit?"),
        ("colour = 5", "moorage run --help"),
        ('pool-limit = "lots"', "such as 24GiB"),
        ("pool-limit = 24 GiB  # of 32", 'put it in quotes: pool-limit = "24 GiB"'),
        ("devices = 0,1", 'put it in quotes: devices = "0,1"'),
        ("pool-limit", "like `pool-limit"),
        ("pool-limit =", "remove the line"),
        ('log-dir = "logs', "is not TOML"),
        ("devices = [1,", "is not TOML"),
        ("devices = [1] workers = 1", "a line of its own"),
        ("devices = [[1]]", "a list of them"),
        ("[=é", "is not TOML"),
        ("guard = 'off'", "redefine"),
        ("a." * 30_000 + "a = 1", "over 1024 dots"),
        ("[run]", "begins a table"),
        ("GUARD = 'off'", "also set at"),
    ],
    ids=lambda text: text[:30],
)
def test_a_fault_in_the_file_is_given_its_line_and_remedy(cli, config, line, remedy):
    path = config(f"guard = 'warn'\n\n{line}\n")
    (message,) = cli.on("dgx-1", "plan", "--config", path, status=2).stderr.splitlines()
    assert message.startswith(f"moorage: {path}:3: ") and remedy in message


def test_other_faults_name_where_the_default_came_from(cli, config, tmp_path):
    def refusal(*words, variable=None):
        return cli.on("dgx-1", "plan", *words, env={"MOORAGE_OPTIONS": variable}, status=2).stderr

    assert "job.toml:1" in refusal("--config", config("devices = 8"))
    assert "UTF-8" in refusal("--config", config(CLEAN.encode("utf-16")))
    assert "over 64.00 KiB" in refusal("--config", "/dev/zero")
    assert "path of a TOML file" in refusal("--config", tmp_path)
    assert "MOORAGE_OPTIONS: pool-size: '1'" in refusal(variable="--pool-size 1")
    assert "did you mean --workers?" in refusal(variable="--nproc_per_node=2")
    assert "--log-dir has no value" in refusal(variable="--log-dir= --guard=off")


def test_a_variable_that_would_be_discarded_gets_a_notice(cli):
    env = {"MOORAGE_POOL_LIMIT": "4GiB", "MOORAGE_MEMORY": "device"}
    done = cli.on("wsl2", "run", "--", "true", env=env)
    (notice,) = [line for line in done.stderr.splitlines() if "discarded" in line]
    assert "MOORAGE_POOL_LIMIT='4GiB'" in notice and "--pool-limit" in notice
    nested = cli.on("wsl2", "run", "--pool-limit", "1GiB", "--", "moorage", "plan")
    assert "discarded" not in nested.stderr


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["run", "--pool-limt", "1GB"], "did you mean --pool-limit?"),
        (["run", "--pool_limit=1GB"], "did you mean --pool-limit?"),
        (["run", "--nproc-per-node", "8"], "only of torchrun; did you mean --workers?"),
        (["run", "--gaurd", "off"], "did you mean --guard?"),
        (["top", "--prom"], "did you mean --prometheus?"),
        (["exec", "--log-dir", "x"], "only of plan, run, wrap, torchrun"),
        (["run", "--frobnicate"], "of run; see `moorage run --help`"),
        (["doctro"], "did you mean doctor?"),
    ],
)
def test_a_mistyped_word_gets_the_right_one(cli, words, hint):
    assert hint in cli(*words, status=2).stderr


def test_help_takes_a_command(cli):
    assert cli("help", "top").stdout == cli("top", "--help").stdout
    assert cli("help").stdout == cli("--help").stdout
    assert "did you mean report?" in cli("help", "reprot", status=2).stderr


SHELLS = {
    "bash": (["bash", "--norc"], "source <(moorage completion bash)"),
    "zsh": (["zsh", "-f"], "autoload compinit; compinit -D -u; source <(moorage completion zsh)"),
    "fish": (["fish", "--no-config", "--private"], "moorage completion fish | source"),
}
COMPLETIONS = {
    "moorage repo": "moorage report",
    "moorage run --pool-l": "moorage run --pool-limit",
    "moorage run --memory ov": "moorage run --memory overflow",
    "moorage run --devices 7:1 --guard=st": "moorage run --devices 7:1 --guard=strict",
    "moorage torchrun --nproc-p": "moorage torchrun --nproc-per-node",
    "moorage limit 1 2G --memory ": "moorage limit 1 2G --memory overflow",
    "moorage simulate pol": "moorage simulate polaris",
    "moorage simulate wsl2 -- moorage top --on": "-- moorage top --once",
    "moorage run -- printen": "moorage run -- printenv",
    "moorage run --config jo": "moorage run --config job.toml",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_in_a_real_shell(cli, config, tmp_path, shell):
    command, load = SHELLS[shell]
    config()
    with Terminal(cli, tmp_path, command, env={"HOME": tmp_path}) as terminal:
        terminal.type(f"{load}; echo load''ed", "Enter")
        terminal.wait_for("loaded")
        for typed, completed in COMPLETIONS.items():
            # fish shows a guess in advance, so only what follows a mark has really been completed.
            terminal.type("C-u", typed, "Tab", "@")
            terminal.wait_for(re.escape(completed) + " ?@")
