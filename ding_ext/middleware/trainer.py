"""Makes one update a step."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.budget import Budget, budget_of
from ding_ext.configure.checks import refuse_loading
from ding_ext.configure.made import RawBatches, made_for
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.order import derived_seed
from ding_ext.errors import JobError, RunError, SettingError, warn
from ding_ext.middleware.fetcher import BY_HAND, Fetcher
from ding_ext.middleware.pipeline import Middleware, algorithms_of
from ding_ext.models.fitting import Advance
from ding_ext.modules import SOLE, config_for, require_known
from ding_ext.protocols import Config, Context, Policies
from ding_ext.run import layout
from ding_ext.run.checkpoint import OURS, modules_in, read
from ding_ext.run.live import note_scaling
from ding_ext.run.trained import module_in
from ding_ext.run.training_rows import note_weights
from ding_ext.run.transfer import take_weights
from ding_ext.settings import seed_of, settings_of, source_of
from ding_ext.spec.processor import Processor
from ding_ext.training.devices import move_to_own_gpu
from ding_ext.training.ensembles import EnsembleFit
from ding_ext.training.limits import check_limits, price_limits
from ding_ext.training.outputs import fetch, first_non_finite_loss, is_waiting, joined
from ding_ext.training.randomness import OwnNoise
from ding_ext.training.state import capture, digest, restore
from ding_ext.training.update import Update


class OfflineTrainer(Middleware):
    """Updates a DI-engine policy, given as itself or as its `learn_mode`, in step with the other learners.

    Reads `ctx.train_data`, and does nothing while it is None. Writes `ctx.train_output`, with single numbers as
    floats and tensors detached, and adds one to `ctx.train_iter`. Given a mapping from module id to policy, it reads
    a batch for each, and writes `id/name` for each module's outputs and `name` for their mean.
    """

    kind = "trainer"

    def __init__(self, cfg: Config, policy: Policies) -> None:
        self.algorithms = algorithms_of(policy)
        if SOLE not in self.algorithms:
            require_known(cfg.get("modules") or {}, self.algorithms, "a config", "policy")
        for module in self.algorithms:
            refuse_loading(config_for(cfg, module))
        self._updates: dict[str, Update] = {}
        #: For the modules whose batches come from a fetcher that is not ours.
        self._raw: dict[str, RawBatches] = {}
        #: For the modules whose algorithms are model-based.
        self._ensembles: dict[str, EnsembleFit] = {}
        #: The training rows of the modules that keep a bandit log's limits, and the update that they were priced at.
        self._priced_on: dict[str, tuple[Budget, OfflineDataset]] = {}
        self._priced_at = 0
        self._fetcher_by_hand: Fetcher | None = None
        self._noise: OwnNoise | None = None
        #: Outputs whose losses have not been looked at, each with the number of its update.
        self._unchecked: list[tuple[int, Any]] = []
        self._generators = ExitStack()
        super().__init__(cfg)

    def fingerprint(self) -> dict[str, str]:
        return {"module_ids": ", ".join(self.algorithms), **super().fingerprint()}

    def processors(self) -> dict[str, Processor]:
        if self._fetcher_by_hand is not None:
            return self._fetcher_by_hand.processors()
        return {module: batches.processor for module, batches in self._raw.items()}

    def adopt(self, module: str, processor: Processor) -> None:
        if module in self._raw:
            self._raw[module] = RawBatches(self._raw[module].made, processor)

    def on_start(self, ctx: Context) -> None:
        learners, job = self._pipeline.learners, self._pipeline.job
        self._has_noted_scaling = False
        self._offline = [dict(section) for section in self._offline_sections()]
        self._started_with = {module: settings_of(config_for(self._cfg, module)) for module in self.algorithms}
        self._fetcher_by_hand = None if self._pipeline.in_task else getattr(ctx, BY_HAND, None)
        others = [stage for stage in (*self._pipeline.stages, self._fetcher_by_hand) if stage and stage is not self]
        if fed := [module for stage in others for module in stage.processors()]:
            require_known(fed, self.algorithms, "data", "policy")
            require_known(self.algorithms, fed, "a policy", "data")
            self._raw.clear()
        for module, algorithm in self.algorithms.items():
            adapter = adapter_of(algorithm)
            if not fed and module not in self._raw and (made := made_for(algorithm)) is not None:
                self._raw[module] = RawBatches(made, made.fit())
            move_to_own_gpu(algorithm, job, learners)
            adapter.require_rewards(self._pipeline.processors([module])[module].spec, adapter.name)
            samplers = [stage.samplers.get(module) for stage in self._pipeline.stages]
            adapter.wants_priorities = any(hasattr(sampler, "update") for sampler in samplers)
            data = next((each[module] for stage in others if module in (each := stage.whole_datasets())), None)
            spec = self._pipeline.processors([module])[module].spec if data is None else data.log.spec
            check_limits(algorithm, spec, self._started_with[module], data)
            if data is not None and (budget := budget_of(algorithm)) is not None:
                self._priced_on[module] = budget, data
            if algorithm.model_based:
                seed = seed_of(self._cfg)
                self._ensembles[module] = EnsembleFit(algorithm, data, seed, self._ensembles.get(module))
            self._start_from_weights(module, algorithm)
            if learners.count > 1:
                self._join_learners(algorithm)
            if self._pipeline.goes_on_midway:  # the checkpoint holds what the script assigned before this task.run
                adapter.changes.undo()
            self._updates[module] = Update(algorithm, self._started_with[module], learners)
        if self._pipeline.in_task:
            self._generators = self._seeds_generators()

    def _seeds_generators(self) -> ExitStack:
        """Until it is closed, a policy from `make_policy` has its seed's random numbers, and not the caller's."""
        stack = ExitStack()
        for algorithm in self.algorithms.values():
            if (made := made_for(algorithm)) is not None:
                stack.enter_context(made.generators(algorithm.device))
        return stack

    def _join_learners(self, algorithm: Algorithm) -> None:
        """Every learner starts from the first one's state, and the others draw noise of their own."""
        learners, job = self._pipeline.learners, self._pipeline.job
        if algorithm.device.type == "cuda" and job is not None and not job.has_nccl and not learners.rank:
            warn("Some learners share a GPU, so gradients travel by gloo, which is slower than NCCL.")
        first = learners.from_rank(0, capture(algorithm.policy))
        if learners.rank:
            restore(algorithm.policy, first)
            self._noise = self._noise or OwnNoise(derived_seed(seed_of(self._cfg), learners.rank), algorithm.device)

    def _start_from_weights(self, module: str, algorithm: Algorithm) -> None:
        cfg = config_for(self._cfg, module)
        source = settings_of(cfg).init_from
        resumes = self.settings.resume and layout.checkpoint_names(Path(str(self._cfg.get("exp_name"))).expanduser())
        if source is not None and not resumes and module not in self._updates:
            path = layout.locate(*source_of(source))
            saved = modules_in(read(path)[OURS])
            name = module_in(saved, module if len(saved) > 1 else None)
            take_weights(algorithm, saved[name])
            note_weights(algorithm, {**saved[name], "module": name}, path)
            if (taken := adapter_of(algorithm).processor) is not None:
                taken.actions.require_reach(self._pipeline.processors([module])[module].actions)
        processor = adapter_of(algorithm).processor
        if processor is not None:
            for stage in self._pipeline.stages:
                stage.adopt(module, processor)

    def on_step(self, ctx: Context) -> None:
        if ctx.train_data is None:
            return
        if self._raw and (hasattr(ctx, BY_HAND) or any(stage.kind == "fetcher" for stage in self._pipeline.stages)):
            raise RunError(
                "The fetcher joined after OfflineTrainer had started, so its batches would be scaled twice. "
                "Build it before the first step, and call it before the trainer."
            )
        if not self._has_noted_scaling:  # not before, as a stream's is fitted with its first batch
            self._note_scaling()
            self._fit_ensembles(ctx)
            self._has_noted_scaling = True
        generators = nullcontext() if self._pipeline.in_task else self._seeds_generators()
        with generators, self._noise or nullcontext():
            output = self._update(SOLE, ctx.train_data) if SOLE in self._updates else self._update_all(ctx.train_data)
        self._unchecked.append((ctx.train_iter + 1, output))
        if not is_waiting(output) or not (ctx.train_iter + 1) % self.settings.log_every:
            self._check_losses()
        ctx.train_output = output
        ctx.train_iter += 1
        if self._priced_on:
            last = self._pipeline.in_task and self._pipeline.is_last_step(ctx)
            cadences = self.settings.eval_every, self.settings.checkpoint_every
            if last or not self._priced_at or any(ctx.train_iter % every == 0 for every in cadences):
                self._price_limits(ctx, last)

    def _price_limits(self, ctx: Context, last: bool) -> None:
        """Before the weights are evaluated or saved. Prices follow from the weights alone, so resuming is exact."""
        learners = self._pipeline.learners
        for module, (budget, data) in self._priced_on.items() if self._priced_at != ctx.train_iter else ():
            if not learners.rank:
                price_limits(self.algorithms[module], budget, data, self._pipeline.processors([module])[module], last)
            if learners.count > 1:
                budget.load_state_dict(learners.from_rank(0, budget.state_dict()))
        self._priced_at = ctx.train_iter

    def _note_scaling(self) -> None:
        for module, processor in self._pipeline.processors(self.algorithms).items():
            note_scaling(self.algorithms[module], processor, config_for(self._cfg, module))
        self._pipeline.note_rows(self.algorithms, self._fetcher_by_hand)

    def _fit_ensembles(self, ctx: Context) -> None:
        """Not at the start, as a checkpoint may yet bring their weights, and the scaling that goes with those."""

        def stage(label: str, steps: int) -> Advance:
            show = self._pipeline.show_work(label, steps)

            def advance() -> None:
                show()
                self._pipeline.advance()
                self._pipeline.stop_if_signalled(ctx.train_iter)

            return advance

        for module, processor in self._pipeline.processors(self._ensembles).items():
            self._updates[module].use_ensemble(self._ensembles[module].fitted(processor, stage))

    def _check_losses(self) -> None:
        """Stop at a loss that is not finite. That waits for a GPU, so there it is done only to log or to save."""
        unchecked, self._unchecked = self._unchecked, []
        fetch(output for _, output in unchecked)
        for update, output in unchecked:
            if (wrong := first_non_finite_loss(output)) is not None:
                raise RunError(
                    f"{wrong[0]} is {wrong[1]} at update {update}, so training has stopped. Try a lower learning "
                    "rate, offline.normalize_obs or offline.reward_scale. Earlier checkpoints are untouched."
                )

    def _update(self, module: str, batch: Any) -> Any:
        return self._updates[module](self._raw[module](batch) if module in self._raw else batch)

    def _update_all(self, batches: Any) -> dict[str, Any]:
        if not isinstance(batches, Mapping):
            raise SettingError("With several policies, ctx.train_data must map each module id to its batch.")
        require_known(batches, self._updates, "a batch", "policy")
        require_known(self._updates, batches, "a policy", "batch")
        return joined({module: self._update(module, batches[module]) for module in self._updates})

    def _offline_sections(self) -> list[Any]:
        return [cfg.get("offline") or {} for cfg in (self._cfg, *(self._cfg.get("modules") or {}).values()) if cfg]

    def _follow_config(self) -> None:
        """Follow or refuse what was assigned in this step, before a checkpoint is written."""
        for algorithm in self.algorithms.values():
            adapter_of(algorithm).changes.notice()
        if self._offline_sections() == self._offline:
            return
        for module, settings in self._started_with.items():
            for name, value in settings_of(config_for(self._cfg, module)):
                if value != getattr(settings, name):
                    raise SettingError(f"offline.{name} cannot change during a run: it is read only at the start.")
        self._offline = [dict(section) for section in self._offline_sections()]

    def after_step(self, ctx: Context, last: bool) -> None:
        """Check that the learners' weights agree: every so often, and before each checkpoint."""
        self._follow_config()
        if last or self._pipeline.interrupted:
            self._price_limits(ctx, last)
        learners, settings = self._pipeline.learners, self.settings
        if last or self._pipeline.evaluations:
            self._check_losses()
        due = last or not ctx.train_iter % settings.compare_every or not ctx.train_iter % settings.checkpoint_every
        if learners.count > 1 and due:
            digests = learners.from_all([digest(each.policy) for each in self.algorithms.values()])
            if differing := [str(rank) for rank, each in enumerate(digests) if each != digests[0]]:
                raise JobError(
                    f"After update {ctx.train_iter} the weights of learner {', '.join(differing)} differ from "
                    "learner 0's. Something other than an optimiser changes them, or the hosts round differently."
                )

    def saved_state(self) -> dict[str, Any]:
        self._check_losses()
        state = {"rank": self._pipeline.learners.rank, "noise": None if self._noise is None else self._noise.state}
        ensembles = {module: fit.saved for module, fit in self._ensembles.items()}
        return {**state, "ensembles": ensembles} if ensembles else state

    def restore_state(self, state: dict[str, Any]) -> None:
        self._note_scaling()  # a finished run makes no update
        for module, saved in state.get("ensembles", {}).items():
            self._ensembles[module].restored = saved
        if self._noise is not None and state["rank"] == self._pipeline.learners.rank:
            self._noise.load(state["noise"])

    def on_finish(self) -> None:
        if self._pipeline.idle:  # such a step must leave no trace
            for algorithm in self.algorithms.values():
                adapter_of(algorithm).changes.undo()

    def close(self) -> None:
        for update in self._updates.values():
            update.close()
        self._generators.close()
