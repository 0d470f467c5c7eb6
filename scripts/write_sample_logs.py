"""Has another library write small logs for test/data/written, with its own account of their episodes.

    python scripts/write_sample_logs.py imitation|sb3|d3rlpy|rllib

Run it with the Python of an environment that has that library. It does not need ding_ext.
"""

import json
import os
import pickle
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).absolute().parents[1] / "test/data/written"


def expect(name, package, returns, **more):
    path = FOLDER / "expected.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    known[name] = {"writer": f"{package} {version(package)}", "returns": sorted(map(float, returns)), **more}
    lines = [f" {json.dumps(key)}: {json.dumps(known[key])}" for key in sorted(known)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def imitation():
    from imitation.data import rollout, serialize, types, wrappers
    from imitation.util.util import make_vec_env

    random = np.random.default_rng(0)
    for name, env_id, limit in (("imitation_cartpole", "CartPole-v1", 15), ("imitation_pendulum", "Pendulum-v1", 10)):
        wrap = [lambda env, _: wrappers.RolloutInfoWrapper(env)]
        envs = make_vec_env(env_id, rng=random, n_envs=2, max_episode_steps=limit, post_wrappers=wrap)
        episodes = rollout.rollout(None, envs, rollout.make_min_episodes(5), rng=random, exclude_infos=False)
        serialize.save(FOLDER / name, episodes)
        returns, steps = [each.rews.sum() for each in episodes], sum(map(len, episodes))
        expect(name, "imitation", returns, transitions=steps)
    (FOLDER / "imitation.pkl").write_bytes(pickle.dumps(episodes))
    expect("imitation.pkl", "imitation", returns, transitions=steps)
    bare = [types.Trajectory(each.obs, each.acts, None, each.terminal) for each in episodes]
    serialize.save(FOLDER / "imitation_no_rewards", bare)
    expect("imitation_no_rewards", "imitation", [0] * len(bare), transitions=steps)


def sb3():
    import gymnasium
    from stable_baselines3 import DQN, SAC
    from stable_baselines3.common.env_util import make_vec_env

    class Recorder(gymnasium.Wrapper):
        """The environment's own account: for each step, its action, its reward and how it ended."""

        def __init__(self, env):
            super().__init__(env)
            self.steps = []

        def step(self, action):
            result = super().step(action)
            self.steps.append((np.ravel(action)[0], *result[1:4]))
            return result

    def as_dict(env):
        space = gymnasium.spaces.Dict(state=env.observation_space)
        return gymnasium.wrappers.TransformObservation(env, lambda obs: {"state": obs}, space)

    lean = dict(optimize_memory_usage=True, replay_buffer_kwargs=dict(handle_timeout_termination=False))
    cases = {
        "sb3_dqn.pkl": (DQN, "CartPole-v1", 15, 200, {}),
        "sb3_dqn_wrapped_round.pkl": (DQN, "CartPole-v1", 15, 80, {}),
        "sb3_dqn_lean.pkl": (DQN, "CartPole-v1", 500, 80, lean),
        "sb3_sac.pkl": (SAC, "Pendulum-v1", 10, 200, {}),
        "sb3_sac_dict.pkl": (SAC, "Pendulum-v1", 10, 80, {}),
    }
    for name, (kind, env_id, limit, size, options) in cases.items():
        wrap = as_dict if "dict" in name else lambda env: env
        envs = make_vec_env(lambda: Recorder(wrap(gymnasium.make(env_id, max_episode_steps=limit))), 2, seed=0)  # noqa: B023
        network = "MultiInputPolicy" if "dict" in name else "MlpPolicy"
        model = kind(network, envs, buffer_size=size, learning_starts=1000, train_freq=1, seed=0, **options).learn(126)
        model.save_replay_buffer(FOLDER / name)
        kept = [np.array(each[-(size // 2 - bool(options)) :], float) for each in envs.get_attr("steps")]
        episodes = [part for each in kept for part in np.split(each, np.flatnonzero(each[:-1, 2:].any(1)) + 1)]
        facts = dict(transitions=sum(map(len, kept)), action_sum=sum(each[:, 0].sum() for each in kept))
        terminated = sum(int(each[-1, 2]) for each in episodes)
        expect(name, "stable_baselines3", [each[:, 1].sum() for each in episodes], **facts, terminated=terminated)


def d3rlpy():
    import d3rlpy

    random, old = np.random.default_rng(0), version("d3rlpy").startswith("1.")
    ends = np.isin(np.arange(40), [6, 15, 27, 39])
    terminals = ends & (np.arange(40) < 20)
    columns = random.normal(size=(40, 3)).astype("f4"), random.uniform(-1, 1, (40, 2)).astype("f4")
    flags = dict(episode_terminals=ends * 1.0) if old else dict(timeouts=(ends & ~terminals) * 1.0)
    dataset = d3rlpy.dataset.MDPDataset(*columns, random.normal(size=40).astype("f4"), terminals * 1.0, **flags)
    name = "d3rlpy_1.h5" if old else "d3rlpy_2.h5"
    if old:
        dataset.dump(str(FOLDER / name))
    else:
        with (FOLDER / name).open("w+b") as file:
            dataset.dump(file)
    expect(name, "d3rlpy", [each.compute_return() for each in dataset.episodes], terminated=2)


def rllib():
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        # Without these, Ray aims a socket at a public address to find its own, and asks cloud metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        import ray

        ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=home)
        try:
            rllib_case("rllib_episodes", "CartPole-v1", whole=True)
            rllib_case("rllib_chunks", "CartPole-v1")
            rllib_case("rllib_chunks_pendulum", "Pendulum-v1")
            rllib_case("rllib_columns", "CartPole-v1", output_write_episodes=False)
            rllib_case(
                "rllib_columns_json", "CartPole-v1", output_write_episodes=False, output_write_method="write_json"
            )
        finally:
            ray.shutdown()


def rllib_case(name, env_id, whole=False, **options):
    from ray.rllib.algorithms.ppo import PPOConfig

    shutil.rmtree(FOLDER / name, ignore_errors=True)
    config = PPOConfig().environment(env_id).env_runners(num_envs_per_env_runner=2).debugging(seed=0)
    config.offline_data(output=str(FOLDER / name), output_write_method_kwargs={"min_rows_per_file": 60}, **options)
    config.env_runners(num_env_runners=0, batch_mode="complete_episodes" if whole else "truncate_episodes")
    runner = config.experimental(_validate_config=whole).build_algo().env_runner
    returns, steps, actions, terminated = {}, 0, 0.0, 0
    for _ in range(2):
        for chunk in runner.sample(num_timesteps=30):
            if not len(chunk):
                continue
            returns[chunk.id_] = returns.get(chunk.id_, 0) + chunk.get_return()
            steps, terminated = steps + len(chunk), terminated + int(chunk.is_terminated)
            actions += float(np.sum(chunk.get_actions()))
    expect(name, "ray", returns.values(), transitions=steps, action_sum=actions, terminated=terminated)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    {each.__name__: each for each in (imitation, sb3, d3rlpy, rllib)}[sys.argv[1]]()
