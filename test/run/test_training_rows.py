"""A loaded policy knows the rows that trained it, however it was trained and loaded."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
from commands import succeed

import ding_ext
from ding_ext import OfflineDataset, load_dataset, load_policy, make_policy
from ding_ext.run import layout
from ding_ext.run.trained import restored, trained_rows

RELEASED = Path(__file__).parents[1] / "formats" / "241dce1"
A, B, C = (samples.dataset(seed=seed) for seed in range(3))
EVERY = OfflineDataset.join([A, B, C])


def train(data, out, steps=2, fetcher=ding_ext.OfflineMemoryDataFetcher, **settings):
    cfg, policy = make_policy("bc", A, exp_name=out, batch_size=16, **settings)
    stages = ding_ext.OfflineTrainer, ding_ext.OfflineCheckpointer
    pipelines.run(steps, lambda: [fetcher(cfg, data), *(stage(cfg, policy) for stage in stages)])
    return policy


def trained(policy, dataset=EVERY):
    return np.flatnonzero(~policy.actor.trained_on.fresh(dataset)).tolist()


def test_from_a_run_a_file_and_memory():
    part = A.split(0.25)[0]
    live = load_policy(train(part, "run"))
    shutil.move("run/ckpt/final.pth.tar", "alone.pth.tar")
    for policy in (live, load_policy("alone.pth.tar")):
        assert trained(pickle.loads(pickle.dumps(policy))) == part.episode_numbers.tolist()
    saved, _ = restored(Path("alone.pth.tar"), None)
    assert trained_rows(saved, Path("run")).fresh(A).sum() == 2
    assert load_policy(make_policy("bc", A)[1]).actor.trained_on is None


def test_earlier_runs_and_all_sources_of_a_mix_count_also_after_resuming():
    train(A, "first")
    train([B, C], "second", init_from="first", mix=[0.5, 0.5])
    assert trained(load_policy("second")) == list(range(24))
    shutil.rmtree("first")
    cfg = dict(mix=[0.5, 0.5], resume=True)
    train([B, C], "second", steps=4, **cfg)
    assert trained(load_policy("second")) == list(range(24)) and load_policy("second").actor.trained_on.complete


def test_rows_that_cannot_be_seen_are_not_claimed():
    batches = [{name: values[:16] for name, values in samples.steps().items()}]
    train(batches, "stream", fetcher=ding_ext.OfflineStreamFetcher)
    assert load_policy("stream").actor.trained_on is None
    policy = load_policy(train(B, "later", init_from="stream"))
    assert trained(policy) == list(range(8, 16)) and not policy.actor.trained_on.complete


def test_fit_and_the_best_checkpoint():
    samples.write_d4rl("log.hdf5", samples.steps())
    policy = ding_ext.fit("log.hdf5", "bc", steps=2, out="run", held_out=0.25, keep_best=0.5, batch_size=16)
    held_out = layout.described(Path("run")).held_out[""].episodes
    assert trained(policy) == trained(load_policy("run", "best")) == sorted(set(range(8)) - set(held_out))


@pytest.mark.parametrize("resumed", [False, True])
def test_a_released_run_has_them_while_its_log_is_there(resumed):
    for folder in ("bc", "continuous"):
        shutil.copytree(RELEASED / folder, folder)
    log, held_out = load_dataset("continuous"), layout.described(Path("bc")).held_out[""].episodes
    if resumed:
        succeed("train", "--resume", "--out=bc", "--steps=8")
    assert np.flatnonzero(load_policy("bc").actor.trained_on.fresh(log)).tolist() == held_out
    Path("continuous").rename("moved")
    assert (load_policy("bc").actor.trained_on is not None) == resumed
