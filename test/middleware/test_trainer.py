import pipelines
import pytest
import samples
import torch
from ding.framework import OfflineRLContext, task

from ding_ext import OfflineError, OfflineMemoryDataFetcher, OfflineTrainer, make_policy


def test_outputs_are_plain_and_total_loss_is_not_needed():
    assert type(pipelines.train("own", 2)[1].train_output["cloning_loss"]) is float
    assert not any(torch.is_tensor(value) for value in pipelines.train("bcq", 1)[1].train_output.values())


def test_a_loss_that_is_not_finite_stops_training_before_it_is_saved():
    settings = {"policy.learn.learning_rate_critic": 1e30, "offline.checkpoint_every": 1}
    with pytest.raises(OfflineError, match=r"loss is (inf|nan) at update 2.*learning rate"):
        pipelines.train("td3_bc", 9, settings, save=True)
    assert pipelines.saved("run", "iteration_1")["ding_ext"]["train_iter"] == 1


def test_it_waits_for_data():
    cfg, policy, _, _ = pipelines.set_up("bc")
    assert pipelines.run(3, lambda: [OfflineTrainer(cfg, policy)]).train_iter == 0


def test_td3_bc_clones_one_dimensional_actions_row_by_row_from_any_fetcher():
    cfg, policy, training, _ = pipelines.set_up(
        "td3_bc", {"policy.learn.alpha": 0, "policy.learn.actor_update_freq": 1}, samples.dataset(action_size=1)
    )
    batch = training[:8]
    expected = (policy._model.compute_actor(batch["obs"])["action"] - batch["action"][:, 0]).square().mean().item()
    ctx = OfflineRLContext(train_data=[training[row] for row in range(8)])
    OfflineTrainer(cfg, policy)(ctx)
    assert ctx.train_output["actor_loss"] == pytest.approx(expected)


def test_a_policy_for_the_other_kind_of_action_is_refused():
    cfg, policy, _, _ = pipelines.set_up("discrete_cql")
    with pytest.raises(OfflineError, match=r"set up for discrete actions, but the data's are continuous"):
        OfflineTrainer(cfg, policy)(OfflineRLContext(train_data=samples.dataset()[:4]))
    with pytest.raises(OfflineError, match="not a Linear"):
        OfflineTrainer(cfg, torch.nn.Linear(1, 1))


@pytest.mark.parametrize("outside", [{0}, {1}, {0, 1}], ids=["fetcher", "trainer", "both"])
def test_middleware_that_is_built_before_the_task_trains_alike(outside):
    data = samples.dataset()
    (cfg, policy), (same_cfg, inside) = (make_policy("bc", data, batch_size=16) for _ in range(2))
    pipelines.run(3, lambda: [OfflineMemoryDataFetcher(same_cfg, data), OfflineTrainer(same_cfg, inside)])
    makers = [lambda: OfflineMemoryDataFetcher(cfg, data), lambda: OfflineTrainer(cfg, policy)]
    early = {place: makers[place]() for place in outside}
    with task.start(ctx=OfflineRLContext()):
        for place, make in enumerate(makers):
            task.use(early.get(place) or make())
        task.run(max_step=3)
    pipelines.assert_same_bits(pipelines.weights(policy), pipelines.weights(inside))


def test_a_fetcher_that_joins_late_is_refused_and_not_scaled_twice():
    data, ctx = samples.dataset(), OfflineRLContext()
    cfg, policy = make_policy("bc", data, batch_size=16)
    with pytest.raises(OfflineError, match="scaled twice"):
        pipelines.run(1, lambda: [lambda ctx: OfflineMemoryDataFetcher(cfg, data)(ctx), OfflineTrainer(cfg, policy)])
    trainer = OfflineTrainer(cfg, policy)
    with pytest.raises(OfflineError, match="scaled twice"):
        for middleware in (trainer, OfflineMemoryDataFetcher(cfg, data), trainer):
            middleware(ctx)


def test_a_fetcher_and_a_trainer_called_by_hand_train_as_in_a_task():
    data = samples.dataset()
    (cfg, policy), (same_cfg, in_task) = (make_policy("bc", data, batch_size=16) for _ in range(2))
    pipelines.run(3, lambda: [OfflineMemoryDataFetcher(same_cfg, data), OfflineTrainer(same_cfg, in_task)])
    ctx = OfflineRLContext()
    for middleware in [OfflineMemoryDataFetcher(cfg, data), OfflineTrainer(cfg, policy)] * 3:
        middleware(ctx)
    pipelines.assert_same_bits(pipelines.weights(policy), pipelines.weights(in_task))
