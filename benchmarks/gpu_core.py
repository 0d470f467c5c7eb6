"""Recording, the fused step and CUDA graphs on an update of IQL's shape, with torch alone."""

import time
from collections.abc import Callable
from functools import partial

import torch
from plain_loops import mlp
from synthetic import ACTIONS, BATCH, OBS
from torch import nn

from ding_ext.training.speed.graphs import Graphs
from ding_ext.training.speed.optimizers import fused_step
from ding_ext.training.speed.program import Program
from ding_ext.training.speed.recorder import Recorder
from ding_ext.training.speed.recording import Recording


class Learner:
    def __init__(self, device: str, replay: bool, noise: float) -> None:
        torch.manual_seed(0)
        self.batches = torch.randn(16, BATCH, 2 * OBS + ACTIONS + 1).to(device)
        critics = [mlp(OBS + ACTIONS, 1) for _ in range(4)]
        self.nets = nn.ModuleList([mlp(OBS, ACTIONS), mlp(OBS, 1), *critics]).to(device)
        self.optimizer = torch.optim.Adam(self.nets[:4].parameters())
        self.optimizer.step = step = fused_step(self.optimizer)
        self.engine, self.graphs = Recorder({self.optimizer: step}), Graphs()
        self.replay, self.noise, self.program, self.count = replay, noise, None, 0

    def update(self, batch: torch.Tensor) -> dict:
        obs, action, reward, next_obs = batch.split([OBS, ACTIONS, 1, OBS], 1)
        (actor, value), pair = self.nets[:2], torch.cat([obs, action + self.noise * torch.randn_like(action)], 1)
        with torch.no_grad():
            logged, target = torch.minimum(*(net(pair) for net in self.nets[4:])), reward + 0.99 * value(next_obs)
        advantage = logged - value(obs)
        loss = torch.where(advantage > 0, 0.7, 0.3) * advantage.square()
        loss = loss + sum((net(pair) - target).square() for net in self.nets[2:4])
        loss = (loss + advantage.detach().exp().clamp(max=100) * (actor(obs).tanh() - action).square()).mean()
        self.engine.step(self.optimizer, loss, max_norm=10.0)
        with torch.no_grad():
            torch._foreach_lerp_([*self.nets[4:].parameters()], [*self.nets[2:4].parameters()], 0.005)
        return {"loss": loss.detach()}

    def __call__(self) -> None:
        batch, self.count = self.batches[self.count % len(self.batches)], self.count + 1
        self.optimizer.param_groups[0]["lr"] = 3e-4 / self.count**0.5  # a graph must follow it
        if self.program is not None:
            self.program([batch])
        elif not self.replay:
            self.update(batch)
        else:
            recording, own = Recording(), batch.clone()
            inputs, outputs = recording.located([own]), self.engine.record(recording, partial(self.update, own))
            assert recording.obstacle is None, recording.obstacle
            self.program = Program(recording, inputs, recording.located(outputs), {}, self.graphs)


def weights_after(steps: int, *options: object) -> list[torch.Tensor]:
    learner = Learner(*options)
    for _ in range(steps):
        learner()
    assert learner.graphs.failure is None, learner.graphs.failure
    return [each.detach().cpu() for each in learner.nets.parameters()]


def rate(learner: Callable[[], None], steps: int) -> float:
    marks = []
    for count in (3, steps):
        for _ in range(count):
            learner()
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
    return steps / (marks[1] - marks[0])


def check_and_time(steps: int = 2000) -> None:
    close = torch.testing.assert_close
    close(weights_after(8, "cuda", True, 0.1), weights_after(8, "cuda", False, 0.1), rtol=0, atol=0)
    close(weights_after(8, "cuda", True, 0.0), weights_after(8, "cpu", False, 0.0), rtol=1e-3, atol=1e-3)
    graph, eager = (rate(Learner("cuda", replay, 0.1), steps) for replay in (True, False))
    print("A graph gives autograd's bits, random numbers included, and the CPU's result to rounding.")
    print(f"Updates a second, with no fetch: {graph:,.0f} as a graph, {eager:,.0f} with autograd.", flush=True)
