"""Runs a test in a fork, so that what it does to torch ends with it."""

import functools
import multiprocessing
import resource
import signal
import traceback

import psutil
import pytest
import simulated_gpu
import torch._dynamo  # noqa: F401  (or each fork would import it with its first optimiser)


def in_forks(*works):
    """Run the functions side by side, and return their results."""
    context = multiprocessing.get_context("fork")

    def run(work, outbox):
        try:
            outbox.send((True, work()))
        except BaseException:
            outbox.send((False, traceback.format_exc()))

    pipes = [context.Pipe(duplex=False) for _ in works]
    forks = [context.Process(target=run, args=(work, pipe[1])) for work, pipe in zip(works, pipes, strict=True)]
    try:
        for fork, (_, outbox) in zip(forks, pipes, strict=True):
            fork.start()
            outbox.close()
        results = []
        for inbox, _ in pipes:
            passed, result = inbox.recv()
            if not passed:
                pytest.fail(result, pytrace=False)
            results.append(result)
        return results
    finally:
        for fork in forks:
            fork.kill()
            fork.join()


def on_simulated_gpus(test):
    @functools.wraps(test)
    def forked(**parameters):
        in_forks(lambda: (simulated_gpu.install(), test(**parameters)))

    return forked


def capped(work, seconds=20, megabytes=1500):
    """Run it in a fork that has this much time, and this much memory beyond what it starts with."""

    def run():
        room = psutil.Process().memory_info().vms + (megabytes << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # the processor's time, which other tests do not take from
        return work()

    try:
        return in_forks(run)[0]
    except EOFError:
        pytest.fail("It crashed, or ran out of time.")
