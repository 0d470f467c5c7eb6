"""DI-engine's main branch registers an IQLPolicy of its own as `iql`. This needs a process that has not loaded ours."""

from pathlib import Path

from commands import succeed
from ding.policy import TD3Policy
from ding.utils import POLICY_REGISTRY

import ding_ext

#: A user's own policy, under a name that we have since taken.
MINE = """
from ding.policy import TD3Policy
from ding.utils import POLICY_REGISTRY
POLICY_REGISTRY.register("rebrac")(type("Mine", (TD3Policy,), dict(config={}, __module__="mine")))
"""


def main():
    theirs = type("IQLPolicy", (TD3Policy,), dict(config=dict(type="iql"), __module__="ding.policy.iql"))
    POLICY_REGISTRY.register("iql")(theirs)
    Path("mine.py").write_text(MINE)
    for name, out in (("iql", "ours"), ("ding_iql", "theirs"), ("rebrac", "users")):
        succeed("train", "--import", "mine", "--data", "log.h5", "--policy", name, "--steps", 2, "--out", out)
        succeed("train", "--resume", "--import", "mine", "--steps", 3, "--out", out)
    loaded = [type(ding_ext.load_policy(out).actor.algorithm.policy) for out in ("ours", "theirs")]
    assert loaded == [ding_ext.IQLPolicy, theirs] == [POLICY_REGISTRY["ding_ext_iql"], POLICY_REGISTRY["iql"]]
    assert type(ding_ext.load_policy("users").actor.algorithm.policy).__module__ == "mine"


if __name__ == "__main__":
    main()
