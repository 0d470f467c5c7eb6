"""Follows a page of the docs as a reader would, in the working folder, with fewer steps and smaller logs.

Every `sh` and `python` block runs, unless `<!-- not run: why -->` stands above it. A Python block that begins with
`# NAME.py` is saved as that file. A block under `<!-- printed -->` must be in the last command's output.
"""

import os
import re
import runpy
import shlex
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from commands import succeed
from jobs import Command, forked_ditask
from served import Server

from dizoo_examples import dryer, fares

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?s)(?:<!-- ([^\n]*) -->\n)?```(\w+)\n(.*?)```")

#: Each pattern's number is replaced, in commands and in Python alike.
SMALLER = {
    r"(--online-steps )\d+": 12,
    r"(--steps |\bsteps=|max_step=)[\d_]+": 3,
    r"(--resume .*--steps )\d+": 5,
    r"(--episodes )\d+": 6,
    r"(--seeds )\d+": 1,
    r"(trips = np.arange\()\d+": 12,
}
SETTINGS = [f"--set=offline.{each}" for each in ("fqe_steps=2", "model_steps=2", "eval_episodes=1")]
#: What a command gets, unless it has that flag.
DEFAULTS = {"train": "--steps=3", "sweep": "--steps=3", "collect": "--episodes=6"}
EXAMPLES = {
    "dizoo_examples.fares": lambda: mock.patch.object(fares.make_log, "__defaults__", (50, 0)),
    "dizoo_examples.dryer": lambda: mock.patch.object(dryer, "play", partial(small_plant, dryer.play)),
}


def small_plant(play, controller, seed=0, **_):
    return play(controller, dryers=10, steps=30, seed=seed)


def shrunk(text):
    for pattern, number in SMALLER.items():
        text = re.sub(pattern, rf"\g<1>{number}", text)
    return text


class Reader(ExitStack):
    """Without `forks`, a command that would start other processes is only parsed, and `train` is given a policy."""

    def __init__(self, forks):
        super().__init__()
        self._forks, self._server, self._output = forks, None, ""
        self.patch = self.enter_context(pytest.MonkeyPatch.context())
        self.patch.syspath_prepend(Path.cwd())
        self.patch.setenv("STEPS", "3")
        self.patch.setenv("NO_PROXY", "127.0.0.1")
        for folder in ("config", "dizoo_examples", "test"):
            Path(folder).symlink_to(ROOT / folder)

    def follow(self, page):
        for note, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
            if note == "printed":
                assert text in self._output
            elif language == "python" and not note:
                self._python(shrunk(text), page)
            elif language == "sh" and not note:
                for line in shrunk(text.replace("\\\n", "")).splitlines():
                    print("$", line)
                    self._command([word for word in shlex.split(line, comments=True) if not word.startswith("OMP_")])

    def _python(self, code, page):
        if name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code)
            return
        if self._server:
            code = code.replace("127.0.0.1:8000", f"127.0.0.1:{self._server.port}")
        exec(compile(code, page.name, "exec"), {"__name__": "__main__"})

    def _command(self, words):
        match words:
            case ["pip", "install", *wanted]:
                extras = ",".join(re.findall(r"\[(.*)\]", " ".join(wanted))).split(",")
                assert all(f'"{extra}": [' in (ROOT / "setup.py").read_text() for extra in filter(None, extras))
            case ["ding-ext", "serve", run, *flags, "&"]:
                flags = ["0" if flag == "8000" else flag for flag in flags]
                self._server = self.enter_context(Server(run, *flags))
            case ["kill", *_]:
                self._server.kill()
            case ["ding-ext", *arguments]:
                self._output = succeed(*self._completed(arguments))
            case ["ditask", *flags]:
                if self._forks:
                    with Command(forked_ditask, *flags, "--startup-interval=0") as command:
                        assert command.wait() == 0, command.output
            case ["python", "-m", module, *arguments]:
                self._example(module, arguments)
            case ["python", script]:
                runpy.run_path(os.path.realpath(script), run_name="__main__")
            case _:
                raise AssertionError(f"The tests cannot run {words}.")

    def _completed(self, arguments):
        command, given = arguments[0], set(arguments)
        if not self._forks and (command == "sweep" or "--learners" in given):
            return [*arguments, "--help"]  # an unknown flag is refused before that is answered
        chooses = command == "train" and arguments[1] == "--data" and not given & {"--policy", "--init-from"}
        added = ["--policy=iql"] if chooses and not self._forks else []
        if command in DEFAULTS and DEFAULTS[command].partition("=")[0] not in given:
            added.append(DEFAULTS[command])
        if command == "train":
            added.append("--set=offline.horizon=5")
        if "--online-steps" in given:
            added.append("--set=offline.online_warm_up=8")
        return [*arguments, *added, *(SETTINGS if command in ("train", "sweep") else [])]

    def _example(self, module, arguments):
        """Run its `__main__` part in the imported module, where the sizes are patched."""
        names = vars(sys.modules[module])
        main = Path(names["__file__"]).read_text().partition('if __name__ == "__main__":')[2]
        with EXAMPLES[module](), mock.patch.object(sys, "argv", [module, *arguments]):
            exec("if True:" + main, dict(names))
