"""Charts as images for a page. No user's text is drawn in them; the page names them, and escapes it."""

import base64
import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from pandas import DataFrame

from ding_ext.run.assessment import Assessment

#: Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
PALE, _GREY = "#c5cad3", "#667085"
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
_SWITCH: Any = {"color": _GREY, "linestyle": "--", "linewidth": 1}


@dataclass(frozen=True)
class Online:
    #: The last offline update.
    switch: int
    #: (2, points) each: evaluations by update, evaluations by environment step, and the episodes that were collected.
    before: np.ndarray
    after: np.ndarray
    episodes: np.ndarray


class Chart:
    def __init__(self, width: float, height: float) -> None:
        self._size, self.uri = (width, height), ""

    @contextmanager
    def axes(self, label: str, counts: bool = True) -> Iterator[Any]:
        with styled():
            figure = Figure(self._size, layout="constrained")
            axes = figure.subplots()
            yield axes
            label_x(axes, label, counts)
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
        self.uri = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def styled() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def label_x(axes: Any, label: str, counts: bool = True) -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=counts, steps=[1, 2, 5, 10]))
    if counts:
        axes.xaxis.set_major_formatter(lambda value, _: EngFormatter(sep="")(value) if value >= 0 else "")


def draw_curves(axes: Any, lines: Sequence[Curve]) -> None:
    for colour, held_out, points in lines:
        parts = np.array_split(points, min(points.shape[1], _MOST_POINTS), axis=1)
        updates, values = np.stack([part.mean(1) for part in parts], axis=1)
        marked = {"marker": "o", "markersize": 3.5} if (held_out and len(parts) < 40) or len(parts) == 1 else {}
        axes.plot(updates, values, color=colour, alpha=1 if held_out else 0.45, linewidth=1.4, **marked)
    every = np.concatenate([points[1] for *_, points in lines])
    if every.min() > 0 and every.max() > 100 * every.min():
        axes.set_yscale("log")


def curves(lines: Sequence[Curve], switches: Collection[int]) -> str:
    chart = Chart(3.6, 2.1)
    with chart.axes("update") as axes:
        for update in switches:
            axes.axvline(update, **_SWITCH)
        draw_curves(axes, lines)
    return chart.uri


def bands(curves: Sequence[tuple[str, DataFrame]], statistic: str) -> str:
    """Each table has a row for each update, and columns for the statistic and the ends of its interval."""
    chart = Chart(5.2, 3.1)
    with chart.axes("update") as axes:
        for colour, table in curves:
            low, high = (table[f"{statistic}_{end}"].to_numpy(float) for end in ("low", "high"))
            if len(table) == 1:
                axes.vlines(table.index, low, high, color=colour, alpha=0.5)
            axes.fill_between(table.index, low, high, color=colour, alpha=0.18, linewidth=0)
            axes.plot(table[statistic], "o-" if len(table) < 40 else "-", color=colour, linewidth=1.6, markersize=3)
        axes.set_ylabel("return")
    return chart.uri


def online_returns(runs: Sequence[tuple[str, Online]]) -> str:
    """The offline updates take no steps, and are drawn in a strip of their own to the left of the first."""
    chart = Chart(5.2, 2.7)
    most = max(max(each.after[0].max(initial=1), each.episodes[0].max(initial=1)) for _, each in runs)
    with chart.axes("environment step") as axes:
        for colour, each in runs:
            if each.episodes.size:
                parts = np.array_split(each.episodes, min(each.episodes.shape[1], _MOST_POINTS), axis=1)
                axes.plot(*np.stack([part.mean(1) for part in parts], 1), ".", color=colour, alpha=0.3, markersize=4)
            before = (each.before[0] / max(each.switch, 1) - 1) * most / 4, each.before[1]
            axes.plot(*np.column_stack([before, each.after]), "o-", color=colour, linewidth=1.4, markersize=3)
        axes.axvline(0, **_SWITCH)
        axes.axvspan(-most / 4, 0, color="#f2f4f7", zorder=0)
        axes.set_xlim(-most / 4, 1.02 * most)
        axes.set_ylabel("return")
        for side, text in (("right", "offline  "), ("left", "  online")):
            axes.text(0, 1.02, text, ha=side, color=_GREY, transform=axes.get_xaxis_transform())
    return chart.uri


def estimates(colour: str, assessed: Sequence[Assessment]) -> str:
    """Each checkpoint's estimate, hollow where it is in doubt, over a line for the log's own return."""
    chart = Chart(4.4, 2.3)
    with chart.axes("update") as axes:
        axes.axhline(assessed[-1].result.logged, color=_GREY, linestyle=":", linewidth=1.2)
        for each in (each for each in assessed if each.result.policy.value is not None):
            found = each.result.policy
            axes.vlines(each.train_iter, found.low, found.high, color=colour, alpha=0.8 if found.trusted else 0.25)
            axes.plot(each.train_iter, found.value, "o", color=colour, mfc=colour if found.trusted else "white")
    return chart.uri


def returns(values: Sequence[float], unit: str) -> str:
    chart = Chart(4.4, 2.3)
    with chart.axes(f"{unit} of a training episode", counts=False) as axes:
        counts, edges = np.histogram(values, 30)
        axes.stairs(counts * 100 / len(values), edges, color=_GREY, fill=True, alpha=0.5)
        axes.set_ylabel("% of episodes")
    return chart.uri


def action_pairs(edges: Sequence[float], counts: Sequence[Sequence[float]]) -> str:
    """The policy's continuous action against the log's in the same state."""
    chart = Chart(2.6, 2.4)
    with chart.axes("the log's", counts=False) as axes:
        axes.pcolormesh(edges, edges, np.sqrt(np.transpose(counts)), cmap="Blues", rasterized=True)
        axes.plot(edges, edges, color=_GREY, linestyle=":", linewidth=1)
        axes.set_ylabel("the policy's")
    return chart.uri
