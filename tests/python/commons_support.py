"""Several Unix users on one simulated GPU. They are only numbers, and need no accounts."""

import json
import os
import stat
import struct
import subprocess
import sys
from pathlib import Path

import moorage
import pytest
from neighbour_support import TENANT, Gpu, MiB

GROUP = 61000
ANN, BOB, CAT, GUEST = 61001, 61002, 61003, 61009


def _closed_folder_above(path):
    return next((p for p in reversed(path.parents) if not p.stat().st_mode & stat.S_IXOTH), None)


def as_user(user, cli):
    """The words that start a command as `user`, with no capability. All but GUEST are in GROUP.

    Python or the build may lie in root's home. The command then gets a view of the files in which
    that folder holds only those.
    """
    needed = {sys.base_prefix, sys.prefix, TENANT.parent, moorage.__path__[0]}
    needed |= {Path(cli.path).parent}
    paths = {form(Path(path)) for path in needed for form in (Path.absolute, Path.resolve)}
    hidden = sorted(path for path in paths if _closed_folder_above(path))
    words = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"] if hidden else []
    for folder in {_closed_folder_above(path) for path in hidden}:
        words += ["--tmpfs", folder]
    for path in hidden:
        words += ["--dir", path, "--ro-bind", path, path]
    groups = ["--clear-groups"] if user == GUEST else ["--groups", GROUP]
    words += ["setpriv", "--reuid", user, "--regid", user, *groups, "--inh-caps", "-all"]
    return [*map(str, words), "env", "--chdir", "/"]


def why_no_users(cli):
    """None if this process can start commands as other users."""
    if os.geteuid() != 0:
        return "only root can be several users"
    words = [*as_user(ANN, cli), sys.executable, "-c", "import moorage"]
    done = subprocess.run(words, env=cli.environment(), capture_output=True, text=True)
    return f"this system refuses other users: {done.stderr}" if done.returncode != 0 else None


class Lab(Gpu):
    """A simulated GPU and a commons, in a `folder` that all users can reach."""

    def __init__(self, cli, folder):
        super().__init__(cli, folder)
        folder.chmod(0o755)
        self.commons = folder / "our commons"
        self.device = folder / "device"
        for path, mode in (self.commons, 0o3770), (self.device, 0o777):
            path.mkdir()
            os.chown(path, 0, GROUP)
            path.chmod(mode)
        self.env = {"MOORAGE_SIMULATE_SHARED": self.device, "PYTHONDONTWRITEBYTECODE": 1}
        self.env["MOORAGE_STATE_DIR"] = folder / "state"

    def set_acl(self, kind, guest, group=0o7):
        """Give the commons an "access" or a "default" ACL with these rights, as `setfacl` would."""
        entries = [(1, 0o7, -1), (2, guest, GUEST), (4, group, -1), (16, 0o7, -1), (32, 0, -1)]
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
        try:
            os.setxattr(self.commons, f"system.posix_acl_{kind}", acl)
        except OSError as error:
            pytest.skip(f"this file system takes no ACL: {error}")

    def env_of(self, user):
        state = self.folder / f"state-{user}"
        state.mkdir(0o700, exist_ok=True)
        os.chown(state, user, user)
        return self.env | {"MOORAGE_STATE_DIR": state, "HOME": state}

    def start_as(self, user, *flags, joins=True, env=None, **options):
        """Start a tenant under `moorage wrap`. The umask lets the others share the device."""
        words = [*as_user(user, self.cli), self.cli.path, "wrap", *flags]
        words += ["--commons", self.commons] if joins else []
        return self.launch(*words, "--", env=self.env_of(user) | (env or {}), umask=0, **options)

    def run_as(self, user, *words, status=0, env=None):
        words = ["simulate", "wsl2", "--", *as_user(user, self.cli), *words]
        return self.cli(*words, env=self.env_of(user) | (env or {}), status=status, umask=0)

    def command_as(self, user, *words, **options):
        return self.run_as(user, self.cli.path, *words, **options)

    def top(self, user):
        return json.loads(self.command_as(user, "top", "--json", "--commons", self.commons).stdout)

    def held_by(self, user):
        """In MiB, as the other members see it."""
        seen = json.loads(self.command("top", "--json", "--commons", self.commons).stdout)
        pools = [one for one in seen.get("members", []) if one["user"] == f"user {user}"]
        return sum(one["held_bytes"] for one in pools) // MiB

    def id_of(self, user):
        """That of the user's only card in the commons."""
        (card,) = self.files_of(user, "card")
        return int(card.stem, 16)

    def files_of(self, user, ending):
        return [path for path in self.commons.glob(f"*.{ending}") if path.lstat().st_uid == user]
