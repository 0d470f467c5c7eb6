"""What is changed during a run is resumed exactly, or refused by name."""

import copy
import signal
import warnings

import pipelines
import pytest
import samples
import torch
from ding.framework import OfflineRLContext, task
from pipelines import assert_same_bits, crash_at, weights
from torch import nn

import ding_ext
from ding_ext import OfflineCheckpointer, OfflineError, OfflineMemoryDataFetcher, OfflineTrainer
from ding_ext.algorithms.settings import put
from ding_ext.errors import OfflineWarning

CHANGES = {
    "freeze": lambda self: self.model[0].requires_grad_(False),
    "freeze a tensor": lambda self: self.gain.requires_grad_(False),
    "eval mode": lambda self: self.model[1].eval(),
    "dropout": lambda self: setattr(self.model[2], "p", 0.5),
    "group": lambda self: self.optimizer.add_param_group({"params": self.model[1].parameters()}),
    "optimiser": lambda self: setattr(self, "optimizer", torch.optim.SGD(self.trained(), 0.01)),
    "scheduler": lambda self: setattr(self, "decay", torch.optim.lr_scheduler.StepLR(self.optimizer, 2)),
    "network": lambda self: setattr(self, "teacher", copy.deepcopy(self.model)),
    "nothing": lambda self: None,
}


@ding_ext.register_algorithm("staged")
class Staged(ding_ext.Algorithm):
    settings = {
        "change": ding_ext.Algorithm.Setting("nothing", "what happens after two updates"),
        "learn.rate": ding_ext.Algorithm.Setting(0.01, "the learning rate"),
    }

    @staticmethod
    def networks(obs_shape, action_shape):
        return nn.Sequential(nn.Linear(obs_shape, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, action_shape))

    def trained(self):
        return [*self.model[0].parameters(), *self.model[3].parameters(), self.gain]

    def set_up(self):
        self.gain = nn.Parameter(torch.ones(()))
        self.optimizer = torch.optim.Adam(self.trained(), self.cfg.learn.rate)

    def schedule(self):
        if self.updates == 2:
            CHANGES[self.cfg.change](self)

    def losses(self, batch):
        return {"total_loss": self.mean((self.act(batch["obs"]) - batch["action"]).square(), batch)}

    def update(self, batch):
        losses = self.losses(batch)
        self.step(self.optimizer, losses["total_loss"])
        return losses

    def act(self, obs):
        return (self.gain * self.model(obs)).tanh()


def script(runs, out="run", meddle=None, crash=None, **settings):
    """The rate is halved after each `task.run`. Return it, and the weights."""
    log = samples.dataset()
    cfg, policy = ding_ext.make_policy("staged", log, batch_size=8, exp_name=out, checkpoint_every=2, **settings)
    with task.start(ctx=OfflineRLContext()):
        task.use(OfflineMemoryDataFetcher(cfg, log))
        task.use(OfflineTrainer(cfg, policy))
        task.use(lambda ctx: meddle(cfg, ctx.train_iter) if meddle else None)
        task.use(crash_at(crash))
        task.use(OfflineCheckpointer(cfg, policy))
        for steps in runs:
            task.run(max_step=steps)
            cfg.policy.learn.rate /= 2
    return cfg.policy.learn.rate, weights(policy)


@pytest.mark.parametrize("given", [{}, {"rate": 0.01}])
@pytest.mark.parametrize("crashes", [(3, 7), (5, 9), (11,)])
def test_assignments_in_a_step_and_between_runs_count_once(crashes, given):
    def meddle(cfg, updates):
        if updates in (2, 4, 6):
            cfg.policy.learn.rate /= 2

    expected = script([4, 4, 4], "undisturbed", meddle, **given)
    assert expected[0] == 0.01 / 2**6
    for index, crash in enumerate(crashes):
        with pytest.raises(ZeroDivisionError):
            script([4, 4, 4], "run", meddle, crash, resume=index > 0, **given)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", OfflineWarning)
        assert_same_bits(script([4, 4, 4], "run", meddle, resume=True, **given), expected)
    assert not [each for each in said if "already" in str(each.message)]


def test_ctrl_c_in_the_last_step_stops_the_next_run():
    with pytest.raises(OfflineError, match="SIGINT after update 5"):
        script([4, 4], meddle=lambda _, updates: signal.raise_signal(signal.SIGINT) if updates == 4 else None)
    assert_same_bits(script([4, 4], resume=True), script([4, 4], "undisturbed"))


@pytest.mark.parametrize("change", ["freeze", "freeze a tensor", "eval mode", "dropout"])
def test_a_layers_options_are_resumed(change):
    script([4], change=change)
    assert_same_bits(script([7], change=change, resume=True), script([7], "undisturbed", change=change))


@pytest.mark.parametrize("change", ["group", "optimiser", "scheduler", "network"])
def test_what_was_made_after_set_up_is_named_on_resuming(change):
    _, trained = script([4], change=change)
    with pytest.raises(OfflineError, match=r"(optimizer|decay|teacher).*make every network.*in set_up"):
        script([7], change=change, resume=True)
    if change != "network":
        assert_same_bits(weights(ding_ext.load_policy("run").actor.algorithm.policy), trained)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("offline.reward_scale", 5.0, "offline.reward_scale cannot change during a run"),
        ("offline.reward_scal", 5.0, "no setting offline.reward_scal.*reward_scale"),
        ("policy.expectile", 0.9, "policy.expectile was assigned.*policy.learn.expectile"),
        ("policy.learn.expectil", "step 0:0.9", "policy.learn.expectil was assigned.*policy.learn.expectile"),
    ],
)
def test_an_assignment_that_nothing_would_read_is_refused(name, value, message):
    cfg, policy, log, _ = pipelines.set_up("iql")
    allowed = lambda _: put(cfg, "policy.eval.mine", 1) or put(cfg, "offline.log_every", 100)  # noqa: E731
    wrong = lambda ctx: put(cfg, name, value) if ctx.train_iter == 2 else None  # noqa: E731
    with pytest.raises(OfflineError, match=message):
        pipelines.run(2, lambda: [OfflineMemoryDataFetcher(cfg, log), OfflineTrainer(cfg, policy), allowed, wrong])


def test_the_mean_finds_the_rows():
    algorithm = ding_ext.make_policy("staged", samples.dataset())[1]._algorithm
    values, batch = torch.tensor([[1.0, 2, 3], [4, 5, 6]]), {"weight": torch.tensor([1.0, 0, 2])}
    for each in (values, values.T, values[..., None]):
        assert algorithm.mean(each, batch).item() == pytest.approx((1 + 6 + 4 + 12) / 6)
    for shape in ((2, 4), (2, 3, 3)):
        with pytest.raises(OfflineError, match="with the rows first"):
            algorithm.mean(torch.ones(shape), batch)
