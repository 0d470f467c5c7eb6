"""An entry script for ditask. It runs the jobs that the file named by $JOBS lists, in turn, as starting is slow."""

import json
import os
import signal
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pipelines
import samples
import torch
from ding.framework import OfflineRLContext, task
from ding.framework.task import VoidMiddleware
from ding.utils import get_rank, get_world_size

from ding_ext import (
    OfflineCheckpointer,
    OfflineError,
    OfflineEvaluator,
    OfflineMemoryDataFetcher,
    OfflineTrainer,
    PrioritisedSampler,
    offline_job,
)


def main():
    node = task.router.node_id or get_rank()
    Path(f"pid-{node}-{os.getpid()}").touch()
    for job in json.loads(Path(os.environ["JOBS"]).read_text()):
        try:
            result = run(node, **{**job, **job.pop("on_node", {}).get(str(node), {})})
        except (OfflineError, ZeroDivisionError) as error:
            if not job.get("survive"):
                raise
            result = {"error": str(error)}
        torch.save(result, f"{job['out']}-{node}.pt")


def run(node, out, policy="td3_bc", steps=12, job=None, settings=None, fault=None, **options):
    data = samples.dataset(discrete=pipelines.POLICIES[policy][1], **options.get("data", {}))
    cfg, policy, training, held_out = pipelines.set_up(policy, {"exp_name": out, **(settings or {})}, data)
    if node and "roles" not in options:  # the job must bring every node to the first one's weights
        with torch.no_grad():
            next(policy._model.parameters()).add_(1)
    seen = {"rows": [], "evaluations": [], "gradients": []}

    sampler = PrioritisedSampler(beta_steps=150) if options.get("prioritised") else None
    shaping = RewardShaping()

    def record(ctx):
        time.sleep(options.get("pause", 0))
        if ctx.train_output is not None:
            seen["rows"].append([] if isinstance(ctx.train_data, list) else ctx.train_data["row"].tolist())
        if ctx.eval_output:
            seen["evaluations"].append(ctx.last_eval_iter)
        if fault and ctx.train_iter >= fault["at"]:
            misbehave(fault["how"], policy)

    with task.start(ctx=OfflineRLContext()):
        for role in options.get("roles", []):
            task.add_role(task.role(role))
        with nullcontext() if job is None else offline_job(**job):
            if options.get("multi_gpu"):
                cfg.policy.multi_gpu = True
                policy = type(policy)(cfg.policy, enable_field=["learn", "eval"])
            rows = Failing(training, options["failing_dataset"]) if "failing_dataset" in options else training
            middleware = [
                OfflineMemoryDataFetcher(cfg, rows, sampler=sampler),
                OfflineTrainer(cfg, policy),
                OfflineEvaluator(cfg, policy, held_out),
                OfflineCheckpointer(cfg, policy),
            ]
            used = middleware[: options.get("used")]
            if options.get("stateful"):
                used = [shaping.count, used[0], shaping, *used[1:]]
            for each in [*used, record]:
                task.use(each)
            seen.update(rank=get_rank(), world_size=get_world_size(), roles=sorted(role.value for role in task.roles))
            task.run(max_step=steps)
            seen["rank_after"] = get_rank(), get_world_size()
            if options.get("twice"):
                task.run(max_step=steps)
    if options.get("stateful"):
        seen.update(shaping=shaping.state_dict(), reward_sum=getattr(task.ctx, "reward_sum", None))
    if sampler is not None:
        seen["priorities"] = torch.from_numpy(sampler.state_dict()["values"])
    void = [isinstance(each, VoidMiddleware) for each in middleware]
    return {**seen, "void": void, "weights": pipelines.weights(policy), "eval_output": task.ctx.eval_output}


class RewardShaping:
    """Centres rewards by a running mean of this learner's own batches, so that training depends on all its state."""

    def __init__(self):
        self.mean, self.steps = 0.0, 0

    def count(self, ctx):
        yield
        self.steps += 1

    def __call__(self, ctx):
        if ctx.train_data is not None:
            reward = ctx.train_data["reward"]
            ctx.reward_sum = getattr(ctx, "reward_sum", 0.0) + reward.sum().item()
            ctx.keep("reward_sum")
            self.mean += (reward.mean().item() - self.mean) / (self.steps + 1)
            reward -= self.mean + 1e-3 * ctx.reward_sum

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Failing:
    def __init__(self, dataset, fault):
        self.dataset, self.fault, self.reads = dataset, fault, 0

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, row):
        self.reads += 1
        if self.fault and self.reads > 100:
            misbehave(self.fault, None)
        return self.dataset[row]


def misbehave(how, policy):
    Path("fault").touch()
    if how == "leave a thread":
        threading.Thread(target=time.sleep, args=[1000]).start()
    if how in ("raise", "leave a thread"):
        raise ZeroDivisionError("on purpose")
    if how == "hang":
        time.sleep(1000)
    elif how == "drift":
        next(policy._model.parameters()).data.add_(1e-3)
    elif how == "finish":
        task.finish = True
    else:
        os.kill(os.getpid(), signal.Signals[how])


if __name__ == "__main__":  # under torchrun
    torch.distributed.init_process_group("gloo")
    main()
    torch.distributed.destroy_process_group()
