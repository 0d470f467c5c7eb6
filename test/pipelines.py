"""Small policies, and pipelines that train them in this process."""

import json
from pathlib import Path

import samples
import torch
from ding.framework import OfflineRLContext, task
from ding.policy import BehaviourCloningPolicy
from ding.utils import POLICY_REGISTRY, set_pkg_seed
from torch import nn

import dizoo_examples.awac  # noqa: F401
from ding_ext import OfflineCheckpointer, OfflineEvaluator, OfflineMemoryDataFetcher, OfflineTrainer
from ding_ext.algorithms.registry import entry_named
from ding_ext.configure.build import build, resolve
from ding_ext.settings import merged, nested

#: For a test that compares with the log's own numbers.
UNSCALED = {"offline.normalize_obs": False, "offline.scale_actions": None, "offline.reward_scale": 1}
#: Wide enough for every fast path.
_HEADS = dict(actor_head_hidden_size=64, critic_head_hidden_size=64)
_DT = dict(model=dict(h_dim=64, n_blocks=1, context_len=4), warmup_steps=5)
_SVG = dict(model=dict(hidden_sizes=[64, 64]), learn=dict(cloning_updates=1, rollouts=8, horizon=2, ensemble_updates=5))
#: name: (type, whether its actions are discrete, settings)
POLICIES = {
    "bc": ("bc", False, dict(model=dict(actor_head_hidden_size=64))),
    "discrete_bc": ("bc", True, dict(model=dict(encoder_hidden_size_list=[64, 64]))),
    "td3_bc": ("td3_bc", False, dict(model=_HEADS)),
    "stock_td3_bc": ("td3_bc", False, dict(model=_HEADS, learn=dict(noise=True, target_update_freq=1, grad_clip=1.0))),
    "iql": ("iql", False, dict(model=dict(hidden_sizes=[64, 64]), learn=dict(actor_decay_steps=20))),
    "rebrac": ("rebrac", False, dict(model=dict(hidden_sizes=[64, 64]))),
    "awac": ("awac", False, dict(model=dict(hidden_sizes=[64, 64]))),
    "cql": ("cql", False, dict(model=_HEADS)),
    "lagrange_cql": ("cql", False, dict(model=_HEADS, learn=dict(with_lagrange=True, lagrange_thresh=5.0))),
    "discrete_cql": (
        "discrete_cql",
        True,
        dict(model=dict(encoder_hidden_size_list=[64]), learn=dict(target_update_freq=3)),
    ),
    "discrete_iql": ("discrete_iql", True, dict(model=dict(hidden_sizes=[64, 64]))),
    "linear": ("linear", False, {}),
    "discrete_linear": ("discrete_linear", True, {}),
    "bcq": ("bcq", False, dict(model={name: [64, 64] for name in (*_HEADS, "vae_hidden_dims")})),
    "edac": ("edac", False, dict(model=dict(ensemble_num=3, **_HEADS))),
    "flow_bc": ("flow_bc", False, dict(model=dict(width=64, blocks=1), learn=dict(weight_decay=0))),
    "fql": ("fql", False, dict(model=dict(hidden_sizes=[64, 64]), learn=dict(flow_steps=2))),
    "dt": ("dt", False, _DT),
    "discrete_dt": ("dt", True, _DT),
    "svg": ("svg", False, _SVG),
    "discrete_svg": ("svg", True, _SVG),
    "own": ("own", False, {}),
}


class OwnModel(nn.Module):
    """With what makes state hard to keep: dropout, running statistics, a counter and a branch not always taken."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 2))
        self.rare, self.unused = nn.Linear(3, 2), nn.Linear(1, 1)
        self.calls = 0

    def forward(self, obs):
        self.calls += self.training
        rare = self.rare(obs) if self.training and obs[0, 0] > 0.5 else 0
        return {"action": self.body(obs) + rare + 0.001 * self.calls}


@POLICY_REGISTRY.register("own")
class OwnPolicy(BehaviourCloningPolicy):
    """It adds up two batches' gradients, clips them itself, has a generator of its own and gives no total_loss."""

    config = dict(type="own", continuous=True, loss_type="mse_loss", learn=dict(learning_rate=0.01))

    def _init_learn(self):
        self._optimizer = torch.optim.RMSprop(self._model.parameters(), lr=self._cfg.learn.learning_rate)
        self._schedule = torch.optim.lr_scheduler.StepLR(self._optimizer, 2, 0.9)
        self._noise, self._history = torch.Generator().manual_seed(1), {"batches": 0}

    def _forward_learn(self, data):
        self._model.train()
        data["obs"].add_(0.01 * torch.randn(data["obs"].shape, generator=self._noise))
        loss = (self._model(data["obs"])["action"] - data["action"]).square().mean()
        loss.backward()
        self._history["batches"] += 1
        if self._history["batches"] % 2 == 0:
            nn.utils.clip_grad_norm_(self._model.parameters(), 0.1)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self._schedule.step()
        return {"cloning_loss": loss}

    def _forward_eval(self, data):
        actions = self._model(torch.stack(list(data.values())))["action"]
        return {key: {"action": action} for key, action in zip(data, actions, strict=True)}


def set_up(name, settings=None, data=None, seed=0):
    """(cfg, policy, training data, held-out data). `settings` has dotted keys."""
    kind, discrete, own = POLICIES[name]
    data = samples.dataset(discrete=discrete) if data is None else data
    batch_size = {"batch_size": 16} if kind == "dt" else {"learn": {"batch_size": 16}}
    given = merged(
        {"exp_name": "run", "seed": seed, "policy": merged({"type": kind}, own, batch_size)},
        *(nested(key, value) for key, value in (settings or {}).items()),
    )
    entry = entry_named(kind)
    cfg = resolve(given, "ours", {}, entry, data)
    set_pkg_seed(seed, use_cuda=False)
    return cfg, build(entry, cfg, OwnModel() if kind == "own" else None), *data.split(0.25)


def run(steps, make_middleware):
    """The last step's ctx."""
    with task.start(ctx=OfflineRLContext()):
        for middleware in make_middleware():
            task.use(middleware)
        task.run(max_step=steps)
        return task.ctx


def train(name, steps, settings=None, *, evaluate=True, save=False, then=None, **options):
    """The policy and the last ctx. `then` is one more middleware."""
    cfg, policy, training, held_out = set_up(name, settings, **options)

    def middleware():
        yield from (OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy))
        yield from [OfflineEvaluator(cfg, policy, held_out)] if evaluate else []
        yield from [OfflineCheckpointer(cfg, policy)] if save else []
        yield from [then] if then else []

    return policy, run(steps, middleware)


def weights(policy):
    return {name: value.clone() for name, value in policy._model.state_dict().items()}


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def saved(folder, name="final"):
    return torch.load(Path(folder) / "ckpt" / f"{name}.pth.tar", weights_only=True)


def metrics(folder, section=""):
    records = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return [record for record in records if any(key.startswith(section) for key in record)]


def crash_at(train_iter):
    def crash(ctx):
        if ctx.train_iter == train_iter:
            raise ZeroDivisionError("on purpose")

    return crash
