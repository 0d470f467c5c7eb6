"""Imports DI-engine without its notes on optional packages, none of which concerns offline training."""

import contextlib
import gc
import io
import logging
import random
import sys
import warnings


def import_quietly() -> None:
    if "ding.policy" in sys.modules and "ding.framework" in sys.modules:
        return
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(), contextlib.ExitStack() as after:
        after.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        after.callback(random.setstate, random.getstate())  # the import draws from it
        if gc.isenabled():  # there is little to collect, and looking takes a fifth of the time
            after.callback(gc.enable)
            gc.disable()
        warnings.simplefilter("ignore")
        import ding.config
        import ding.framework
        import ding.policy  # noqa: F401
