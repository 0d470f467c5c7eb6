"""Faults of DI-engine's policies that no form of the batch can avoid. They are mended on the object, not the class."""

from typing import Any

from ding.model.wrapper.model_wrappers import IModelWrapper
from ding.policy import BCQPolicy
from ding.policy import CQLPolicy as StockCQLPolicy

from ding_ext.errors import SettingError


class CQLPolicy(StockCQLPolicy):
    """DI-engine's CQL, with a Lagrange mode that starts."""

    config: dict[str, Any] = {}

    def _init_learn(self) -> None:
        learn = self._cfg.learn
        if learn.with_lagrange and learn.lagrange_thresh <= 0:
            raise SettingError("policy.learn.with_lagrange needs a positive policy.learn.lagrange_thresh.")
        self._lagrange_thresh = learn.lagrange_thresh  # the stock class reads it one line before it sets it
        super()._init_learn()


class ColumnValues(IModelWrapper):
    """Gives BCQ's values as (B, 1). Its target has that shape, and against (B,) the TD error would be (B, B)."""

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        output = self._model.forward(*args, **kwargs)
        if "q_value" in output:
            output["q_value"] = [value.reshape(-1, 1) for value in output["q_value"]]
        return output


def mend(policy: Any) -> None:
    learn = getattr(type(policy), "_forward_learn", None)
    if learn is BCQPolicy._forward_learn and not isinstance(policy._learn_model, ColumnValues):
        policy._learn_model = ColumnValues(policy._learn_model)
    if learn is StockCQLPolicy._forward_learn and not policy._twin_critic:
        raise SettingError("DI-engine's CQL takes rows for critics without policy.model.twin_critic. Set it to True.")
