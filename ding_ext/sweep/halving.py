"""How long each candidate of `train` runs: all have a first round, and of those that race only the winner goes on."""

from collections.abc import Collection, Mapping, Sequence

from ding_ext.algorithms.adapter import builder_of
from ding_ext.algorithms.grids import Option
from ding_ext.algorithms.registry import entry_named
from ding_ext.run.assessment import Assessment, Assessor
from ding_ext.settings import Settings, settings_of
from ding_ext.sweep.candidates import beats, ranked
from ding_ext.sweep.plan import Plan, Trial, trial_name

#: A race is decided after this share of a run's updates, and its winner is scored at this many evenly spaced ones.
_FIRST_ROUND, _CHECKPOINTS = 1 / 4, 6


def trials_for(options: Sequence[Option], settings: Settings, seed: int, rows: int | None) -> list[Trial]:
    """`rows` is None for a stream, whose length is not known."""
    lengths = [_usual_steps(option, rows) for option in options]
    if "steps" in settings.model_fields_set:
        lengths = [max(min(each, settings.steps), each * settings.steps // max(lengths)) for each in lengths]
    trials = []
    for option, steps in zip(options, lengths, strict=True):
        own = dict(option.settings)
        trial = Trial(name=trial_name(option.policy, own, seed), policy=option.policy, settings=own, seed=seed)
        if not settings.stream_epochs or "steps" in settings.model_fields_set:  # or else the epochs set the length
            trial.steps = steps
            if option.races and steps >= _CHECKPOINTS:
                trial.steps, trial.full_steps = int(steps * _FIRST_ROUND), steps
                trial.score_every = steps // _CHECKPOINTS
        trials.append(trial)
    return trials


def _usual_steps(option: Option, rows: int | None) -> int:
    """A small log gets no more than an update a row, or the usual 10,000."""
    usual = settings_of({"offline": builder_of(entry_named(option.policy).algorithm).offline_defaults}).steps
    return min(usual, option.most_steps or usual, max(rows or usual, Settings().steps))


def promote(
    plan: Plan, scored: Mapping[str, Sequence[Assessment]], failed: Collection[str], assessor: Assessor
) -> list[Trial]:
    """Decide each race whose runs have all been scored or have failed. Return the runs that are dropped."""
    dropped = []
    for policy in dict.fromkeys(trial.policy for trial in plan.trials):
        race = [trial for trial in plan.trials if trial.policy == policy and trial.full_steps]
        if not race or not all(trial.name in scored or trial.name in failed for trial in race):
            continue
        looks = [scored[trial.name][-1] for trial in race if trial.name in scored]
        if not looks:
            continue
        winner = next((each for each in ranked(looks[1:]) if beats(each, looks[0], assessor)), looks[0])
        for trial in race:
            if trial.name == winner.run.name:
                trial.steps = trial.full_steps
            elif trial.name in scored:
                dropped.append(trial)
            trial.full_steps = None
        plan.save()
    return dropped
