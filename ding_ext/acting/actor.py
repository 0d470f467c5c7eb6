"""Acts in the log's units. What it remembers of an episode is passed in and out, so one actor serves many callers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_ext.acting.earlier_rows import blank_history, history_of
from ding_ext.acting.environments import EnvSource
from ding_ext.acting.greedy import Greedy
from ding_ext.acting.play import Step, steps_of
from ding_ext.acting.rollout import State
from ding_ext.algorithms.acting import DEFAULT_NOISE, action_count, exploring, masked_values, values_of
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.data.dataset.trained_rows import TrainedRows
from ding_ext.errors import DataError, SettingError
from ding_ext.models.reference import Reference
from ding_ext.settings import Settings
from ding_ext.spec import parts
from ding_ext.spec.actions import DiscreteActions
from ding_ext.spec.inputs import Observation, read, rows_in
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK
from ding_ext.tree import Tree, map_tree, slice_rows


@dataclass(frozen=True)
class Exploration:
    #: A standard deviation, or the chance of a random discrete action. With None, the policy's own distribution.
    noise: float | None = None

    @classmethod
    def in_evaluation(cls, settings: Settings) -> Exploration | None:
        return cls(settings.eval_noise) if settings.eval_mode == "exploration" else None


class Actor:
    """Call it with the policy's dropout off."""

    #: Called only when `trained_on` is read, as for an older run it reads the log again.
    find_trained_on: Callable[[], TrainedRows | None] | None = None

    #: The same for `reference`.
    find_reference: Callable[[], Reference | None] | None = None

    def __init__(
        self,
        algorithm: Algorithm,
        processor: Processor,
        settings: Settings,
        exploration: Exploration | None = None,
        seed: int | None = None,
    ) -> None:
        """A policy that acts from noise draws it by `seed`; with none, from torch's global generator."""
        self.algorithm, self.processor, self.settings = algorithm, processor, settings
        self._adapter, self._exploration = adapter_of(algorithm), exploration
        self._adapter.require_eval_mode()
        self.greedy = Greedy(algorithm, processor)
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)
        #: The discrete actions as the log has them, in the order of their indices; or the labels of a masked part.
        self.labels = list(
            processor.spec.action.mask_labels or range(action_count(algorithm) * processor.actions.discrete)
        )
        #: How many actions of each chunk are played; None for a policy of single actions.
        self.chunk_steps = processor.actions.chunk and (settings.chunk_steps or processor.actions.chunk)

    @property
    def remembers(self) -> bool:
        """Whether it carries more from step to step than `offline.history`, which a log's rows can give."""
        return bool(self.greedy.window or self.greedy.memory or self.chunk_steps or self.processor.frames > 1)

    @cached_property
    def trained_on(self) -> TrainedRows | None:
        """The rows that trained the policy, if they are known."""
        return None if self.find_trained_on is None else self.find_trained_on()

    @cached_property
    def reference(self) -> Reference:
        """What is known of the policy's log: its ranges, and a clone."""
        found = None if self.find_reference is None else self.find_reference()
        return found or Reference.of_scaling(self.processor)

    def act(self, obs: Any, state: State | None, reward: Any = None) -> tuple[Any, State]:
        """Return one step's actions as the log has them. A state of None starts new episodes.

        `obs` is anything that `predict` takes, and `reward` is what the last actions earned.
        """
        state = self.decide(self.observe(obs, state, reward))
        assert state.action is not None
        return self.as_logged(state.action), state

    def play(self, env: EnvSource, seeds: Sequence[int]) -> Iterator[tuple[int, Step]]:
        """The steps of one episode for each seed in that environment, with its index."""
        spec, rescaled = self.processor.spec, self.settings.env_actions == "rescaled"
        return steps_of(self, env, seeds, spec.has_mask_column, rescaled, spec.action.parts)

    def read(self, obs: Any, history: Any = None) -> Observation:
        """Both are as `predict` takes them.

        A prompted policy needs its own past actions too, so it takes no window from the caller.
        """
        window = self.greedy.window if self.greedy.target_return is None else 0
        found = obs if isinstance(obs, Observation) else read(obs, self.processor, self.labels, window)
        if history is None or not self.processor.history:
            return found
        return replace(found, history=history_of(obs, found.obs, history, self.processor, self.labels))

    def as_logged(self, stored: Tensor) -> Any:
        """An array, or a DataFrame of an action's named parts."""
        return self.processor.actions.logged(stored.numpy())

    def observe(self, obs: Any, state: State | None, reward: Any = None, target_return: float | None = None) -> State:
        """Return the state one step on, with this observation added to what the policy remembers."""
        observation, frames, window = self.read(obs), self.processor.frames, self.greedy.window
        obs, earlier = observation.obs, None if state is None else state.obs
        needs_frames = frames > 1 and not observation.axes
        needs_window = window > 0 and len(observation.axes) <= (frames > 1)
        needs_history = self.processor.history and observation.history is None
        if (
            state is not None
            and (needs_frames or needs_window or needs_history)
            and (earlier is None or rows_in(earlier) != rows_in(obs))
        ):
            raise SettingError("A reward continues the episodes of the last call. Start new ones without it.")
        if needs_frames and earlier is None:  # the first frame stands in for those before it, as in training
            obs = map_tree(lambda frame: torch.stack([frame] * frames, 1), obs)
        elif needs_frames:
            obs = _appended(slice_rows(earlier, np.s_[:, -1]) if window else earlier, obs, frames)
        if needs_window:
            obs = _appended(earlier, obs, window)
        now = State(obs, observation.mask, history=self._history(obs, state) if needs_history else observation.history)
        if state is not None:
            now = replace(now, timestep=state.timestep + 1, plan=state.plan, memory=state.next_memory)
        if self.greedy.memory is not None and now.memory is None:
            now = replace(now, memory=self.greedy.memory.initial(rows_in(obs)).cpu())
        if self.greedy.target_return is None:
            return now
        return self._prompted(now, state, reward, self.greedy.target_return if target_return is None else target_return)

    def decide(self, state: State) -> State:
        """Return the state with the action for its present step. A new chunk is chosen when the last is used up."""
        if not self.chunk_steps:
            return self.choose(state)
        place = state.timestep % self.chunk_steps
        plan = state.plan if place and state.plan is not None else self.choose(state).action
        assert plan is not None
        return replace(state, plan=plan, action=plan[:, place])

    @torch.no_grad()
    def choose(self, state: State, noise: Tensor | None = None) -> State:
        """Return the state with the policy's output as its action: a single action, or a whole chunk."""
        adapter, actions = self._adapter, self.processor.actions
        if not state.timestep and not adapter.acts_as_declared and not self.greedy.window:
            adapter.reset_own_eval_mode()
        if noise is None and adapter.noise_size and adapter.acts_as_declared and self._generator is not None:
            noise = torch.randn(rows_in(state.obs), adapter.noise_size, generator=self._generator)
        inputs, memory = self._recalled(state)
        chosen = self.greedy(inputs, further_inputs(state, self.greedy.window, noise))
        log_prob = None if chosen.is_floating_point() else np.zeros(len(chosen), np.float32)
        if self._exploration is not None:
            chosen, log_prob = self._explored(inputs, chosen, state.mask, self._exploration.noise)
        chosen = chosen.cpu()
        action = actions.decode(chosen) if chosen.is_floating_point() else chosen
        return replace(state, action=action, log_prob=log_prob, next_memory=memory)

    @torch.no_grad()
    def values(self, state: State) -> np.ndarray:
        """Return (B, actions) scores in the log's unit, with -inf for those that the mask forbids."""
        adapter, values = self._adapter, None
        if adapter.acts_as_declared and not self.greedy.window:
            values = masked_values(self.algorithm, self._recalled(state)[0], self.greedy.on_device(state.mask))
        if values is None:
            hint = "" if self.greedy.discrete else " For continuous ones, call q_values(obs, actions)."
            raise SettingError(f"{adapter.name} gives no value for each of a set of discrete actions.{hint}")
        return self.in_logs_unit(values).numpy()

    @torch.no_grad()
    def q_values(self, state: State, actions: Any) -> np.ndarray:
        """Return the (B,) values in the log's unit, of actions as the log has them."""
        values = None
        if not self.greedy.window:
            taken = self.greedy.on_device(self._encoded(actions, rows_in(state.obs)))
            values = values_of(self.algorithm, self._recalled(state)[0], taken)
        if values is None:
            raise SettingError(
                f"{self._adapter.name} has no critic that values an action at one observation. "
                "Train one that has. An Algorithm of your own declares q_values."
            )
        return self.in_logs_unit(values).numpy()

    def _recalled(self, state: State) -> tuple[Tree, Tensor | None]:
        return self.greedy.recalled(self.greedy.inputs(state.obs, state.history), state.memory)

    def _history(self, obs: Tree, last: State | None) -> Tree:
        """The last state's history with its own step added, or an empty one."""
        steps = self.processor.history
        if last is None:
            return blank_history(obs, self.processor)
        assert last.action is not None
        if last.action.numel() != last.history["action"][:, 0].numel():
            raise SettingError("Only you know which actions of a chunk were played. Pass them as `history`.")
        step = {"obs": last.obs, "action": last.action.reshape_as(last.history["action"][:, 0])}
        earlier = {name: last.history[name] for name in step}
        return {**_appended(earlier, step, steps), "length": (last.history["length"] + 1).clamp(max=steps)}

    def _encoded(self, actions: Any, rows: int) -> Tensor:
        """From an action or a chunk for each row, as the log has them, to the policy's."""
        space = self.processor.actions
        has_parts = (space.space.by_name or space.space.is_mixed) and not space.chunk
        actions = parts.in_order(space.space, actions) if has_parts else np.asarray(actions)
        if not actions.ndim or len(actions) != rows:
            raise DataError(f"There are {rows} observations, and the actions have shape {list(actions.shape)}.")
        if self.greedy.discrete:
            return DiscreteActions(space.space).from_logged(actions, self.labels)
        if has_parts:
            return space.encode(space.from_logged(actions, self.labels))
        step = list(actions.shape[1:]) if space.shape is None else space.shape
        shape = [rows, space.chunk, *step] if space.chunk else [rows, *step]
        if actions.dtype.kind not in "biuf" or actions.size != math.prod(shape) or not np.isfinite(actions).all():
            raise DataError(f"Actions are finite numbers of shape {shape}, not {actions.dtype} {list(actions.shape)}.")
        return space.encode(torch.tensor(actions.astype(np.float32)).reshape(shape))

    def in_logs_unit(self, values: Tensor) -> Tensor:
        """Log probabilities stay as they are, as cloning scales no rewards."""
        logged = self.processor.spec.objective.logged_value(values.cpu(), self._adapter.gamma)
        learns_values = "reward" in self.algorithm.batch_spec.columns
        return logged / self.settings.reward_scale if learns_values else logged

    def _explored(
        self, inputs: Tree, best: Tensor, mask: Tensor | None, noise: float | None
    ) -> tuple[Tensor, np.ndarray | None]:
        """A step of a chunk, a flow's action and a rounded one have no probability that is known."""
        noise = DEFAULT_NOISE if noise is None and self.greedy.window else noise
        bounded = self.settings.scale_actions is not False
        distribution = exploring(self.algorithm, inputs, best, noise, bounded, self.greedy.on_device(mask))
        drawn = distribution.sample()
        if self.chunk_steps or self._adapter.noise_size or self.processor.spec.action.rounded:
            return drawn, None
        return drawn, (distribution.log_prob(drawn).cpu() - self.processor.actions.log_volume).numpy()

    def _prompted(self, now: State, last: State | None, reward: Any, target_return: float) -> State:
        """Add the return that is still to be earned, and the action of the step before."""
        rows, window = rows_in(now.obs), self.greedy.window
        logged = self.processor.actions.shape
        shape = [action_count(self.algorithm)] if logged is None else logged
        blank = torch.zeros(rows, dtype=torch.int64) if self.greedy.discrete else torch.zeros(rows, *shape)
        if last is None or last.past_action is None or last.return_to_go is None or last.action is None:
            return replace(now, past_action=blank[:, None], return_to_go=torch.full((rows, 1), float(target_return)))
        earned = torch.tensor(np.array(reward), dtype=torch.float32).reshape(-1)
        to_go = last.return_to_go[:, -1] - (earned * self.settings.reward_scale + self.settings.reward_shift)
        taken = _appended(last.past_action[:, :-1], last.action.reshape(blank.shape), window)
        return replace(
            now, past_action=_appended(taken, blank, window), return_to_go=_appended(last.return_to_go, to_go, window)
        )


def further_inputs(state: State, window: int, noise: Tensor | None = None) -> dict[str, Tensor]:
    """What `Greedy` takes besides the observations, in the order of an export's inputs."""
    given = {"past_action": state.past_action, "return_to_go": state.return_to_go}
    if window:
        rows, steps = rows_in(state.obs), rows_in(slice_rows(state.obs, 0))
        if state.return_to_go is not None:
            given["timestep"] = torch.arange(state.timestep + 1 - steps, state.timestep + 1).repeat(rows, 1)
        given["length"] = torch.full((rows,), steps)
    given.update({MASK: state.mask, "noise": noise, "state": state.memory})
    return {name: values for name, values in given.items() if values is not None}


def _appended(earlier: Tree, now: Tree, most: int) -> Tree:
    """(B, steps, ...) with one step more, and no more than the last `most`."""
    if earlier is None:
        return slice_rows(now, np.s_[:, None])
    return map_tree(lambda steps, step: torch.cat([steps, step[:, None]], 1)[:, -most:], earlier, now)
