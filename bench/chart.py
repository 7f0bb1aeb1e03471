"""chart.py RESULTS.json CHART.svg: draws what `make bench` measured."""

import json
import sys
from collections.abc import Collection, Iterable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OPERATIONS = {
    "ecall": "ECALL",
    "ocall": "OCALL",
    **{
        leaf: leaf.upper()
        for leaf in [
            "egetkey",
            "ereport",
            "ecreate",
            "eadd",
            "eextend",
            "einit",
            "eremove",
            "eaug",
            "emodpr",
            "ewb",
            "eldu",
        ]
    },
}
WORKLOADS = {
    "nbench": "nbench-like",
    "memory": "Memory bandwidth",
    "tls_cryptography": "TLS cryptography",
    "hash_join": "Hash join",
    "sqlite": "SQLite",
}
BLUE, ORANGE, GREY = "#0072b2", "#e69f00", "#555555"


def paired_bars(
    axes: Axes,
    labels: Collection[str],
    series: dict[str, list[float]],
    number_format: str,
) -> None:
    for offset, colour, (name, values) in zip(
        (-0.2, 0.2), (BLUE, ORANGE), series.items()
    ):
        places = [place + offset for place in range(len(values))]
        bars = axes.barh(places, values, 0.4, color=colour, label=name)
        axes.bar_label(
            bars, [number_format.format(value) for value in values], padding=2, size=7
        )
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)


def draw(rows: dict[str, Any]) -> Figure:
    def values(subjects: Iterable[str], quantity: str) -> list[float]:
        return [rows[f"{subject}.{quantity}"]["value"] for subject in subjects]

    figure = Figure(figsize=(10, 5.2), layout="constrained")
    calls, compute = figure.subplots(1, 2, width_ratios=(3, 2))

    levels = {
        "At VMPL0": values(OPERATIONS, "vmpl0_instructions"),
        "In the guest": values(OPERATIONS, "guest_instructions"),
    }
    labels = [
        f"{label} ({trips:.2g})"
        for label, trips in zip(OPERATIONS.values(), values(OPERATIONS, "round_trips"))
    ]
    calls.set_xscale("log")
    paired_bars(calls, labels, levels, "{:,.0f}")
    calls.set_xlim(100, 5 * max(levels["At VMPL0"]))
    calls.set(
        title="One operation (VMPL round trips)", xlabel="Instructions, on a log scale"
    )

    sizes = {
        "Usual size": values(WORKLOADS, "overhead"),
        "Ten times": values(WORKLOADS, "overhead.x10"),
    }
    paired_bars(compute, WORKLOADS.values(), sizes, "{:.2f}")
    goal = float(rows["nbench.overhead"]["goal"].split()[-1])
    compute.axvline(goal, color=GREY, linestyle="--", linewidth=1, label="Goal")
    compute.set(
        title="Computing in an enclave", xlabel="More instructions than outside, in %"
    )

    for axes in calls, compute:
        axes.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.11), ncols=3, frameon=False
        )
    return figure


def main(results: str, chart: str) -> None:
    with open(results, encoding="utf-8") as file:
        rows = {row["name"]: row for row in json.load(file)["results"]}
    # The same figures give the same file.
    matplotlib.rcParams.update(
        {"svg.hashsalt": "", "svg.fonttype": "none", "font.size": 9}
    )
    draw(rows).savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
