"""How `moorage.stats()` looks in a notebook."""

from collections.abc import Iterable
from typing import Any


def _size(count: int) -> str:
    power = min((count.bit_length() - 1) // 10, 5)
    return f"{count / 1024**power:.2f} {' KMGTP'[power]}iB" if power > 0 else f"{count} B"


def _table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    import html

    def row(tag: str, cells: Iterable[object]) -> str:
        # A native library's name need not be UTF-8, and a notebook must be.
        texts = (str(cell).encode(errors="backslashreplace").decode() for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts) + "</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return f"<table><thead>{row('th', heading)}</thead><tbody>{body}</tbody></table>"


class Figures(dict[str, Any]):
    """A dict that a notebook shows as tables."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Whoever unpickles it, such as a cluster's client, need not have moorage.
        return dict, (dict(self),)

    def _repr_html_(self) -> str:
        limit = self["limit_bytes"]
        sizes = [_size(self[f"{name}_bytes"]) for name in ("live", "peak", "held", "host")]
        tables = _table(
            ["Pool", "Live", "Peak", "Held", "On the host", "Limit", "Out of memory"],
            [
                [
                    f"cuda:{self['device']}" + (", asleep" if self["asleep"] else ""),
                    *sizes,
                    _size(limit) if limit else "none",
                    self["failures"],
                ]
            ],
        )
        moved = [self["paged_in_bytes"], self["paged_out_bytes"]]
        if any(moved):
            stalled = f"{self['stalled_seconds']:.1f} s"
            tables += _table(["Paged in", "Paged out", "Stalled"], [[*map(_size, moved), stalled]])
        libraries = sorted(self["libraries"].items(), key=lambda item: -item[1]["live_bytes"])
        rows = [
            [name, _size(use["live_bytes"]), _size(use["peak_bytes"]), use["allocations"]]
            for name, use in libraries
        ]
        rows += [
            [f"{name}, outside the pool", _size(count), "", ""]
            for name, count in self["outside"].items()
        ]
        if rows:
            tables += _table(["Library", "Live", "Peak", "Allocations"], rows)
        if self["lines"]:
            lines = ([place, _size(count)] for place, count in self["lines"].items())
            tables += _table(["Line", "Live"], lines)
        return tables
