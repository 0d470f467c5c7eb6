"""What a user is told when Weights & Biases has no key."""

import pytest
import wandb
from wandb.sdk.lib.apikey import write_key

from ding_ext.atomic import LOCK
from ding_ext.errors import RunError
from ding_ext.run.tracking import Tracker


def with_no_terminal(**_):
    raise wandb.errors.UsageError("api_key not configured (no-tty). call wandb.login(key=[your_api_key])")


def with_a_long_key_at_the_prompt(**_):
    write_key(None, "k" * 86, api=object())


@pytest.mark.parametrize("init", [with_no_terminal, with_a_long_key_at_the_prompt])
def test_the_advice_is_the_variable_as_login_refuses_todays_keys(init, monkeypatch, tmp_path):
    monkeypatch.setattr(wandb, "init", init)
    (tmp_path / LOCK).touch()
    with pytest.raises(RunError, match="Set WANDB_API_KEY") as caught:
        Tracker("project", tmp_path, {})
    assert "login" not in str(caught.value)
