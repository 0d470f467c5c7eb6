"""What `ding-ext train` shows: a bar on a terminal, plain lines elsewhere, and a closing summary."""

import contextlib
import itertools
import math
import re
import shlex
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ding.framework import task
from rich import progress
from rich.console import Console

from ding_ext.algorithms.memory import is_recurrent
from ding_ext.algorithms.registry import entry_named
from ding_ext.cli.columns import share_text, spec_lines
from ding_ext.cli.console import device_name, printable, uses_cuda
from ding_ext.cli.logs import Logs
from ding_ext.data.dataset.offline import weighted_moments
from ding_ext.errors import RunError
from ding_ext.middleware.pipeline import Pipeline
from ding_ext.models.fitting import Advance
from ding_ext.run import layout
from ding_ext.run.checkpoint import OURS, read
from ding_ext.spec.spec import Spec, from_json
from ding_ext.training.outputs import scalars

_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_FRAMES = 0.2


class Progress(contextlib.AbstractContextManager):
    """A middleware, and a context manager around the run."""

    def __init__(self, cfg: Any, logs: Logs, steps: int | None, learners: int) -> None:
        self._folder, self._steps = Path(cfg.exp_name), steps
        self._policy, self._history = cfg.policy.type, cfg.offline.get("history", 0)
        self._logs, self._opening = logs, f"Training {cfg.policy.type} on {logs.extent}"
        self._opening += f", on {learners} learners." if learners > 1 else "."
        self._device = f"Using {device_name(cfg.policy.cuda and uses_cuda('auto'))}"
        self._device += ", for the first learner." if learners > 1 else "."
        spec = from_json(cfg.policy.schema) if cfg.policy.get("schema") else Spec()
        log = logs.sample.log
        discrete = bool(spec.action.choices) or log.columns["action"].dtype.kind != "f"
        self._columns, self._cost = (
            [*spec_lines(spec, discrete, log.roles)] if spec.features else [],
            spec.objective.cost,
        )
        if self._history:
            self._columns.append(f"The policy also sees its last {self._history} observations and actions.")
        if log.reward_share < 1:
            self._columns.append(f"{share_text(log.reward_share)} of the logged reward reaches a transition.")
        if source := cfg.offline.get("init_from"):
            self._columns.append(f"The first weights, the schema and the scaling are those of {source}.")
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)
        self._bar: progress.Progress | None = None
        self._has_bar = False
        self._first_iter: int | None = None
        self._began = self._shown = 0.0
        self._evaluated, self._env_steps = -1, 0
        Pipeline.current().show_work = self._stage

    def __call__(self, ctx: Any) -> None:
        if ctx.train_output is None:
            return
        now = time.monotonic()
        if self._first_iter is None:
            self._open(ctx, now)
        if (steps := getattr(ctx, "env_step", None)) and not self._env_steps:
            folder = self._folder / layout.ONLINE
            self._print(f"{self._place(ctx.train_iter)}  Learning online. The steps go to {folder}.")
        self._env_steps = steps or 0
        self._show_evaluation(ctx)
        self._show(ctx.train_iter, now, lambda: self._status(ctx, now))

    def _show(self, train_iter: int, now: float, status: Callable[[], str]) -> None:
        if now - self._shown >= (_SECONDS_BETWEEN_FRAMES if self._has_bar else _SECONDS_BETWEEN_LINES):
            self._shown = now
            if self._has_bar:
                self._draw_bar(train_iter, status())
            else:
                self._print(f"{self._place(train_iter)}  {status()}")

    def _stage(self, label: str, steps: int) -> Advance:
        """For work that comes before the first update."""
        self._has_bar = self._has_bar or self._start_bar(0)
        self._shown, counter = -math.inf, itertools.count(1)

        def advance() -> None:
            share = next(counter) / steps
            self._show(0, time.monotonic(), lambda: f"{label}: {share:.0%}")

        return advance

    def _status(self, ctx: Any, now: float) -> str:
        online = f"  {self._env_steps:,} online steps" if self._env_steps else ""
        return f"{self._rate(ctx, now):,.0f} updates/s  {_loss(ctx.train_output)}{online}"

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._has_bar:
            self._draw_bar(task.ctx.train_iter, "")
        if self._bar is not None:
            self._bar.stop()
        if error_type is None and self._first_iter is not None:
            self._show_evaluation(task.ctx)
            self._summarise(task.ctx)

    def _open(self, ctx: Any, now: float) -> None:
        self._first_iter, self._began, self._shown = ctx.train_iter, now, now
        self._evaluated = -1 if ctx.eval_output else ctx.last_eval_iter
        self._print(self._opening + (f" Resuming after update {ctx.train_iter - 1:,}." if ctx.train_iter > 1 else ""))
        for line in (*self._logs.sources, *self._columns):
            self._print(line)
        self._print(self._device)
        self._has_bar = self._has_bar or self._start_bar(ctx.train_iter)

    def _start_bar(self, train_iter: int) -> bool:
        """Return whether there is a bar."""
        if self._console.is_terminal:
            text = progress.TextColumn("{task.description}", markup=False)
            columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), text
            self._bar = progress.Progress(*columns, console=self._console, auto_refresh=False, transient=True)
            self._bar.add_task("", total=self._steps, completed=train_iter)
            self._bar.start()
        return self._bar is not None

    def _draw_bar(self, train_iter: int, text: str) -> None:
        assert self._bar is not None
        self._bar.update(self._bar.task_ids[0], completed=train_iter, description=text, refresh=True)

    def _show_evaluation(self, ctx: Any) -> None:
        if ctx.eval_output and ctx.last_eval_iter != self._evaluated:
            self._evaluated, self._shown = ctx.last_eval_iter, time.monotonic()
            self._print(f"{self._place(ctx.last_eval_iter)}  {_headline(ctx.eval_output, self._cost)}")

    def _summarise(self, ctx: Any) -> None:
        now = time.monotonic()
        rate = self._rate(ctx, now)
        pace = f" in {now - self._began:,.0f} s ({rate:,.0f} a second, evaluation included)" if rate else ""
        self._print("")
        online = f", after {self._env_steps:,} online steps" if self._env_steps else ""
        self._print(f"Finished at update {ctx.train_iter:,}{pace}{online}.")
        if scored := [record for record in layout.records(self._folder) if record.get("eval/value") is not None]:
            kept = {"final": scored[-1]}
            with contextlib.suppress(OSError, RunError):
                best = read(layout.checkpoint_path(self._folder, "best"))[OURS]["train_iter"]
                kept.update(("best", record) for record in scored if record["train_iter"] == best)
            for name, record in kept.items():
                metrics = {key.removeprefix("eval/"): value for key, value in record.items() if value is not None}
                self._print(f"  {name:<6} update {record['train_iter']:,}  {_headline(metrics, self._cost)}")
        log = self._logs.sample.log
        if log.spec.objective.rewarded and (self._cost or log.spec.timed or len(log.sizes) == len(log.rewards)):
            kind, sign = ("cost", -1) if self._cost else ("reward", 1)
            self._print(f"  log    {kind} {sign * weighted_moments(log.rewards, log.weights)[0]:,.4g} a step")
        elif log.spec.objective.rewarded:
            self._print(f"  log    return {self._logs.sample.mean_return:,.1f}")
        self._print_next_steps()

    def _print_next_steps(self) -> None:
        if self._logs.held_out is not None and self._logs.sample.log.spec.objective.rewarded:
            command = f"ding-ext evaluate {shlex.quote(str(self._folder))}"
            self._print(f"To see whether it beats the log: {command}")
        state = ", state=None" if is_recurrent(entry_named(self._policy).algorithm) else ""
        state += ", history=earlier_rows" if self._history else ""
        self._print(f"Use it with ding_ext.load_policy({str(self._folder)!r}).predict(observations{state}).")

    def _rate(self, ctx: Any, now: float) -> float:
        return (ctx.train_iter - (self._first_iter or 0)) / max(now - self._began, 1e-9)

    def _place(self, train_iter: int) -> str:
        total = f"{self._steps or 0:,}"
        return f"{train_iter:>{len(total)},}/{total}" if self._steps else f"{train_iter:,}"

    def _print(self, line: str) -> None:
        self._console.print(printable(line))


def _loss(output: Any) -> str:
    metrics = scalars(output)
    name = next((name for name in ("critic_loss", "total_loss", *metrics) if name in metrics and "loss" in name), None)
    return "" if name is None else f"{name.replace('_', ' ')} {metrics[name]:.4g}"


def _headline(metrics: Mapping[str, float], cost: bool) -> str:
    parts = []
    if "episode_return" in metrics:
        parts.append(f"return {metrics['episode_return']:,.1f} (sd {metrics['episode_return_std']:,.1f})")
    if math.isfinite(metrics.get("fqe", math.nan)):
        low, value, high = sorted(metrics[name] * (-1 if cost else 1) for name in ("fqe_low", "fqe", "fqe_high"))
        parts.append(f"FQE {'cost ' * cost}{value:,.4g} ({low:,.4g} to {high:,.4g})")
    held_out = [_loss(metrics)] if _loss(metrics) else []
    for name, form in {"energy_score": ".4g", "action_error": ".4g", "action_match": ".1%"}.items():
        if name in metrics:
            held_out.append(f"{name.replace('_', ' ')} {metrics[name]:{form}}")
    by_source = [
        f"{value:.1%}" if name.endswith("match") else f"{value:.4g}"
        for name, value in metrics.items()
        if re.fullmatch(r"source_\d+/action_(error|match)", name)
    ]
    if by_source:
        held_out[-1] += f" (by source: {', '.join(by_source)})"
    return "  ".join([*parts, f"held out: {', '.join(held_out)}"] if held_out else parts)
