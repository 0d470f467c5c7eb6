"""Users' own algorithms, DI-engine's other policies, and the names that they go by."""

import ast
import re
import sys
from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch
from commands import refuse, succeed
from ding.policy import create_policy
from ding.utils import POLICY_REGISTRY
from jobs import Command, ding_ext
from pipelines import assert_same_bits, metrics, saved

import ding_ext as library
from ding_ext.algorithms import BUILT_IN

ROOT = Path(__file__).parents[2]
SMALL = ["--set=policy.learn.batch_size=8", "--set=offline.fqe_steps=20"]


def log(**options):
    return samples.write_d4rl("log.h5", samples.steps(**{"lengths": [6] * 8, **options}))


def test_no_file_outside_algorithms_names_a_policy_class_or_type():
    """But for the package's list of public names, and what reads older runs."""
    types = {*BUILT_IN, *POLICY_REGISTRY}
    classes = {each.__name__ for each in POLICY_REGISTRY.values()} | {"DecisionTransformer"}
    package, found = ROOT / "ding_ext", []
    exempt = {package / "__init__.py", package / "run/migration.py"}
    for path in set(package.rglob("*.py")) - set(package.glob("algorithms/**/*.py")) - exempt:
        for node in ast.walk(ast.parse(path.read_text())):
            names = {getattr(node, field, None) for field in ("id", "attr", "name")}
            text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
            text = text.replace("svg", "") if path.name == "charts.py" else text  # there it is the image format
            words = set(re.findall(r"\w+", text)) - {"linear"}  # which is also plain English
            imported = getattr(node, "module", "") in {f"ding_ext.algorithms.{name}" for name in BUILT_IN}
            if imported or (names | words) & classes or words & set(BUILT_IN) or text in types:
                found.append(f"{path}:{node.lineno}")
    assert found == []


def test_the_awac_example_is_one_short_file_that_needs_only_public_names():
    source = (ROOT / "dizoo_examples/awac.py").read_text()
    assert len(source.splitlines()) < 100 and re.findall(r"ding_ext\S*", source) == ["ding_ext"]


@pytest.mark.slow
def test_a_users_file_trains_on_two_learners_resumes_is_estimated_and_exports():
    """Each command is a process that has not heard of the file."""
    Path("mine.py").write_text(
        (ROOT / "dizoo_examples/awac.py").read_text().replace("awac", "mine").replace("AWAC", "Mine")
    )

    def command(*arguments, code=0):
        with ding_ext(*arguments) as process:
            assert process.wait() == code, process.output
            return process.output

    flags = ["train", "--data", log(), "--policy", "mine", "--learners", 2, *SMALL]
    assert "--import MODULE" in command(*flags, code=1)
    command(*flags, "--import", "mine", "--out", "whole", "--steps", 8)
    command(*flags, "--import", "mine", "--out", "run", "--steps", 3)
    command("train", "--resume", "--import", "mine", "--out", "run", "--steps", 8, "--learners", 2)
    assert_same_bits(saved("run")["model"], saved("whole")["model"])
    assert metrics("run", "eval")[-1]["eval/td_error"] > 0
    assert "mine.MinePolicy. Import it" in command("evaluate", "run", code=1)
    estimates = command("evaluate", "run", "--import", "mine", "--json", "--set", "offline.eval_mode=exploration")
    assert all(np.isfinite(float(re.search(rf'"{name}": {{"value": ([^,]*)', estimates)[1])) for name in ("fqe", "wis"))
    command("export", "run", "mine.pt2", "--import", "mine")
    assert torch.export.load("mine.pt2").module()(torch.zeros(5, 3)).shape == (5, 2)
    assert "policy.learn.temperature = 1.0  (a number, above 0)" in command("settings", "mine", "--import", "mine")


def test_import_names_are_found_in_the_working_folder(monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each not in ("", ".")])
    Path("beside.py").write_text(
        "from ding.policy import TD3Policy\nfrom ding.utils import POLICY_REGISTRY\n"
        "POLICY_REGISTRY['beside'] = type('Beside', (TD3Policy,), dict(config={}, __module__='beside'))\n"
    )
    flags = ["--data", log(), "--policy", "beside", "--set", "policy.import_names=[beside]", "--steps", 2]
    assert "Finished at update 2" in succeed("train", *flags)


@pytest.mark.parametrize("name", ["rebrac", "awac", "iql"])
def test_di_engine_builds_it_by_name_and_its_own_trainer_gives_our_weights(name):
    cfg, _, training, _ = pipelines.set_up(name)
    ours, _ = pipelines.train(name, 4, {"offline.accelerate": False}, evaluate=False)
    torch.manual_seed(0)
    policy = create_policy(cfg.policy)
    learn = lambda ctx: policy.learn_mode.forward(ctx.train_data)  # noqa: E731
    pipelines.run(4, lambda: [library.OfflineMemoryDataFetcher(cfg, training), learn])
    assert_same_bits(pipelines.weights(policy), pipelines.weights(ours))
    other = create_policy(cfg.policy)
    other.learn_mode.load_state_dict(policy.learn_mode.state_dict())
    assert_same_bits(other.learn_mode.state_dict()["model"], pipelines.weights(ours))
    assert other.eval_mode.forward({7: torch.zeros(3)})[7]["action"].shape == (2,)


def test_an_incomplete_algorithm_or_a_taken_name_is_refused():
    with pytest.raises(library.OfflineError, match="Empty must declare networks, losses, update, act"):
        library.register_algorithm("empty")(type("Empty", (library.Algorithm,), {}))
    with pytest.raises(library.OfflineError, match="name iql is taken"):
        library.register_algorithm("iql")(type("Other", (library.Algorithm,), {"__module__": "mine"}))
    with pytest.raises(library.OfflineError, match="would change every IQLPolicy"):
        library.register_algorithm("other")(type("Other", (library.Algorithm,), {"policy_class": library.IQLPolicy}))
    with pytest.raises(library.OfflineError, match="Give the algorithm a name"):
        library.register_algorithm(library.Algorithm)


@library.register_algorithm("windowed")
class Windowed(library.Algorithm):
    """Discrete actions, windows of steps, a weight column and settings of other kinds."""

    actions, batch_spec = "both", library.Algorithm.BatchSpec(window=3)
    settings = {"learn.betas": library.Algorithm.Setting((0.5, 0.9), "Adam's")}

    @staticmethod
    def networks(obs_shape, action_shape, discrete):
        assert discrete
        return torch.nn.Linear(obs_shape, action_shape)

    def set_up(self):
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1, tuple(self.cfg.learn.betas))

    def losses(self, batch):
        log_probs = self.model(batch["obs"]).log_softmax(2).gather(2, batch["action"][..., None])
        return {"total_loss": -self.mean(log_probs * batch["mask"][..., None], batch)}

    def update(self, batch):
        self.step(self.optimizer, (losses := self.losses(batch))["total_loss"])
        return losses

    def act(self, obs):
        return self.model(obs).argmax(1)


@pytest.mark.filterwarnings("error::ding_ext.errors.OfflineWarning")
def test_a_users_algorithm_on_windows_of_discrete_actions_learns_from_the_weighted_rows():
    columns = samples.steps(discrete=True)
    right, weight = columns["action"].copy(), np.arange(240) % 3 == 0
    columns["action"][~weight] = 1 - right[~weight]
    data = library.OfflineDataset.from_arrays(**columns, weight=weight.astype(np.float32))
    cfg, policy = library.make_policy("windowed", data, exp_name="run", betas=[0.8, 0.9], batch_size=32)
    parts = [(library.OfflineMemoryDataFetcher, data), (library.OfflineTrainer, policy)]
    parts += [(library.OfflineEvaluator, policy, data), (library.OfflineCheckpointer, policy)]
    ctx = pipelines.run(60, lambda: [kind(cfg, *given) for kind, *given in parts])
    assert list(ctx.eval_output) == ["total_loss"]
    assert (library.load_policy("run").predict(columns["obs"]) == right).mean() > 0.85


IBC = ["model.hidden_size=16", "model.hidden_layer_num=1", "model.stochastic_optim.type=dfo"]


@pytest.mark.parametrize(
    ("kind", "discrete", "settings"),
    [
        ("ibc", False, IBC),
        ("d4pg", False, []),
        ("discrete_sac", True, []),
        ("sac", False, []),
        ("dqn", True, []),
    ],
)
def test_di_engines_other_policies_train(kind, discrete, settings):
    flags = [*SMALL, *(f"--set=policy.{each}" for each in settings)]
    succeed("train", "--data", log(discrete=discrete), "--policy", kind, "--steps", 3, "--out", "run", *flags)
    assert np.isfinite(metrics("run", "train/")[-1]["train/total_loss"])
    assert len(library.load_policy("run").predict(np.zeros((2, 3)))) == 2


@pytest.mark.parametrize(
    ("kind", "discrete", "message"),
    [
        ("dqfd", True, "is_expert"),
        ("pd", False, "trajectories"),
        ("qgpo", False, "fake_a"),
        ("ppo", True, "PPOPolicy reads"),
    ],
)
def test_those_that_need_other_batches_say_so_in_a_line(kind, discrete, message):
    assert message in refuse("train", "--data", log(discrete=discrete), "--policy", kind, "--steps", 1)


@pytest.mark.slow
def test_beside_a_di_engine_that_has_its_own_iql_both_can_be_had():
    log()
    with Command(sys.executable, ROOT / "test/second_iql.py") as process:
        assert process.wait() == 0, process.output
