"""`ding-ext train` and `fit` with no policy named: a sweep of a few candidates, whose winner becomes the run."""

import json
import math
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from ding_ext.acting.environments import EnvSource, check_env
from ding_ext.algorithms import grids
from ding_ext.atomic import atomically, lock_folder
from ding_ext.cli.bars import stages
from ding_ext.cli.columns import spec_lines
from ding_ext.cli.console import EXPECTED, message_of, print_lines, say, uses_cuda
from ding_ext.cli.logs import Logs
from ding_ext.cli.request import Given, Request
from ding_ext.cli.sweep import ranking_lines, require_sweep_folder, slots_for, stored_plan
from ding_ext.cli.train import read_logs
from ding_ext.data.dataset.fitting import action_kind, with_labels
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import fit_processor
from ding_ext.data.dataset.summary import doubts_for_training
from ding_ext.data.dataset.views import PLAIN
from ding_ext.data.formats import folder
from ding_ext.errors import RunError, SettingError, warn
from ding_ext.estimates.comparison import history_length
from ding_ext.estimates.transitions import MOST_FEATURES
from ding_ext.models.fitting import Stages
from ding_ext.modules import SOLE
from ding_ext.report import wording
from ding_ext.run import layout
from ding_ext.run.assessment import Assessment, Assessor, best_of
from ding_ext.run.logs import RunLogs
from ding_ext.settings import Reading, Settings, lookup, seed_of, settings_of
from ding_ext.sweep.candidates import chosen_first, play
from ding_ext.sweep.halving import promote, trials_for
from ding_ext.sweep.plan import Plan, Trial
from ding_ext.sweep.running import OUTPUT, run_all
from ding_ext.sweep.winner import publish
from ding_ext.training.speed.layers import warn_without_kernels
from ding_ext.tree import leaves

_LINES_OF_PROGRESS = 10


def choose(request: Request, given: Given, bar: Stages | None = None, is_kept: bool = True) -> None:
    """`bar` shows the progress of training, in place of the terminal's bar."""
    out, settings = Path(given.cfg["exp_name"]), settings_of(given.cfg)
    device = {None: request.device, True: "cuda", False: "cpu"}[lookup(given.cfg, "policy.cuda")]
    cuda = uses_cuda(device)
    require_sweep_folder(out / layout.CANDIDATES)
    logs = None
    if request.data is None and not lookup(given.cfg, "policy.collect.data_path"):
        plan = stored_plan(out / layout.CANDIDATES, request.imports, request.trust_pickle)
    else:
        logs = read_logs(request, given)
        plan = _planned(request, given, logs)
    with ExitStack() as stack:
        stack.callback(lock_folder(out).release)
        if (plan.folder / layout.SWEEP).exists():
            earlier = Plan.at(plan.folder)
            if earlier.flags == plan.flags or any(map(layout.checkpoint_names, earlier.begun())):
                plan = plan.following(earlier)
            else:  # a mistake stopped it before anything was learned, and this command mends that
                for run in earlier.begun():
                    shutil.rmtree(run)
        plan.save()
        if not cuda:
            warn_without_kernels()  # the candidates' own warnings go to their files
        copy = None if logs is None or request.data is None else _copy_path(plan.folder, logs)
        if logs is not None and copy is not None and not copy.exists():
            with atomically(copy) as draft:
                folder.write(logs.sample, draft, [])
        # The estimates, and so the choice, are then the same on any number of cores.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(threadpool_limits(1))
        torch.set_num_threads(1)
        with stages() as stage:
            assessor = Assessor(RunLogs(plan.trusts_pickles), plan.overrides, cuda, stage)
            contest = _Contest(plan, assessor, (bar or stage)("Training", 100))
            candidates = contest.run(slots_for(None, cuda), device)
            play(plan, candidates, stage, request.env)
            order, why = chosen_first(plan, candidates, assessor)
        plan.chosen = order[0].key
        plan.save()
        reading = settings.model_dump(mode="json", include=set(Reading.model_fields), exclude_unset=True)
        publish(order[0], len(order), out, None if copy is None else reading)
        if copy is not None:
            shutil.rmtree(copy)
    judged = best_of(order)
    print_lines(_summary(plan, judged, why, contest.failed))
    if is_kept:
        lead = "To deploy it"
        if judged[0].result.verdict != "better":
            lead = "It is not shown to beat the policy that wrote the log. To deploy it all the same"
        print_lines([f"{lead}: ding-ext export {shlex.quote(str(out))} policy.pt2"])
        print_lines([f"Use it with ding_ext.load_policy({str(out)!r}).predict(observations)."])


def _copy_path(candidates: Path, logs: Logs) -> Path:
    """Where the candidates find a log that is in memory. Other data gives another name, and so other flags."""
    return candidates.absolute() / f"log-{logs.sample.checksum()}"


def _planned(request: Request, given: Given, logs: Logs) -> Plan:
    settings, seed, sample = settings_of(given.cfg), seed_of(given.cfg), logs.sample
    candidates, env = Path(given.cfg["exp_name"], layout.CANDIDATES), request.env or settings.env
    if logs.held_out is None:
        raise SettingError("A policy is chosen on held-out episodes, and there are none. Name one: --policy.")
    if sample.view != PLAIN:
        raise SettingError("With no policy named, give the dataset without its n-step, stacked or windowed view.")
    actions = action_kind(sample.log, settings.discrete)
    options, discrete = _options(sample, settings, actions, env), actions == "discrete"
    for doubt in doubts_for_training(sample, len(options) > 1):
        warn(doubt)
    spec = with_labels(sample.log.spec, sample.log, settings.discrete) if actions == "mixed" else sample.log.spec
    as_stored = "continuous" if sample.log.columns["action"].dtype.kind == "f" else "discrete"
    if env is not None and actions == as_stored and spec.is_plain:
        check_env(env, fit_processor(sample, settings), settings)
    print_lines([f"Choosing a policy for {logs.extent}.", *logs.sources])
    print_lines(spec_lines(spec, discrete, sample.log.roles))

    shared = settings.model_dump(mode="json", exclude_unset=True, exclude={"resume", "env"})
    paths = lookup(given.cfg, "policy.collect.data_path")
    if request.data is not None:
        shared = {name: value for name, value in shared.items() if name not in Reading.model_fields}
        paths = str(_copy_path(candidates, logs))
    flags = [f"--data={path}" for path in ([paths] if isinstance(paths, str) else paths)]
    shared["split_seed"] = seed if settings.split_seed is None else settings.split_seed
    flags += [f"--set=offline.{name}={json.dumps(shared[name], ensure_ascii=False)}" for name in sorted(shared)]
    trials = trials_for(options, settings, seed, None if settings.stream else len(sample))
    return Plan(
        folder=candidates,
        chooses=True,
        trials=trials,
        flags=flags + ["--trust-pickle"] * request.trust_pickle,
        imports=lookup(given.cfg, "policy.import_names", default=[]),
        env=settings.env,
        episodes_each=settings.eval_episodes,
    )


def _options(log: OfflineDataset, settings: Settings, actions: str, env: EnvSource | None) -> list[grids.Option]:
    bandit = log.episode_lengths.max() == 1
    is_wide = sum(math.prod(part.shape[1:]) for part in leaves(log.log.columns["obs"]).values()) > MOST_FEATURES
    objective, has_models = log.log.spec.objective, not settings.stream and not is_wide
    is_settled = "history" in settings.model_fields_set or settings.frame_stack > 1 or not objective.rewarded
    if history := 0 if is_settled else history_length(log):
        print_lines([f"Earlier steps help to predict the next, so the candidates see the last {history}."])
    options = grids.options_for(actions, objective.rewarded, bandit, has_models, bool(objective.limits), history)
    if is_wide and not bandit and env is None:  # nothing could show that another beats the clone
        return options[:1]
    taken = {f"offline.{name}" for name in settings.model_fields_set}
    return [each for each in options if not taken & set(each.settings)]


class _Contest:
    """Trains the candidates in other processes. It scores them in this one, so that they share all the log's models."""

    def __init__(self, plan: Plan, assessor: Assessor, advance: Callable[[], None]) -> None:
        self._plan, self._assessor, self._advance = plan, assessor, advance
        self._scored: dict[str, list[Assessment]] = {}
        self.failed: dict[str, str] = {}
        self._percent = 0

    def run(self, slots: list[str | None], device: str) -> list[Assessment]:
        plan = self._plan
        at_once = min(len(slots), len(plan.trials))
        print_lines([f"{len(plan.trials)} to try, {at_once} at a time. Each has its {OUTPUT} in {plan.folder}."])
        for trial in filter(plan.is_trained, plan.trials):
            self._score(trial)
        with closing(run_all(plan, slots, device, self._show_progress)) as tasks:
            for task, cause in tasks:
                if cause is None:
                    self._score(task.trial)
                else:
                    self._fail(task.trial, cause)
        self._show_progress()
        return [each for trial in plan.trials for each in self._scored.get(trial.name, [])]

    def _score(self, trial: Trial) -> None:
        run, assessor = self._plan.folder / trial.name, self._assessor
        try:
            data = assessor.logs.of(run, SOLE)
            found = [each for name in self._plan.checkpoints(run) for each in assessor.assess(run, SOLE, data, name)]
        except EXPECTED as error:
            return self._fail(trial, message_of(error))
        self._scored[trial.name] = found
        result = found[-1].result
        gain = "" if result.value is None else f": improvement {wording.for_choice(result, result, '+')}"
        print_lines([f"  {trial.title}, after {found[-1].train_iter:,} updates{gain}"])
        self._decide_races()

    def _fail(self, trial: Trial, cause: str) -> None:
        if trial is self._plan.trials[0]:  # the clone needs the least, so the fault lies in the log or the settings
            raise RunError(cause)
        self._scored.pop(trial.name, None)
        self.failed[trial.name] = cause
        say("warning", f"{trial.title} failed. {cause}")
        self._decide_races()

    def _decide_races(self) -> None:
        for trial in promote(self._plan, self._scored, self.failed, self._assessor):
            print_lines([f"  {trial.title} goes no further."])

    def _show_progress(self) -> None:
        """Each run counts alike. One that races counts its whole length until it is dropped."""
        shares = []
        for trial in self._plan.trials:
            if trial.name in self.failed or (self._plan.is_trained(trial) and not trial.full_steps):
                shares.append(1.0)
            else:
                done = max((each["train_iter"] for each in layout.records(self._plan.folder / trial.name)), default=0)
                shares.append(done / (trial.full_steps or trial.steps or math.inf))
        before, self._percent = self._percent, max(self._percent, int(100 * sum(shares) / len(shares)))
        for _ in range(self._percent - before):
            self._advance()
        if before // _LINES_OF_PROGRESS < self._percent // _LINES_OF_PROGRESS and self._percent < 100:
            print_lines([f"  {self._percent}% trained"])


def _summary(plan: Plan, order: list[Assessment], why: str, failed: dict[str, str]) -> Iterator[str]:
    best = order[0]
    yield from ranking_lines(plan, order, failed)
    yield f"Chosen: {plan.trial_of(best.run).title}, after {best.train_iter:,} updates. {why}"
    yield from wording.verdict(best)
