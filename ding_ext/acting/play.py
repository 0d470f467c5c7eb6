"""Plays episodes in a Gymnasium environment."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium
import numpy as np

from ding_ext.acting.action_spaces import EnvActions, mask_among
from ding_ext.acting.environments import EnvSource, make_env, require_distinct
from ding_ext.acting.rollout import Acts, rollout
from ding_ext.spec.spec import MASK
from ding_ext.tree import slice_rows, stack_rows

Step = dict[str, Any]


class Environments:
    """A `World` of one episode in each environment. One that has ended keeps showing its last state but one."""

    def __init__(
        self, envs: Sequence[gymnasium.Env], seeds: Sequence[int], masked: bool, parts: Sequence[str] = ()
    ) -> None:
        """With `masked`, the actor gets the infos' `action_mask` beside the observations. Its action has `parts`."""
        self._actions = EnvActions(envs[0].action_space, parts)
        self._envs, self._seeds, self._masked = envs, seeds, masked
        #: The transitions of the last step, by the index of their episode.
        self.steps: dict[int, Step] = {}

    def reset(self) -> Any:
        first = [env.reset(seed=seed) for env, seed in zip(self._envs, self._seeds, strict=True)]
        self._running = set(range(len(first)))
        self._masks = (
            [mask_among(info.get(MASK)) for _, info in first] if self._masked and MASK in first[0][1] else None
        )
        return self._shown([obs for obs, _ in first])

    def step(self, actions: Any) -> tuple[Any, np.ndarray, bool]:
        actions, count = self._actions.shaped(actions), len(self._envs)
        shown, rewards, self.steps = [slice_rows(self._obs, index) for index in range(count)], np.zeros(count), {}
        for index in sorted(self._running):
            action = slice_rows(actions, index)
            obs, rewards[index], terminated, truncated, info = self._envs[index].step(self._actions.taken(action))
            step = dict(obs=shown[index], action=action, reward=rewards[index], next_obs=obs)
            self.steps[index] = {**step, "terminated": terminated, "truncated": truncated}
            if terminated or truncated:
                self._running.remove(index)
                continue
            shown[index] = obs
            if self._masks is not None:
                self._masks[index] = mask_among(info.get(MASK, self._masks[index]))
        return self._shown(shown), rewards, not self._running

    def _shown(self, rows: list[Any]) -> Any:
        self._obs = stack_rows(rows, np.stack)
        return self._obs if self._masks is None else {"obs": self._obs, MASK: np.array(self._masks) != 0}


def steps_of(
    actor: Acts,
    env: EnvSource,
    seeds: Sequence[int],
    masked: bool = False,
    rescaled: bool = False,
    parts: Sequence[str] = (),
) -> Iterator[tuple[int, Step]]:
    """The steps of one episode for each seed, with its index. They run side by side, so that the actor gets batches."""
    with ExitStack() as stack:
        envs = [stack.enter_context(make_env(env, rescaled, seed)) for seed in seeds]
        require_distinct(envs)
        world = Environments(envs, seeds, masked, parts)
        for state in rollout(actor, world):
            for index, step in world.steps.items():
                yield index, step if state.log_prob is None else {**step, "action_logp": state.log_prob[index]}
