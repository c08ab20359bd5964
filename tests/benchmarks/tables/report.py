"""Figures as the Markdown tables and the chart of docs/performance.md and the README."""

import html
import math
import statistics

from families import FAMILIES
from workloads import WORKLOADS

BAR_LEFT = 300
PIXELS_PER_DOUBLING = 105
ROW_HEIGHT = 22


def _table(header, rows):
    lines = [" | ".join(header), *[" | ".join(row) for row in rows]]
    lines = [f"| {line} |" for line in lines]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _gain(figures, field="milliseconds", over="torch"):
    return getattr(figures[over], field) / getattr(figures["pycompile"], field)


def _mean(values, suffix=""):
    values = list(values)
    return f"{statistics.geometric_mean(values):.2f}{suffix}" if values else ""


def _by_group(measured, workloads):
    groups = {}
    for title, figures in measured.items():
        if title in workloads:
            groups.setdefault(workloads[title].group, {})[title] = figures
    return groups


def workload_table(measured, workloads):
    header = ["workload", "eager, ms", "pycompile, ms", "`torch.compile`, ms", "ratio"]
    header += ["cold start, s", "warm start, s", "peak memory, MB"]
    rows = []
    for title in filter(workloads.__contains__, measured):
        eager, ours, theirs = (measured[title][name] for name in ("eager", "pycompile", "torch"))
        rows.append(
            [
                title,
                *[f"{figures.milliseconds:.4g}" for figures in (eager, ours, theirs)],
                f"{_gain(measured[title]):.2f}",
                f"{ours.cold_seconds:.1f} / {theirs.cold_seconds:.1f}",
                f"{ours.warm_seconds:.1f} / {theirs.warm_seconds:.1f}",
                f"{ours.peak_megabytes:.0f} / {theirs.peak_megabytes:.0f}",
            ]
        )
    return _table(header, rows)


def summary_table(measured, workloads):
    columns = {  # the field, whose figure it is compared with, and a suffix
        "speed over eager": ("milliseconds", "eager", "x"),
        "over `torch.compile`": ("milliseconds", "torch", "x"),
        "cold start": ("cold_seconds", "torch", "x shorter"),
        "warm start": ("warm_seconds", "torch", "x shorter"),
    }
    rows = [
        [
            group,
            *[_mean((_gain(x, field, over) for x in members.values()), end) for field, over, end in columns.values()],
        ]
        for group, members in _by_group(measured, workloads).items()
    ]
    return _table(["workloads", *columns], rows)


def family_table(measured):
    groups = _by_group(measured, FAMILIES)
    groups["all"] = {title: figures for members in groups.values() for title, figures in members.items()}
    rows = []
    for family, members in groups.items():
        halves = [
            [figures for title, figures in members.items() if title.endswith(task)]
            for task in ("inference", "training")
        ]
        lowest = min(map(_gain, members.values()))
        over_eager = _mean(_gain(figures, over="eager") for figures in members.values())
        rows.append([family, *[_mean(map(_gain, half)) for half in halves], f"{lowest:.2f}", over_eager])
    return _table(["family", "inference", "training", "lowest", "over eager"], rows)


def chart(measured):
    """An SVG with a bar for each workload."""
    gains = {title: _gain(figures) for title, figures in measured.items() if title in WORKLOADS}
    bottom = 36 + ROW_HEIGHT * len(gains)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{bottom + 28}" font-family="sans-serif"'
        ' font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{BAR_LEFT}" y="18" font-weight="bold">Speed over torch.compile (logarithmic scale)</text>',
    ]
    for doublings in range(4):
        x = BAR_LEFT + PIXELS_PER_DOUBLING * doublings
        parts.append(f'<line x1="{x}" x2="{x}" y1="28" y2="{bottom}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{2**doublings}x</text>')
    for row, (title, gain) in enumerate(gains.items()):
        y = 32 + ROW_HEIGHT * row
        width = round(PIXELS_PER_DOUBLING * math.log2(gain))
        parts.append(f'<text x="{BAR_LEFT - 8}" y="{y + 13}" text-anchor="end">{html.escape(title)}</text>')
        parts.append(f'<rect x="{BAR_LEFT + min(width, 0)}" y="{y}" width="{abs(width)}" height="17" fill="#3b6ea5"/>')
        parts.append(f'<text x="{BAR_LEFT + max(width, 0) + 5}" y="{y + 13}">{gain:.2f}x</text>')
    return "\n".join([*parts, "</svg>\n"])
