"""Charts as images for a page. No user's text is drawn in them; the page names them, and escapes it."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ding_ext.run.assessment import Assessed

#: Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_GREY = "#667085"
_MOST_POINTS = 400
_STYLE: Any = {
    "axes.edgecolor": "#d0d5dd",
    "axes.grid": True,
    "axes.labelcolor": _GREY,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "font.size": 9,
    "grid.color": "#eef0f3",
    "svg.hashsalt": "",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
}
#: A colour, whether it is held out, and (updates, values).
Curve = tuple[str, bool, np.ndarray]


class Chart:
    def __init__(self, width: float, height: float) -> None:
        self._size, self.uri = (width, height), ""

    @contextmanager
    def axes(self, label: str, counts: bool = True) -> Iterator[Any]:
        with matplotlib.rc_context(_STYLE):
            figure = Figure(self._size, layout="constrained")
            axes = figure.subplots()
            yield axes
            axes.set_xlabel(label)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=counts, steps=[1, 2, 5, 10]))
            if counts:
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
        self.uri = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def curves(lines: Sequence[Curve]) -> str:
    chart = Chart(3.6, 2.1)
    with chart.axes("update") as axes:
        for colour, held_out, points in lines:
            parts = np.array_split(points, min(points.shape[1], _MOST_POINTS), axis=1)
            updates, values = np.stack([part.mean(1) for part in parts], axis=1)
            marked = {"marker": "o", "markersize": 3.5} if (held_out and len(parts) < 40) or len(parts) == 1 else {}
            axes.plot(updates, values, color=colour, alpha=1 if held_out else 0.45, linewidth=1.4, **marked)
        every = np.concatenate([points[1] for *_, points in lines])
        if every.min() > 0 and every.max() > 100 * every.min():
            axes.set_yscale("log")
    return chart.uri


def estimates(runs: Sequence[tuple[str, Sequence[Assessed]]], name: str) -> str:
    """Each checkpoint's estimate, hollow where it is in doubt, over a band for the log's own return."""
    chart = Chart(5.5, 2.7)
    with chart.axes("update") as axes:
        span = max(each.train_iter for _, assessed in runs for each in assessed)
        for index, (colour, assessed) in enumerate(runs):
            logged = assessed[0].logged
            own = _GREY if all(each[0].logged.value == logged.value for _, each in runs) else colour
            if logged.low is not None:
                axes.axhspan(logged.low, logged.high, color=own, alpha=0.07, linewidth=0)
            axes.axhline(logged.value, color=own, linestyle=":", linewidth=1)
            for each in (each for each in assessed if each.estimates[name].value is not None):
                found, update = each.estimates[name], each.train_iter + (index - (len(runs) - 1) / 2) * span / 80
                axes.vlines(update, found.low, found.high, color=colour, alpha=0.8 if found.trusted else 0.25)
                axes.plot(update, found.value, "o", color=colour, mfc=colour if found.trusted else "white")
    return chart.uri


def returns(runs: Sequence[tuple[str, Sequence[float]]], unit: str) -> str:
    chart = Chart(5.5, 2.7)
    with chart.axes(f"{unit} of a training episode", counts=False) as axes:
        edges = np.histogram_bin_edges(np.concatenate([values for _, values in runs]), 30)
        for colour, values in [(_GREY, runs[0][1])] if all(each == runs[0][1] for _, each in runs) else runs:
            shares = np.histogram(values, edges)[0] * 100 / len(values)
            axes.stairs(shares, edges, color=colour, fill=True, alpha=0.25)
            axes.stairs(shares, edges, color=colour)
        axes.set_ylabel("% of episodes")
    return chart.uri
