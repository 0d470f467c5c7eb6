"""Makes one update a step."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from ding.framework.task import Role

from ding_ext.errors import JobError, RunError
from ding_ext.middleware.part import Part
from ding_ext.policy.access import device_of, move_to_own_gpu, policy_of
from ding_ext.policy.randomness import OwnNoise, derived_seed
from ding_ext.policy.state import capture, digest, restore
from ding_ext.policy.update import Update, first_non_finite_loss
from ding_ext.settings import seed_of


class OfflineTrainer(Part):
    """Updates a DI-engine policy, given as itself or as its `learn_mode`, in step with the other learners.

    Reads `ctx.train_data`, and does nothing while it is None. Writes `ctx.train_output`, with single numbers as
    floats and tensors detached, and adds one to `ctx.train_iter`.
    """

    _role, _stage = Role.LEARNER, 1

    def __init__(self, cfg: Mapping[str, Any], policy: Any) -> None:
        self._policy = policy_of(policy)
        self._update: Update | None = None
        self._noise: OwnNoise | None = None
        super().__init__(cfg)

    def _start(self, ctx: Any) -> None:
        learners, job = self._pipeline.learners, self._pipeline.job
        if learners.count > 1:
            if job is not None:
                move_to_own_gpu(self._policy, job.local_rank)
            first = learners.from_rank(0, capture(self._policy))
            if learners.rank:
                restore(self._policy, first)
                self._noise = OwnNoise(derived_seed(seed_of(self._cfg), learners.rank), device_of(self._policy))
        self._update = Update(self._policy, self._settings, learners)

    def _step(self, ctx: Any) -> None:
        if ctx.train_data is None:
            return
        assert self._update is not None
        with self._noise or nullcontext():
            output = self._update(ctx.train_data)
        if (wrong := first_non_finite_loss(output)) is not None:
            raise RunError(
                f"{wrong[0]} is {wrong[1]} at update {ctx.train_iter + 1}, so training has stopped. Try a lower "
                "learning rate, offline.normalize_obs or offline.reward_scale. Earlier checkpoints are untouched."
            )
        ctx.train_output = output
        ctx.train_iter += 1

    def _after_step(self, ctx: Any, last: bool) -> None:
        """Before any checkpoint too, so that none holds the weights of learners that have drifted apart."""
        learners, settings = self._pipeline.learners, self._settings
        due = last or not ctx.train_iter % settings.compare_every or not ctx.train_iter % settings.checkpoint_every
        if learners.count > 1 and due:
            digests = learners.from_all(digest(self._policy))
            if differing := [str(rank) for rank, each in enumerate(digests) if each != digests[0]]:
                raise JobError(
                    f"After update {ctx.train_iter} the weights of learner {', '.join(differing)} differ from "
                    "learner 0's. Something other than an optimiser changes them, or the hosts round differently."
                )

    def _state(self) -> dict[str, Any]:
        return {"rank": self._pipeline.learners.rank, "noise": None if self._noise is None else self._noise.state}

    def _restore(self, state: dict[str, Any]) -> None:
        if self._noise is not None and state["rank"] == self._pipeline.learners.rank:
            self._noise.state.update(state["noise"])

    def _close(self) -> None:
        if self._update is not None:
            self._update.close()
