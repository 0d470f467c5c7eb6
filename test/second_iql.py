"""DI-engine's main branch registers an IQLPolicy of its own as `iql`. This needs a process that has not loaded ours."""

from commands import succeed
from ding.policy import TD3Policy
from ding.utils import POLICY_REGISTRY

import ding_ext


def main():
    theirs = type("IQLPolicy", (TD3Policy,), dict(config=dict(type="iql"), __module__="ding.policy.iql"))
    POLICY_REGISTRY.register("iql")(theirs)
    for name, out in (("iql", "ours"), ("ding_iql", "theirs")):
        succeed("train", "--data", "log.h5", "--policy", name, "--steps", 2, "--out", out)
        succeed("train", "--resume", "--steps", 3, "--out", out)
    loaded = [type(ding_ext.load_policy(out)._algorithm.policy) for out in ("ours", "theirs")]
    assert loaded == [ding_ext.IQLPolicy, theirs] == [POLICY_REGISTRY["ding_ext_iql"], POLICY_REGISTRY["iql"]]


if __name__ == "__main__":
    main()
