"""Workers that hold memory, and readers of what is recorded about them."""

import contextlib
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

from waiting import eventually

MiB = 1 << 20
DATA = Path(__file__).resolve().parents[1] / "data"

PRELUDE = """
import ctypes, os, signal, sys, time
import moorage
MiB = 1 << 20
def take(size, library="loader"):
    return moorage.Buffer(size * MiB, library=library)
def die():
    os.kill(os.getpid(), signal.SIGKILL)
def stay():
    while not os.path.exists(os.environ["LEAVE"]):
        time.sleep(0.02)
"""


def python(code):
    return [sys.executable, "-c", PRELUDE + code]


class Site:
    """A simulated DGX-1 with a state directory and a log directory of its own."""

    def __init__(self, cli, folder):
        self.cli = cli
        self.logs = folder / "logs"
        self.state = folder / "state"
        self.leave = folder / "leave"
        self.env = {"MOORAGE_STATE_DIR": self.state, "LEAVE": self.leave}

    def run(self, code, *flags, **options):
        words = ["run", "--devices", "2", "--log-dir", self.logs, *flags, "--", *python(code)]
        return self.cli.on("dgx-1", *words, env=self.env, **options)

    @contextlib.contextmanager
    def running(self, *command, env=None):
        """Run a command whose workers call `stay()`, until the block ends."""
        process = self.cli.start("simulate", "dgx-1", "--", *command, env=self.env | (env or {}))
        try:
            yield process
        finally:
            self.leave.touch()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                process.kill()
                raise

    def top(self, *flags, **options):
        return self.cli("top", *flags, env=self.env, **options).stdout

    def workers(self, ready):
        """What `top --json` shows, once `ready` holds of its workers."""
        shown = eventually(
            lambda: ready((now := json.loads(self.top("--json")))["workers"]) and now
        )
        return shown["workers"]

    def rows(self, pattern="timeline-*.jsonl"):
        """The whole lines of the run's files."""
        texts = [path.read_text() for path in sorted(self.logs.glob(f"run-*/{pattern}"))]
        return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]

    def page(self):
        return Page(self.cli("report", self.logs, "--output", "-").stdout)


class Page(HTMLParser):
    """A report as a browser would take it apart."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data
