"""A replayed update follows whatever the user changes, and one that cannot be replayed is run as it is."""

import random

import numpy as np
import pipelines
import pytest
import samples
import torch
from pipelines import assert_same_bits, weights

import ding_ext
from ding_ext.training.speed import replay
from dizoo_examples.awac import AWAC


def with_and_without_replay(train, monkeypatch):
    replayed = train()
    monkeypatch.setattr(replay, "_foreign_code", lambda _: "the test says so")
    assert_same_bits(replayed, train())
    return replayed


def freeze(policy):
    policy._model.actor[1][0].weight.requires_grad = False


def rebind(policy):
    weight = policy._model.critic[1][0][0].weight
    weight.data = 0.5 * weight.data


CHANGES = {
    "an attribute": lambda policy: setattr(policy, "_alpha", 50.0),
    "a value in a dict": lambda policy: policy.noise_range.update(max=0.0),
    "a setting": lambda policy: policy._cfg.learn.update(target_update_freq=3),
    "a rate": lambda policy: policy._optimizer_actor.param_groups[0].update(lr=0.1),
    "a frozen layer": freeze,
    "new storage": rebind,
    "a gradient's hook": lambda policy: policy._model.actor[1][0].weight.register_hook(lambda grad: 0 * grad),
    "a hook": lambda policy: policy._model.actor[1][0].register_forward_hook(lambda _, __, output: 2 * output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_updates_is_followed(change, monkeypatch):
    def train(at=5):
        cfg, policy, training, _ = pipelines.set_up("td3_bc")
        parts = [(ding_ext.OfflineMemoryDataFetcher, training), (ding_ext.OfflineTrainer, policy)]
        meddle = lambda ctx: ctx.train_iter == at and CHANGES[change](policy)  # noqa: E731
        pipelines.run(12, lambda: [*(kind(cfg, given) for kind, given in parts), meddle])
        return weights(policy)

    changed, unchanged = with_and_without_replay(train, monkeypatch), train(at=None)
    assert any(not changed[name].equal(unchanged[name]) for name in changed)


def test_batches_of_many_shapes(monkeypatch):
    def train():
        cfg, policy, _, _ = pipelines.set_up("td3_bc")
        batches = samples.episodes_of(samples.steps([*range(2, 14)]))
        pipelines.run(40, lambda: [ding_ext.OfflineStreamFetcher(cfg, batches), ding_ext.OfflineTrainer(cfg, policy)])
        return weights(policy)

    assert all(each.isfinite().all() for each in with_and_without_replay(train, monkeypatch).values())


def count_calls(algorithm, batch):
    algorithm.calls += 1
    return algorithm.calls


#: What multiplies a user's loss, and why that cannot be replayed.
FACTORS = {
    "item": (lambda _, batch: batch["reward"].abs().mean().item(), "reads a tensor's values"),
    "tolist": (lambda _, batch: abs(batch["reward"].tolist()[0]), "reads a tensor's values"),
    "mask": (lambda _, batch: batch["reward"][batch["reward"] > 0].sum(), "into a shape"),
    "count": (lambda algorithm, _: 1 + algorithm.updates, "reads self.updates"),
    "state": (count_calls, "sets an attribute"),
    "python": (lambda *_: random.random(), "not torch's"),
    "numpy": (lambda *_: np.random.rand(), "not torch's"),
    "schedule": (lambda algorithm, _: algorithm.scheduled, "before every update"),
    "every": (lambda algorithm, _: 9 if algorithm.every(3) else 1 + algorithm.every(2), None),
    "own step": (lambda *_: 1, "use self.step"),
    "fresh": (lambda _, batch: torch.tensor(1.0).add_(batch["reward"].abs().mean()), None),
    "tensor": (lambda algorithm, _: algorithm.rising, None),
}


@ding_ext.register_algorithm("scaled_awac")
class ScaledAWAC(AWAC):
    settings = {**AWAC.settings, "factor": ding_ext.Algorithm.Setting("item", "which", kind=tuple(FACTORS))}

    def set_up(self):
        super().set_up()
        self.target_critics.eval()
        self.calls, self.rising = 0, torch.ones(())

    def schedule(self):
        self.rising.fill_(1 + self.updates**2)
        if self.cfg.factor == "schedule":
            self.scheduled = 1.5**self.updates

    def update(self, batch):
        if self.cfg.factor != "own step":
            return super().update(batch)
        assert not self.target_critics.training
        self.optimizer.zero_grad()
        (losses := self.losses(batch))["total_loss"].backward()
        self.optimizer.step()
        return losses

    def losses(self, batch):
        return {"total_loss": FACTORS[self.cfg.factor][0](self, batch) * super().losses(batch)["total_loss"]}


@pytest.mark.parametrize("factor", FACTORS)
def test_a_users_update_gives_the_same_bits_and_hears_why_it_is_slower(factor, monkeypatch, recwarn):
    monkeypatch.setitem(pipelines.POLICIES, "scaled", ("scaled_awac", False, dict(model=dict(hidden_sizes=[8]))))
    with_and_without_replay(
        lambda: weights(pipelines.train("scaled", 14, {"policy.factor": factor}, evaluate=False)[0]), monkeypatch
    )
    heard, reason = [str(each.message) for each in recwarn if "replayed" in str(each.message)], FACTORS[factor][1]
    assert not heard if reason is None else len(heard) == 1 and reason in heard[0]
