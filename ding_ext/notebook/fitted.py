"""What `fit` returns: a trained policy with its metrics."""

import io
import math
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ding_ext.acting.agent import Agent
from ding_ext.errors import SettingError, suggestion
from ding_ext.modules import SOLE
from ding_ext.report import charts
from ding_ext.report.curves import SHOWN_FIRST, in_order, series_of
from ding_ext.run import layout
from ding_ext.run.trained import load_policy

_COLUMNS = 3
_PANEL_WIDTH, _PANEL_HEIGHT = 3.6, 2.5


class FittedAgent(Agent):
    def __init__(self, run: Path) -> None:
        vars(self).update(vars(load_policy(run)))
        records = pd.DataFrame(layout.records(run), dtype=float).astype({"train_iter": int})
        #: A row for each `train_iter` that was logged, with the columns `train/...` and `eval/...`.
        self.history = records.groupby("train_iter", as_index=False).mean()

    def plot(self, *metrics: str) -> Figure:
        """Draw the main metrics against updates, or the named ones, such as "critic_loss". It does not use pyplot."""
        series = series_of([row.dropna().to_dict() for _, row in self.history.iterrows()], SOLE)
        titles = in_order({title for title, _ in series})
        if unknown := [name for name in metrics if name not in titles]:
            raise SettingError(
                f"There is no curve {unknown[0]}.{suggestion(unknown[0], titles)} There are: {'; '.join(titles)}."
            )
        titles = list(metrics) or titles[:SHOWN_FIRST]
        columns = min(len(titles), _COLUMNS)
        rows = math.ceil(len(titles) / columns)
        with charts.styled():
            figure = _ShownFigure((columns * _PANEL_WIDTH, rows * _PANEL_HEIGHT), layout="constrained")
            for place, title in enumerate(titles, 1):
                kinds = [evaluated for evaluated in (False, True) if (title, evaluated) in series]
                axes = figure.add_subplot(rows, columns, place, title=title)
                charts.draw_curves(axes, [(charts.COLOURS[0], kind, series[title, kind]) for kind in kinds])
                charts.label_x(axes, "update")
                axes.legend(["evaluation" if kind else "training" for kind in kinds], frameon=False)
        return figure


class _ShownFigure(Figure):
    """A notebook shows a plain Figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()
