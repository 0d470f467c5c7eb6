"""What the rest of ding_ext asks of an algorithm, beyond what its author declares."""

import math

import numpy as np
import pipelines
import pytest
import samples
import torch
from ding.policy import Policy
from torch import nn

import ding_ext
from ding_ext import Algorithm
from ding_ext.algorithms import registry
from ding_ext.algorithms.adapter import adapter_of, redirect_eval_mode
from ding_ext.algorithms.registry import algorithm_of
from ding_ext.training.state import capture


def adapter_for(policy):
    return adapter_of(algorithm_of(policy))


@pytest.mark.parametrize(("name", "declared"), [("td3_bc", True), ("rebrac", True), ("own", False)])
def test_an_installed_eval_mode_changes_one_policy_and_none_of_its_state(name, declared):
    policy, other = (pipelines.set_up(name)[1] for _ in range(2))
    adapter = adapter_for(policy)
    rows = {7: torch.ones(3), 9: torch.zeros(3)}
    policy._model.eval()
    before = policy.eval_mode.forward(rows)[7]["action"]
    stored = capture(policy)["objects"].keys()

    class Scaled:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, data):
            own = adapter.own_eval_forward(data)
            return {row: {"action": self.factor * each["action"]} for row, each in own.items()}

    redirect_eval_mode(policy)
    taken_early = policy.eval_mode
    assert taken_early.forward(rows)[7]["action"].equal(before)
    adapter.install_eval_mode(Scaled(5), adapter.reset_own_eval_mode)
    adapter.install_eval_mode(Scaled(2), adapter.reset_own_eval_mode)
    assert taken_early.forward(rows)[7]["action"].equal(2 * before)
    assert other.eval_mode.forward.__self__ is other
    assert adapter_for(policy).acts_as_declared is declared
    assert capture(policy)["objects"].keys() == stored


@pytest.mark.parametrize("name", ["dt", "discrete_dt"])
def test_decision_transformer_acts_at_the_last_real_step_of_each_window(name):
    cfg, policy, *_ = pipelines.set_up(name, {"policy.rtg_target": 7.0, "policy.rtg_scale": 4.0})
    adapter, model = adapter_for(policy), policy._model.eval()
    action = torch.randint(2, (3, 4)) if name == "discrete_dt" else torch.rand(3, 4, 2)
    steps = dict(timestep=torch.arange(4).repeat(3, 1), obs=torch.randn(3, 4, 3), action=action)
    steps["return_to_go"] = torch.randn(3, 4)
    lengths = [1, 4, 2]
    found = adapter.act_on_windows({**steps, "length": torch.tensor(lengths)})
    for row, length in enumerate(lengths):
        timestep, obs, taken, to_go = (each[[row], :length] for each in steps.values())
        torch.testing.assert_close(found[row], model(timestep, obs, taken, to_go[..., None] / 4)[1][0, -1])
    assert (adapter.window, adapter.target_return) == (cfg.policy.model.context_len, 7.0)


def windowed(request, act, discrete=False):
    """The adapter of an algorithm with windows of three steps, whose `act` is that function of the observations."""
    members = dict(actions="both", batch_spec=Algorithm.BatchSpec(window=3), losses=None, update=None)
    members.update(networks=staticmethod(lambda obs_shape, action_shape: nn.Linear(1, 1)), act=staticmethod(act))
    ding_ext.register_algorithm(request.node.name)(type("Windowed", (Algorithm,), members))
    request.addfinalizer(lambda: registry._by_name.pop(request.node.name))
    columns = samples.steps(discrete=discrete)
    if discrete:
        columns["action"] = np.arange(len(columns["action"])) % 3
    return adapter_for(ding_ext.make_policy(request.node.name, ding_ext.OfflineDataset.from_arrays(**columns))[1])


#: Two episodes, of one real step and of three. Each observation is its number three times.
STEPS = {"obs": torch.tensor([[1.0, 99, 99], [1, 2, 4]])[..., None].repeat(1, 1, 3), "length": torch.tensor([1, 3])}


@pytest.mark.parametrize(
    ("act", "expected"),
    [
        (lambda obs: obs.flatten(1)[:, [0, 8]], [[1, 1], [1, 4]]),
        (lambda obs: obs.cumsum(1)[..., :2], [[1, 1], [7, 7]]),
    ],
    ids=["one action for a window", "one for each step"],
)
def test_a_users_algorithm_that_trains_on_windows_acts_on_them(request, act, expected):
    adapter = windowed(request, act)
    assert (adapter.window, adapter.target_return) == (3, None)
    assert adapter.act_on_windows(STEPS).tolist() == expected


def test_its_discrete_actions_on_windows_come_as_scores(request):
    adapter = windowed(request, lambda obs: obs.cumsum(1)[..., 0].long() // 3 % 3, discrete=True)
    assert adapter.act_on_windows(STEPS).tolist() == [[1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    "act", [lambda obs: obs.argmax(1), lambda obs: obs.mm(torch.eye(3)).argmax(-1)], ids=["wrong axis", "fails"]
)
def test_one_whose_act_takes_single_observations_is_given_those(request, act):
    assert windowed(request, act, discrete=True).window == 0


def test_a_bcq_subclass_sees_the_models_usual_shapes_in_its_own_code():
    _, policy, training, _ = pipelines.set_up("bcq")

    class Curious(type(policy)):
        def _forward_learn(self, data):
            inputs = {"obs": data["obs"], "action": data["action"]}
            values = self._learn_model.forward(inputs, mode="compute_critic")["q_value"]
            means = self._model.forward(inputs, mode="compute_vae")["mu"]
            return {**super()._forward_learn(data), "shapes": (values[0].shape, means.shape)}

    policy.__class__ = Curious
    adapter = adapter_for(policy)
    assert adapter.stock_update(adapter.stock_batch(training[:16]))["shapes"] == ((16,), (16, 4))
    assert type(policy) is Curious


def test_a_policy_that_no_algorithm_describes_keeps_the_processor_that_it_was_given():
    methods = dict.fromkeys(Policy.__abstractmethods__, lambda *_: None)
    policy = object.__new__(type("Plain", (Policy,), methods))
    policy._algorithm = "the user's own"
    adapter_for(policy).processor = processor = object()
    assert adapter_for(policy.learn_mode).processor is processor
    assert policy._algorithm == "the user's own"


@pytest.mark.parametrize(
    ("setting", "accepted", "refused"),
    [
        (Algorithm.Setting(1, "", at_least=1), [1, 1e3, np.int64(2)], [0, 1.5, True, "1", None, math.inf]),
        (Algorithm.Setting(0.5, "", above=0, below=1), [0.1, np.float32(0.9)], [0, 1, "0.5", math.nan]),
        (Algorithm.Setting(None, "", kind=float), [None, -3, math.inf], [math.nan, False]),
        (Algorithm.Setting(True, ""), [False, 0, 1], [2, "true"]),
        (Algorithm.Setting("a", "", kind=("a", "b"), optional=True), ["b", None], ["c", ["a"]]),
        (Algorithm.Setting([8, 8], ""), [[1], (2, 3), []], [[0], [1.5], 8, {8}]),
        (Algorithm.Setting((0.5, 0.9), ""), [[0.0, 1.0]], [0.5, "ab"]),
    ],
)
def test_what_a_setting_accepts(setting, accepted, refused):
    assert [value for value in (*accepted, *refused) if setting.accepts(value)] == accepted
