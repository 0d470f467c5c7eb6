"""Off-policy estimates of a policy's return. docs/reference/estimates.md says how far to trust them."""

from dataclasses import replace

import torch
from torch import Tensor

from ding_ext.acting.actor import Actor
from ding_ext.algorithms.acting import action_count, exploring
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.distributions import Discrete
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import action_range
from ding_ext.data.dataset.views import View
from ding_ext.errors import SettingError
from ding_ext.estimates.estimators import Estimators
from ding_ext.estimates.transitions import MOST_PROBABILITIES, Target, bounded, greedy_choice, transitions_of
from ding_ext.models.fitting import Advance
from ding_ext.settings import Settings
from ding_ext.spec.spec import MASK, NO_REWARDS, from_json
from ding_ext.training.randomness import seeded
from ding_ext.tree import Tree

#: Actions drawn at each state from a continuous policy that explores.
_DRAWS = 4


def why_no_estimates(algorithm: Algorithm, data: object, settings: Settings) -> str | None:
    if not isinstance(data, OfflineDataset):
        return "Estimates need whole episodes, as an OfflineDataset has them."
    if not data.log.spec.objective.rewarded:
        return f"With no rewards to go by, the policy cannot be judged. {NO_REWARDS.partition('. ')[2]}"
    if settings.action_chunk:
        return "The policy plays chunks of actions, which only learned models can play out."
    if adapter_of(algorithm).window or adapter_of(algorithm).memory:
        return f"{adapter_of(algorithm).name} acts on a history, which only learned models can play out."
    if not adapter_of(algorithm).can_act:
        return "The policy cannot act. Build it with enable_field=['learn', 'eval']."
    action, spec = data.log.columns["action"], algorithm.cfg.get("schema")
    space = (from_json(spec) if spec else data.log.spec).action
    several = action.dtype.kind != "f" and action.shape[1:] and not (space.choices or space.is_mixed)
    return "The estimators take one discrete action a step." if several else None


def estimators_of(
    actor: Actor, data: OfflineDataset, fit_on: OfflineDataset | None, gamma: float, seed: int, advance: Advance
) -> Estimators:
    """Estimators of the actor's return over `data`, whose models are fitted on `fit_on` or else on `data`."""
    algorithm, processor = actor.algorithm, actor.processor
    view = View(frames=max(processor.frames, data.view.frames), history=processor.history)
    spec = processor.spec if processor.has_spec else None
    parts = [bounded(replace(each.recoded(spec), view=view), seed) for each in (data, fit_on) if each is not None]
    count = max(action_count(algorithm), *(int(action_range(each)[1].max()) + 1 for each in parts))
    with seeded(seed, algorithm.device):
        found = transitions_of(parts, processor, _target(actor, count), advance)
    return Estimators(found[0], found[-1], gamma, actor.settings.fqe_steps, seed, advance, algorithm.device)


def _target(actor: Actor, count: int) -> Target:
    algorithm, settings, adapter = actor.algorithm, actor.settings, adapter_of(actor.algorithm)

    def target(obs: Tree, history: Tree, mask: Tensor | None, logged: Tensor) -> tuple[Tensor, Tensor | None]:
        obs = actor.greedy.inputs(obs, history)
        actions = actor.greedy(obs, {} if mask is None else {MASK: mask}).reshape(logged.shape)
        if settings.eval_mode != "exploration":
            return greedy_choice(actions.cpu(), logged)
        if adapter.noise_size:
            raise SettingError(
                f"{adapter.name} draws its actions anyway. Estimate it with offline.eval_mode=inference."
            )
        mask, logged = map(actor.greedy.on_device, (mask, logged))
        choice = exploring(algorithm, obs, actions, settings.eval_noise, settings.scale_actions is not False, mask)
        if isinstance(choice, Discrete):
            choice = Discrete(torch.nn.functional.pad(choice.probabilities, (0, count - choice.probabilities.shape[1])))
            if count <= MOST_PROBABILITIES:
                return choice.probabilities.cpu(), choice.log_prob(logged).cpu()
        return torch.stack([choice.sample() for _ in range(_DRAWS)], 1).cpu(), choice.log_prob(logged).cpu()

    return target
