import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest

from ding_ext import OfflineError
from dizoo_examples.mahjong import logs, table
from dizoo_examples.mahjong.events import Game, read_game, swap_suits
from dizoo_examples.mahjong.logs import read_log
from dizoo_examples.mahjong.replay import PASS, WIN, legal, planes


def write(events, path="game.jsonl"):
    Path(path).write_text("".join(json.dumps(event) + "\n" for event in events))
    return path


def live_game(seed):
    """Its events, and what each seat saw and did. The players take every kan and some calls, or else are teachers."""
    (env,), chance, seen = table.new_tables(1, seed), random.Random(seed), [[], [], [], []]
    waiting = env.reset()
    while not env.done():
        moves = {}
        for seat, observation in sorted(waiting.items()):
            wild = [
                each
                for each in observation.legal_actions()
                if 42 <= each.encode() < WIN or (38 <= each.encode() < 42 and chance.random() < 0.3)
            ]
            moves[seat] = wild[0] if wild else table.teacher(observation)
            hands = [sorted(tile // 4 for tile in env.hands[(seat + ahead) % 4]) for ahead in (1, 2, 3)]
            seen[seat].append(
                (planes(observation.encode()).tobytes(), legal(observation).tolist(), moves[seat].encode(), hands)
            )
        waiting = env.step(moves)
    return env, seen


@pytest.fixture(scope="module")
def events():
    return [{"type": "start_game", "names": list("abcd")}, *live_game(0)[0].mjai_log[1:]]


@pytest.mark.parametrize("seed", range(6))
def test_replay_shows_what_live_play_did(seed):
    env, seen = live_game(seed)
    columns = read_log(write(env.mjai_log), oracle=True)
    assert ((columns["action"] >= 42) & (columns["action"] < WIN)).any()
    for seat in range(4):
        live = iter(seen[seat])
        for row in np.flatnonzero(columns["player"] == seat):
            hands = [
                np.repeat(np.arange(34), counts).tolist()
                for counts in columns["oracle_obs"][row].reshape(3, 4, 34).sum(1).astype(int)
            ]
            replayed = (columns["obs"][row].tobytes(), columns["mask"][row].tolist(), columns["action"][row], hands)
            while (expected := next(live)) != replayed:
                assert expected[1][PASS], "only a claim on another's tile may be left out"
    assert len(columns["action"]) > 0.98 * sum(map(len, seen))
    assert read_game("game.jsonl").scores[-1].tolist() == env.scores()
    assert (read_game("game.jsonl").ranks[-1] + 1).tolist() == list(env.ranks())


@pytest.mark.parametrize(
    ("name", "discards", "winners"),
    [
        ("full_game", 659, 9),
        ("double_ron", 39, 2),
        ("kyushukyuhai", 1, 0),
        ("rinshan", 34, 1),
        ("suukantsu_0", 60, 1),
        ("chankan", 44, 0),
    ],
)
def test_public_logs(public_data, recwarn, name, discards, winners):
    path = public_data / f"mjai/{name}.jsonl"
    columns = read_log(path)
    action = columns["action"]
    assert columns["mask"][np.arange(len(action)), action].all() and columns["obs"].shape[1:] == (74, 34)
    assert (action < 34).sum() == discards == path.read_text().count('"dahai"') and (action == WIN).sum() == winners
    assert name != "double_ron" or columns["player"][action == WIN].tolist() == [0, 2]
    assert name != "kyushukyuhai" or 80 in action
    assert ["robbing a kan" in str(each.message) for each in recwarn] == [True] * (name == "chankan")


def test_the_worked_examples():
    assert logs.steps_to_done(np.array([5, PASS, 41, 9, WIN, 3]), np.array([0, 0, 0, 0, 0, 1])).tolist() == [
        2,
        1,
        1,
        1,
        0,
        0,
    ]
    chances = np.array([[0.25] * 4, [0.5, 0.3, 0.1, 0.1], [0, 1, 0, 0]])
    assert logs.round_rewards(chances, logs.POINTS) == pytest.approx([1.4, -0.4])
    opening = {"type": "start_kyoku", "scores": [25000, 24000, 25000, 25000], "kyotaku": 1}
    draw = [opening, {"type": "reach_accepted", "actor": 0}, {"type": "ryukyoku", "deltas": [1000, -3000, 1000, 1000]}]
    game = Game("", [], [draw])
    assert game.scores[-1].tolist() == [25000, 21000, 28000, 26000] and game.ranks.tolist() == [
        [0, 3, 1, 2],
        [2, 3, 0, 1],
    ]


@pytest.mark.parametrize("predicted", [False, True])
def test_rewards_add_up_to_the_final_points_less_the_opening_expectation(events, predicted):
    chances = np.random.default_rng(0).dirichlet(np.ones(4), (50, 4))
    predictor = (lambda features: chances[: len(features)]) if predicted else None
    points = np.array([90, 45, 0, -135])
    columns, final = read_log(write(events), points=points, rank_predictor=predictor), live_game(0)[0].ranks()
    for seat in range(4):
        own = columns["player"] == seat
        rewards = dict(zip(columns["round"][own], columns["reward"][own], strict=True))
        opening = chances[0, seat] @ points if predicted else points[seat]
        assert sum(rewards.values()) == pytest.approx(points[final[seat] - 1] - opening, abs=1e-3)
        assert columns["next_rank"][own][-1] == final[seat] - 1


def test_augmenting_swaps_two_suits_and_twice_changes_nothing(events):
    game, plain, swapped = read_game(write(events)), read_log("game.jsonl"), read_log("game.jsonl", augment=True)
    assert swap_suits(swap_suits(game)) == game != swap_suits(game)
    tiles, discards = np.r_[9:18, 0:9, 18:34], plain["action"] < 34
    assert (swapped["action"][discards] == tiles[plain["action"][discards]]).all()
    assert (swapped["obs"][:, :5] == plain["obs"][:, :5, tiles]).all() and (swapped["reward"] == plain["reward"]).all()


def test_filters_encodings_and_gzip(events):
    Path("game.gz").write_bytes(gzip.compress(Path(write(events)).read_bytes()))
    assert set(read_log("game.gz", exclude=["a", "c"])["player"]) == {1, 3}
    assert set(read_log("game.gz", keep=["a"], exclude=["a"])["player"]) == {0}
    assert read_log("game.gz", keep=["nobody"], encoding="extended")["obs"].shape == (0, 215, 34)
    assert read_log("game.gz", keep=["b"], encoding="extended")["obs"].shape[1:] == (215, 34)


def hidden(events):
    def hide(event):
        if event["type"] == "start_kyoku":
            return {**event, "tehais": [hand if seat == 2 else ["?"] * 13 for seat, hand in enumerate(event["tehais"])]}
        return {**event, "pai": "?"} if event["type"] == "tsumo" and event["actor"] != 2 else event

    return list(map(hide, events))


def test_a_log_with_hidden_tiles_gives_its_visible_seat(events):
    seen, whole = read_log(write(hidden(events))), read_log(write(events), keep=["c"])
    np.testing.assert_equal(seen, whole)


def test_bad_logs_are_refused_by_name(events):
    three = [{**event, "tehais": event["tehais"][:3]} if "tehais" in event else event for event in events]
    Path("cut.gz").write_bytes(gzip.compress(Path(write(events)).read_bytes())[:900])
    Path("tenhou.json").write_text('{"log": [], "name": ["a", "b", "c", "d"]}')
    cases = {
        write(three, "three"): "three-player",
        write(hidden(events), "hidden"): "hides",
        write(events[:50], "early"): "cut off",
    }
    illegal = [{**event, "pai": "C"} if event["type"] == "dahai" else event for event in events]
    cases.update({"cut.gz": "cut off", "tenhou.json": "not an mjai log", write(illegal, "illegal"): "not legal"})
    cases[write([*events[:2], {**events[2], "type": "Tsumo"}, *events[3:]], "misspelt")] = "line 3: 'Tsumo' is no"
    for path, message in cases.items():
        with pytest.raises(OfflineError, match=f"^{path}.*{message}"):
            read_log(path, oracle=True)
