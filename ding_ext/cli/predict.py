"""`ding-ext predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ding_ext.atomic import atomically, require_new
from ding_ext.cli import console
from ding_ext.data.formats.paths import located
from ding_ext.errors import DataError, warn
from ding_ext.run.layout import described


def predict(
    run: Path,
    source: str,
    target: Path,
    checkpoint: str,
    module: str | None,
    baseline: str | None,
    keep: Sequence[str],
    episode: str | None,
    subset: str | None,
    query: str | None,
    **choices: Any,
) -> None:
    """`choices` are those of a `Decider`. Mistakes are refused before the slow imports."""
    from ding_ext.data.formats.table_writer import kind_of, write_table

    kind_of(target)
    if not run.is_file():
        described(run)
    located([source])
    require_new(target)
    console.limit_threads(1)
    console.import_di_engine()
    from ding_ext.acting.deciding.decider import Decider
    from ding_ext.acting.deciding.files import Tally, decided, wanted_columns
    from ding_ext.data.formats.batches import batches_of
    from ding_ext.run.trained import load_policy
    from ding_ext.settings import source_of

    other = None if baseline is None else load_policy(*source_of(baseline)).actor
    decider, tally = Decider(load_policy(run, checkpoint, module=module).actor, baseline=other, **choices), Tally()
    batches = batches_of([source], *wanted_columns(decider), subset, query)
    with atomically(target.absolute()) as draft:
        write_table(
            draft, decided(decider, batches, [name for each in keep for name in each.split(",")], episode, tally)
        )
        if tally.failed == tally.rows > 0:
            raise DataError(f"No row of {source} could be decided. {tally.first_error}")
        require_new(target)  # it may have appeared meanwhile
    lines = [f"Wrote {tally.rows - tally.failed:,} decisions to {target}."]
    if tally.unfamiliar:
        names = ", ".join(f"{name} ({count:,})" for name, count in tally.strange.most_common(3))
        lines.append(
            f"{tally.unfamiliar:,} rows are unlike the log's, in {names}. Their fallback is: {choices['fallback']}."
        )
    console.print_lines(lines)
    if tally.failed:
        warn(f"{tally.failed:,} of {tally.rows:,} rows have an error, and no action. {tally.first_error}")
