"""Reads what earlier releases stored. Nothing else knows an older format."""

from __future__ import annotations

from typing import Any

from ding_ext.settings import lookup

#: Checkpoint format 1 numbered the middleware, and keyed its fingerprint by phrases.
_KINDS = ("fetcher", "trainer", "evaluator", "checkpointer")
_PHRASES = {"the training data's ": "training_data.", "the held-out data's ": "held_out.", "the modules": "module_ids"}


def library_of(module: str) -> str:
    """Return where a policy class comes from: "ding", "ding_ext", or the user's own module, for them to import."""
    package = module.partition(".")[0]
    return package if package in ("ding", "ding_ext") else module


def upgraded(ours: dict[str, Any]) -> dict[str, Any]:
    """Return our part of a checkpoint in the present format, changing it in place."""
    if ours["version"] > 1:
        return ours
    for module in (ours.get("modules") or {"": ours}).values():
        module["policy_class"] = [library_of(module["policy_class"][0]), module["policy_class"][1].rpartition(".")[2]]
        without_our_paths(module["config"])
    if (progress := ours.get("progress")) is not None:
        progress["fingerprint"] = {_key(name): value for name, value in progress.pop("facts").items()}
        for learner in progress["learners"]:
            parts = learner.pop("parts")
            learner["middleware"] = {f"{_KINDS[int(name[0])]}{name[1:]}": state for name, state in parts.items()}
    return ours


def without_our_paths(cfg: dict[str, Any]) -> dict[str, Any]:
    """Configs of the first release name modules of ours that have moved. Importing ding_ext is all that it takes."""
    for section in (lookup(cfg, "policy"), lookup(cfg, "policy.model")):
        if isinstance(section, dict) and isinstance(names := section.get("import_names"), list):
            section["import_names"] = [name for name in names if not str(name).startswith("ding_ext.policy")]
    return cfg


def _key(phrase: str) -> str:
    for old, new in _PHRASES.items():
        if phrase.startswith(old):
            return new + phrase.removeprefix(old)
    return phrase
