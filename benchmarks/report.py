"""A benchmark's results: Markdown tables on the terminal, a JSON file and a plot."""

import json
import sys
from importlib.util import find_spec

import numpy as np
import torch

from benchmarks.common import hardware


def row(*cells, header=False):
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(_text, cells)) + " |", flush=True)
    if header:
        print("|---" + "|--:" * (len(cells) - 1) + "|")


def _text(cell):
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
    return "" if cell is None else str(cell)


class Report:
    """A context manager, which writes NAME.json and NAME.png even if the benchmark stops early."""

    def __init__(self, name, given):
        self._path, self._tables, self._plots = given.out / name, {}, []
        self._about = {
            "hardware": hardware(given.device),
            "pytorch": torch.__version__,
            "arguments": sys.argv[1:],
        }
        given.out.mkdir(parents=True, exist_ok=True)

    def plot(self, table, *columns):
        """Draw these columns, which have one unit, as a bar per row."""
        self._plots.append((table, columns))

    def add(self, table, case, figures):
        """Add a row of named figures, and show it at once."""
        self._tables.setdefault(table, []).append({"case": case, **figures})
        shown = ", ".join(f"{name} {_text(x)}" for name, x in figures.items() if x is not None)
        print(f"{table}: {case}: {shown}", file=sys.stderr, flush=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for title, rows in self._tables.items():
            columns = list(dict.fromkeys(name for one in rows for name in one))
            print(f"\n{title}\n")
            row(*columns, header=True)
            for one in rows:
                row(*map(one.get, columns))
        text = json.dumps({**self._about, "tables": self._tables}, indent=1)
        self._path.with_suffix(".json").write_text(text + "\n", encoding="utf-8")
        plots = [plot for plot in self._plots if plot[0] in self._tables]
        if plots and find_spec("matplotlib"):
            self._draw(plots)
            print(f"\nwrote {self._path}.json and {self._path}.png")
        else:
            print(f"\nwrote {self._path}.json; a plot needs results and matplotlib")

    def _draw(self, plots):
        from matplotlib.figure import Figure

        heights = [0.9 + 0.22 * len(self._tables[table]) * len(names) for table, names in plots]
        figure = Figure((9, sum(heights) + 0.4), layout="constrained")
        figure.suptitle(f"{self._about['hardware']}, PyTorch {self._about['pytorch']}")
        panels = figure.subplots(len(plots), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (table, names) in zip(panels, plots, strict=True):
            rows = self._tables[table]
            values = np.array([[one.get(name) for one in rows] for name in names], dtype=float)
            axes.set_title(f"{table}: {', '.join(names)}", loc="left", fontsize=10)
            thickness = 0.8 / len(names)
            for index, (name, series) in enumerate(zip(names, values, strict=True)):
                places = np.arange(len(rows)) + thickness * (index + 0.5) - 0.4
                bars = axes.barh(places, series, thickness, label=name)
                axes.bar_label(bars, list(map(_text, series.tolist())), padding=2, fontsize=8)
            positive = values[values > 0]
            if len(positive) and positive.max() > 50 * positive.min():
                axes.set_xscale("log")
            axes.set_yticks(range(len(rows)), [one["case"] for one in rows], fontsize=8)
            axes.invert_yaxis()
            axes.margins(x=0.12)
            if len(names) > 1:
                axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
        figure.savefig(self._path.with_suffix(".png"), dpi=110)
