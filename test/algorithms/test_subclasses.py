"""A subclass runs what it overrides, and keeps all else of its parent's."""

import numpy as np
import pipelines
import pytest
import samples
import torch
from commands import refuse, succeed
from ding.config import compile_config
from ding.model.template.decision_transformer import DecisionTransformer
from ding.policy import DTPolicy
from ding.utils import POLICY_REGISTRY
from easydict import EasyDict

import ding_ext

OBS = samples.steps([9], seed=1)["obs"]


def passing_through(parent):
    class Passing(parent):
        config = {}

        def _forward_learn(self, data):
            return {**super()._forward_learn(data), "mine": 1.0}

    return Passing


def train(name, out, subclass=lambda parent: parent):
    cfg, policy, training, held_out = pipelines.set_up(name, {"exp_name": out, "offline.scale_actions": None})
    policy.__class__ = subclass(type(policy))
    parts = [(ding_ext.OfflineMemoryDataFetcher, training), (ding_ext.OfflineTrainer, policy)]
    parts += [(ding_ext.OfflineEvaluator, policy, held_out), (ding_ext.OfflineCheckpointer, policy)]
    return policy, pipelines.run(6, lambda: [kind(cfg, *given) for kind, *given in parts])


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in pipelines.POLICIES if name != "own"])
def test_one_that_only_calls_super_is_as_its_parent(name):
    (parent, expected), (child, found) = train(name, "parent"), train(name, "child", passing_through)
    assert found.train_output["mine"] == 1
    torch.testing.assert_close(pipelines.weights(child), pipelines.weights(parent), rtol=1e-3, atol=2e-4)
    assert found.eval_output == pytest.approx(expected.eval_output, rel=1e-2, abs=1e-3)
    actions = ding_ext.load_policy("child").predict(OBS)
    np.testing.assert_allclose(actions, ding_ext.load_policy("parent").predict(OBS), atol=1e-3)
    if name in ("td3_bc", "iql", "bcq", "discrete_bc"):
        succeed("export", "child", "child.pt2")
        np.testing.assert_allclose(torch.export.load("child.pt2").module()(torch.tensor(OBS)), actions, atol=1e-5)


def test_one_that_acts_in_its_own_way_is_asked_and_never_exported_as_its_parent():
    def rarely_different(parent):
        class Cautious(parent):
            config = {}

            def _forward_eval(self, data):
                output = super()._forward_eval(data)
                return {row: {"action": each["action"] * (data[row][0] < 1e3)} for row, each in output.items()}

        return Cautious

    policy, ctx = train("td3_bc", "run", rarely_different)
    ordinary, extreme = ding_ext.load_policy("run").predict([[1, 1, 1], [1e6, 1, 1]])
    assert ordinary.all() and not extreme.any() and "td_error" in ctx.eval_output
    assert f"{type(policy).__name__} cannot be exported: its own _forward_eval" in refuse("export", "run", "a.pt2")


def test_one_that_calls_super_on_other_weights_acts_by_those():
    def by_the_target(parent):
        class ByTarget(parent):
            config = {}

            def _forward_eval(self, data):
                kept, self._eval_model = self._eval_model, self._target_model
                output = super()._forward_eval(data)
                self._eval_model = kept
                return output

        return ByTarget

    policy, _ = train("td3_bc", "run", by_the_target)
    agent = ding_ext.load_policy("run")
    expected = policy._target_model.compute_actor(agent.actor.processor(torch.tensor(OBS)))["action"]
    np.testing.assert_allclose(agent.predict(OBS), expected.detach(), atol=1e-6)


def test_a_helper_of_the_stock_update_that_is_overridden_is_used():
    def counting(parent):
        class Counting(parent):
            calls = 0

            def _get_q_value(self, *args):
                self.calls += 1
                return super()._get_q_value(*args)

        return Counting

    assert train("cql", "run", counting)[0].calls == 6 * 3


@pytest.mark.parametrize("registered", [True, False])
def test_a_decision_transformer_under_another_name(registered, request):
    class Renamed(DTPolicy):
        config = dict(type="renamed")

    if registered:
        POLICY_REGISTRY.register("renamed")(Renamed)
        request.addfinalizer(lambda: POLICY_REGISTRY.pop("renamed"))
    stock, _, training, held_out = pipelines.set_up("dt")
    settings = {key: value for key, value in stock.policy.items() if key not in ("type", "cfg_type")}
    cfg = compile_config(EasyDict(exp_name="run", policy=settings), policy=Renamed, save_cfg=False)
    policy = Renamed(cfg.policy, DecisionTransformer(**cfg.policy.model), ["learn", "eval"])
    parts = [(ding_ext.OfflineMemoryDataFetcher, training), (ding_ext.OfflineTrainer, policy)]
    parts += [(ding_ext.OfflineEvaluator, policy, held_out), (ding_ext.OfflineCheckpointer, policy)]
    ctx = pipelines.run(2, lambda: [kind(cfg, *given) for kind, *given in parts])
    assert cfg.policy.type == "renamed" and ctx.train_data[1].shape == (16, 4, 3) and "action_error" in ctx.eval_output
    assert ding_ext.load_policy("run").predict(OBS).shape == (9, 2)
