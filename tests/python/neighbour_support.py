"""Several programs on one simulated GPU, each of which does as a test tells it."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

TENANT = Path(__file__).resolve().parents[1] / "programs/tenant.py"
MiB = 1 << 20


class Tenant:
    """Calling it evaluates an expression among the functions of programs/tenant.py."""

    def __init__(self, process, errors):
        self.process = process
        self._errors = errors
        self.pid = self.answer()

    def begin(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def reply(self, seconds=60):
        assert select.select([self.process.stdout], [], [], seconds)[0], "it hangs"
        line = self.process.stdout.readline()
        assert line, f"it has ended: {self.stderr()}"
        return json.loads(line)

    def answer(self):
        reply = self.reply()
        assert "error" not in reply, reply["error"]
        return reply["value"]

    def __call__(self, expression):
        self.begin(expression)
        return self.answer()

    def fails(self, expression):
        """The error's type and message."""
        self.begin(expression)
        return self.reply()["error"]

    def stat(self, key):
        return self(f"moorage.stats()[{key!r}]")

    def stderr(self):
        return self._errors.read_text()


class Gpu:
    """A simulated GPU with a state directory of its own."""

    def __init__(self, cli, folder):
        self.cli = cli
        self.folder = folder
        self.env = {"MOORAGE_STATE_DIR": folder / "state", "MOORAGE_SIMULATE_SHARED": folder}
        self.processes = []

    def start(self, *flags, mib=256, machine="wsl2", env=None):
        """Start a tenant under `moorage wrap FLAGS...`. With `mib`, contexts cost nothing."""
        words = [self.cli.path, "wrap", *flags, "--"]
        return self.launch(*words, mib=mib, machine=machine, env=env)

    def launch(self, *words, mib=256, machine="wsl2", env=None, **options):
        """A tenant that is started by `words`, on the simulator."""
        errors = self.folder / f"errors-{len(self.processes)}"
        program = [sys.executable, TENANT, *([mib] if mib else [])]
        with errors.open("w") as stderr:
            process = self.cli.start(
                *("simulate", machine, "--", *words, *program),
                env=self.env | (env or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                start_new_session=True,
                **options,
            )
        self.processes.append(process)
        return Tenant(process, errors)

    def command(self, *words, **options):
        return self.cli(*words, env=self.env, **options)

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(BrokenPipeError):
                process.communicate()
