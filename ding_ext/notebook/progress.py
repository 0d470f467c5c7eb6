"""What `fit` shows: the command's lines and bar, and in a notebook a bar that needs no widget."""

import html
import sys
from typing import Any

from ding_ext.cli.progress import Progress


class FitProgress(Progress):
    def __init__(self, *arguments: Any, is_kept: bool) -> None:
        super().__init__(*arguments)
        self._is_kept = is_kept
        #: The notebook's output that holds the bar.
        self._output: Any = None

    def _start_bar(self, train_iter: int) -> bool:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if not hasattr(shell, "kernel"):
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
        text = f"{self._place(train_iter)}  {text}"
        extent = f' value="{train_iter}" max="{self._steps}"' if self._steps else ""
        return {"text/plain": text, "text/html": f"<progress{extent}></progress> {html.escape(text)}"}

    def _print_next_steps(self) -> None:
        if self._is_kept:
            self._print(f"The run is in {self._folder}.")
