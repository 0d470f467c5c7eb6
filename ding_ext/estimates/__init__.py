"""Off-policy estimates of a policy's return. docs/evaluation.md says how far to trust them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ding_ext.algorithms.acting import action_count, acts_on_history, can_act, exploring, greedy
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.distributions import Discrete
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import action_range
from ding_ext.data.dataset.views import View
from ding_ext.errors import SettingError
from ding_ext.estimates.estimators import Estimators
from ding_ext.estimates.objective import Objective, logged_returns
from ding_ext.estimates.results import Estimate, bootstrap_mean
from ding_ext.estimates.transitions import MOST_PROBABILITIES, Target, bounded, greedy_choice, transitions_of
from ding_ext.models.fitting import Advance
from ding_ext.settings import Settings
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import NO_REWARDS, from_json
from ding_ext.training.randomness import seeded
from ding_ext.tree import Tree, map_tree

__all__ = ["Estimate", "estimate", "estimators_of", "logged_return", "why_no_estimates"]
#: Actions drawn at each state from a continuous policy that explores.
_DRAWS = 4


def why_no_estimates(algorithm: Algorithm, data: object, settings: Settings) -> str | None:
    if not isinstance(data, OfflineDataset):
        return "Estimates need whole episodes, as an OfflineDataset has them."
    if not data.log.spec.objective.rewarded:
        return f"With no rewards to go by, the policy cannot be judged. {NO_REWARDS.partition('. ')[2]}"
    if settings.action_chunk:
        return "The policy plays chunks of actions, which only learned models can play out."
    if acts_on_history(algorithm):
        return f"{adapter_of(algorithm).name} acts on a history, which only learned models can play out."
    if not can_act(algorithm):
        return "The policy cannot act. Build it with enable_field=['learn', 'eval']."
    action, spec = data.log.columns["action"], algorithm.cfg.get("schema")
    several = action.dtype.kind != "f" and action.shape[1:] and not (spec and from_json(spec).action.choices)
    return "The estimators take one discrete action a step." if several else None


def estimate(
    names: Sequence[str],
    algorithm: Algorithm,
    data: OfflineDataset,
    fit_on: OfflineDataset | None,
    processor: Processor,
    settings: Settings,
    gamma: float,
    seed: int,
    advance: Advance = lambda: None,
) -> dict[str, Estimate]:
    """The named estimates with no horizon, as training asks for them. Turn the policy's dropout off first."""
    if (reason := why_no_estimates(algorithm, data, settings)) is not None:
        return dict.fromkeys(names, Estimate(warnings=[reason]))
    estimators = estimators_of(algorithm, data, fit_on, processor, settings, gamma, seed, advance)
    return {name: estimators.estimate(name) for name in names}


def estimators_of(
    algorithm: Algorithm,
    data: OfflineDataset,
    fit_on: OfflineDataset | None,
    processor: Processor,
    settings: Settings,
    gamma: float,
    seed: int,
    advance: Advance,
    horizon: int | None = None,
) -> Estimators:
    """Estimators of the algorithm's return over `data`, whose models are fitted on `fit_on` or else on `data`."""
    view = View(frames=max(processor.frames, data.view.frames))
    spec = processor.spec if processor.has_spec else None
    parts = [bounded(replace(each.recoded(spec), view=view), seed) for each in (data, fit_on) if each is not None]
    count = max(action_count(algorithm), *(int(action_range(each)[1].max()) + 1 for each in parts))
    with seeded(seed, algorithm.device):
        found = transitions_of(parts, processor, _target(algorithm, processor, settings, count), advance)
    return Estimators(found[0], found[-1], gamma, settings.fqe_steps, seed, advance, algorithm.device, horizon)


def _target(algorithm: Algorithm, processor: Processor, settings: Settings, count: int) -> Target:
    device = algorithm.device

    def target(obs: Tree, mask: Tensor | None, logged: Tensor) -> tuple[Tensor, Tensor | None]:
        obs = map_tree(lambda values: values.to(device), processor(obs))
        mask = None if mask is None else mask.to(device)
        if (actions := greedy(algorithm, obs, mask)) is None:
            raise SettingError(
                f"The eval mode of {adapter_of(algorithm).name} gives no 'action' to estimate the return of."
            )
        actions, logged = actions.reshape(logged.shape), logged.to(device)
        if settings.eval_mode != "exploration":
            return greedy_choice(actions.cpu(), logged.cpu())
        if adapter_of(algorithm).noise_size:
            raise SettingError(
                f"{adapter_of(algorithm).name} draws its actions anyway. Estimate it with offline.eval_mode=inference."
            )
        choice = exploring(algorithm, obs, actions, settings.eval_noise, settings.scale_actions is not False, mask)
        if isinstance(choice, Discrete):
            choice = Discrete(torch.nn.functional.pad(choice.probabilities, (0, count - choice.probabilities.shape[1])))
            if count <= MOST_PROBABILITIES:
                return choice.probabilities.cpu(), choice.log_prob(logged).cpu()
        return torch.stack([choice.sample() for _ in range(_DRAWS)], 1).cpu(), choice.log_prob(logged).cpu()

    return target


def logged_return(data: OfflineDataset, objective: Objective, seed: int) -> Estimate:
    """What the log's own episodes earned."""
    returns = logged_returns(data, objective)
    if len(returns) == 1:  # resampling it would give an interval of no width
        return Estimate(float(returns[0]))
    return bootstrap_mean(torch.from_numpy(returns), seed)
