"""A progress bar for work that comes in stages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def stages() -> Iterator[Callable[[str, int], Callable[[], None]]]:
    """Give a function from a stage's name and steps to what to call after each. It draws only on a terminal."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task, current = bar.add_task("Starting", total=None), object()

        def stage(label: str, steps: int) -> Callable[[], None]:
            done = 0

            def advance() -> None:
                nonlocal current, done
                if current is not advance:  # a stage may be announced before another takes its turn
                    current = advance
                    bar.reset(task, total=steps, description=label)
                done += 1
                bar.update(task, completed=min(done, steps))

            return advance

        yield stage
