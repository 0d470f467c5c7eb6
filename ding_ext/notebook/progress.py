"""What `fit` shows: the command's lines and bar, and in a notebook a bar that needs no widget."""

import html
import itertools
import sys
from typing import Any

from ding_ext.cli.progress import Progress
from ding_ext.models.fitting import Advance, Stages


def _is_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _bar(done: int, steps: int | None, text: str) -> dict[str, str]:
    extent = f' value="{done}" max="{steps}"' if steps else ""
    return {"text/plain": text, "text/html": f"<progress{extent}></progress> {html.escape(text)}"}


def notebook_bar() -> Stages | None:
    """None outside a notebook."""
    if not _is_notebook():
        return None
    from IPython.display import display

    def stage(label: str, steps: int) -> Advance:
        output, done = display(_bar(0, steps, label), raw=True, display_id=True), itertools.count(1)
        return lambda: output.update(_bar(next(done), steps, label), raw=True)

    return stage


class FitProgress(Progress):
    def __init__(self, *arguments: Any, is_kept: bool) -> None:
        super().__init__(*arguments)
        self._is_kept = is_kept
        #: The notebook's output that holds the bar.
        self._output: Any = None

    def _start_bar(self, train_iter: int) -> bool:
        if not _is_notebook():
            return super()._start_bar(train_iter)
        from IPython.display import display

        self._output = display(self._frame(train_iter, ""), raw=True, display_id=True)
        return True

    def _draw_bar(self, train_iter: int, text: str) -> None:
        if self._output is None:
            super()._draw_bar(train_iter, text)
        else:
            self._output.update(self._frame(train_iter, text), raw=True)

    def _frame(self, train_iter: int, text: str) -> dict[str, str]:
        return _bar(train_iter, self._steps, f"{self._place(train_iter)}  {text}")

    def _print_next_steps(self) -> None:
        if self._is_kept:
            self._print(f"The run is in {self._folder}.")
