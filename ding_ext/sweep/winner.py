"""Makes the chosen checkpoint the `final` of an ordinary run."""

import json
import math
import shutil
from pathlib import Path

import yaml

from ding_ext.atomic import atomically
from ding_ext.config.files import Config
from ding_ext.run import checkpoint, layout
from ding_ext.run.assessment import Assessment
from ding_ext.run.checkpoint import OURS
from ding_ext.run.migration import stored_config
from ding_ext.settings import Reading, merged

#: What differs between a log and its copy, and so must not keep the run from resuming on the log itself.
_OF_COPY = ("training_data.column next_obs", *(f"offline.{name}" for name in Reading.model_fields))


def publish(chosen: Assessment, candidates: int, out: Path, reading: Config | None) -> None:
    """`reading` is given for a log that was in memory: the settings that it was read with.

    The folder counts as a finished run only once it has the weights, so a kill before that loses nothing.
    """
    run = chosen.run
    marker = {**json.loads((run / layout.MARKER).read_bytes()), "chosen_from": candidates}
    config = merged(stored_config(run), {"exp_name": str(out), "offline": {"steps": chosen.train_iter}})
    weights = checkpoint.read(layout.checkpoint_path(run, chosen.names[0]))
    if reading is not None:  # the candidates read a copy, which is not kept
        marker["held_out"] = dict.fromkeys(marker["held_out"])
        config = merged(config, {"offline": reading, "policy": {"collect": {"data_path": None}}})
        known = weights[OURS]["progress"]["fingerprint"]
        weights[OURS]["progress"]["fingerprint"] = {key: known[key] for key in known if not key.startswith(_OF_COPY)}
    _write(out / layout.MARKER, json.dumps(marker) + "\n")
    _write(out / layout.CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    for cache in (run / layout.ASSESSED, layout.models_path(run)):
        if cache.exists():
            with atomically(out / cache.name) as draft:
                shutil.copyfile(cache, draft)
    checkpoint.write(layout.checkpoint_path(out, "final"), weights)
    records = [each for each in layout.records(run) if each["train_iter"] <= chosen.train_iter]
    _write(out / layout.METRICS, "".join(json.dumps(each) + "\n" for each in records))
    weights[OURS].update(eval_value=-math.inf, eval_metric=None)  # any evaluation of further training replaces it
    checkpoint.write(layout.checkpoint_path(out, "best"), weights)


def _write(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8")
