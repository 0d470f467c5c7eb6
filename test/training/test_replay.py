"""A replayed update follows whatever the user changes between updates."""

import pipelines
import pytest
import samples
from pipelines import assert_same_bits, weights

import ding_ext
from ding_ext.training.speed import replay


def with_and_without_replay(train, monkeypatch):
    replayed = train()
    monkeypatch.setattr(replay, "_all_ask", lambda _: False)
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


@pytest.mark.sampled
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
