import io
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from ding_ext import OfflineError
from ding_ext.training.state import capture, digest, restore
from ding_ext.training.update import _groups


class Holder:
    def __init__(self, keys=("a", "b"), width=2):
        self.nets = nn.ModuleDict({key: nn.Linear(width, 1) for key in keys})
        self.optimizer = torch.optim.Adam(self.nets.parameters())
        self.recent, self.counts, self.mean = deque(maxlen=2), {}, np.zeros(2)
        self.inner = SimpleNamespace(scale=np.float32(1), late=None)
        self.generators = [np.random.default_rng(), np.random.RandomState(), random.Random()]

    def step(self):
        self.optimizer.zero_grad()
        noise = sum(generator.random() for generator in self.generators)
        (noise * self.nets["a"](torch.ones(2)) + self.nets["b"](torch.ones(2)) ** 2).backward()
        self.optimizer.step()
        self.recent.append(noise)
        self.counts[len(self.counts)] = noise
        self.mean += noise
        self.inner.scale, self.inner.late = self.inner.scale / 2, torch.tensor([noise])


def test_whatever_a_policy_holds_comes_back_even_with_modules_in_another_order():
    first, second, file = Holder(), Holder(keys=("b", "a")), io.BytesIO()
    first.step(), first.step()
    torch.save(capture(first), file)
    restore(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert second.inner.late.equal(first.inner.late)
    first.step(), second.step()
    assert digest(first) == digest(second) != digest(Holder())
    assert (first.recent, first.counts, first.inner.scale) == (second.recent, second.counts, second.inner.scale)
    assert first.mean.tolist() == second.mean.tolist()


def test_gradients_are_reduced_in_one_order_whatever_the_order_of_modules():
    for holder in (Holder(), Holder(keys=("b", "a"))):
        expected = [getattr(holder.nets[key], name) for key in "ab" for name in ("bias", "weight")]
        assert list(map(id, _groups(holder, [holder.optimizer])[0])) == list(map(id, expected))


def test_another_shape_is_named():
    with pytest.raises(OfflineError, match=r"nets.a.weight is \[1, 2\] in the checkpoint and \[1, 3\] here"):
        restore(Holder(width=3), capture(Holder()))
