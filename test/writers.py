"""Writes a log in each single-file format that can hold all of it, by the layouts of their writers."""

import base64
import json
import pickle
from pathlib import Path

import h5py
import lz4.frame
import numpy as np
import pandas as pd
import samples
import torch

#: Logs that other libraries have written.
WRITTEN = Path(__file__).with_name("data") / "written"


def frame(columns):
    ends = columns["terminated"] | columns["truncated"]
    table = pd.DataFrame({name: list(values) for name, values in columns.items() if name != "row"})
    return table.assign(episode=ends.cumsum() - ends)


def spread(table):
    """Vectors as obs_0, obs_1, ..."""
    vectors = [name for name in table if np.ndim(table[name].iloc[0])]
    parts = [pd.DataFrame(np.stack(table[name]), dtype=float).add_prefix(f"{name}_") for name in vectors]
    return pd.concat([*parts, table.drop(columns=vectors)], axis=1)


def as_rllib(table):
    names = dict(action="actions", reward="rewards", next_obs="new_obs", episode="eps_id")
    return table.rename(columns=dict(names, terminated="terminateds", truncated="truncateds"))


def packed(value):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value))).decode()


def rllib_json(path, columns):
    table = as_rllib(frame(columns))
    with path.open("w") as file:
        for start in range(0, len(table), 3):  # batches cut across episodes
            batch = {name: np.stack(values[start : start + 3]) for name, values in table.items()}
            plain = {name: packed(values) if "obs" in name else values.tolist() for name, values in batch.items()}
            print(json.dumps({"type": "SampleBatch", **plain}), file=file)


def json_lines(path, columns):
    rows = frame(columns).to_dict("records")
    path.write_text("".join(json.dumps(row, default=lambda value: value.tolist()) + "\n" for row in rows))


def robomimic(path, columns):
    with h5py.File(path, "w") as file:
        for index, episode in enumerate(samples.episodes_of(columns)):
            names = dict(obs="obs", next_obs="next_obs", actions="action", rewards="reward", dones="terminated")
            for theirs, ours in names.items():
                file[f"data/demo_{5 * index}/{theirs}"] = episode[ours]


def npz(path, columns):
    with path.open("wb") as file:
        np.savez_compressed(file, **{**columns, "obs": np.asfortranarray(columns["obs"])})


def transitions(columns):
    rows = {**columns, "done": columns["terminated"]}
    names = ("obs", "next_obs", "action", "reward", "done")
    return [{name: torch.tensor(rows[name][row]) for name in names} for row in range(len(columns["reward"]))]


WRITERS = {
    "D4RL HDF5": samples.write_d4rl,
    "robomimic HDF5": robomimic,
    "npz table": npz,
    "RLlib JSON": rllib_json,
    "RLlib Parquet": lambda path, columns: as_rllib(frame(columns)).to_parquet(path),
    "Parquet table": lambda path, columns: frame(columns).to_parquet(path),
    "CSV table": lambda path, columns: spread(frame(columns)).to_csv(path),
    "JSON Lines table": json_lines,
    "DI-engine pickle": lambda path, columns: path.write_bytes(pickle.dumps(transitions(columns))),
}


def damaged(path, trials, draw):
    """Cut, or change bytes in, the file or one of the folder's files, afresh for each turn."""
    files = (
        sorted(each for each in path.rglob("*") if each.is_file() and each.stat().st_size) if path.is_dir() else [path]
    )
    for trial in range(trials):
        file = draw.choice(files)
        whole = file.read_bytes()
        content, place, size = bytearray(whole), draw.randrange(len(whole)), draw.randint(1, 4)
        if trial % 3 == 0:
            del content[place:]
        else:
            content[place : place + size] = draw.randbytes(size if trial % 3 == 1 else draw.randint(0, 4))
        file.write_bytes(content)
        yield f"trial {trial}: {file} at byte {place}"
        file.write_bytes(whole)
