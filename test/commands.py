"""Runs `ding-ext` in this process, which saves importing DI-engine each time."""

import contextlib
import io
import json
import logging
import re
import sys
import warnings
from unittest import mock

from ding_ext.cli.main import main


def call(*arguments):
    """The exit code, what it printed, and what it said on stderr."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["ding-ext", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        warnings.catch_warnings(),
    ):
        try:
            main()
        except SystemExit as end:
            code = end.code
    logging.disable(logging.NOTSET)
    return code, out.getvalue(), err.getvalue()


def succeed(*arguments):
    code, out, err = call(*arguments)
    assert not code, err
    return json.loads(out) if "--json" in arguments else out


def refuse(*arguments, after_warnings=False):
    code, _, err = call(*arguments)
    err = re.sub(r"^(warning: .*\n)*", "", err) if after_warnings else err
    assert code and err.startswith("error: ") and err.count("\n") <= 2, err
    return err
