"""Stands in for a container engine: bubblewrap applies the edits of a CDI file."""


def container(cdi, *, root="/", env=None, extra=()):
    """The words that start a command with process ids, a network and users of its own, and no
    capability. `env` is the image's; as in an engine, the CDI file's variables replace those."""
    (device,) = cdi["devices"]
    edits = device["containerEdits"]
    assert set(edits) == {"env", "mounts"}
    words = ["bwrap", "--unshare-all", "--unshare-user", "--as-pid-1", "--die-with-parent"]
    words += ["--cap-drop", "ALL", "--clearenv", "--ro-bind", root, "/"]
    words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/run", "--ro-bind", "/sys", "/sys"]
    for mount in edits["mounts"]:
        kind = "--ro-bind" if "ro" in mount["options"] else "--bind"
        words += [kind, mount["hostPath"], mount["containerPath"]]
    variables = {"PATH": "/usr/bin:/bin"} | (env or {})
    variables |= dict(entry.split("=", 1) for entry in edits["env"])
    for name, value in variables.items():
        words += ["--setenv", name, value]
    return [*map(str, (*words, *extra)), "--"]
