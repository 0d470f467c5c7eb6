"""A DI-engine policy that does what its Algorithm declares, for algorithms that DI-engine has no class for."""

from typing import Any, ClassVar

import torch
from ding.model import model_wrap
from ding.policy import Policy
from ding.utils.data import default_collate, default_decollate
from torch import nn
from torch.optim import Optimizer

from ding_ext.algorithms.adapter import adapter_of, builder_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.engine import Engine, parameters_of
from ding_ext.algorithms.settings import check_values
from ding_ext.errors import SettingError
from ding_ext.patches import Patches
from ding_ext.tree import map_tree


class DeclaredPolicy(Policy):
    config: dict[str, Any] = {}
    _algorithm_class: ClassVar[type[Algorithm]]
    _model_type: ClassVar[str]

    def __init__(self, cfg: Any, model: nn.Module | None = None, enable_field: list[str] | None = None) -> None:
        builder_of(self._algorithm_class).check(cfg)
        self._forward_learn_cnt = 0
        super().__init__(cfg, model, enable_field)

    @classmethod
    def declare(cls, algorithm_class: type[Algorithm], model_type: str) -> None:
        """Say which algorithm this class runs, and the name of its networks in DI-engine's MODEL_REGISTRY."""
        cls._algorithm_class = algorithm_class
        cls._model_type = model_type

    def default_model(self) -> tuple[str, list[str]]:
        return self._model_type, []

    def _create_model(self, cfg: Any, model: nn.Module | None = None) -> nn.Module:
        if model is None and cfg.model.get("type", self._model_type) == self._model_type:
            check_values(self._algorithm_class.settings, cfg, of_model=True)
        model = super()._create_model(cfg, model)
        if not cfg.model.get("import_names"):
            cfg.model.pop("import_names", None)
        return model

    def _init_learn(self) -> None:
        self._learn_model = model_wrap(self._model, wrapper_name="base")
        self._algorithm = builder_of(self._algorithm_class).attach(self)

    def _forward_learn(self, data: Any) -> dict[str, Any]:
        adapter = adapter_of(self._algorithm)
        patches = Patches()
        if self._cfg.multi_gpu:
            patches.add(adapter, "engine", Engine(self._average))
        with patches:
            return adapter.declared_update(data)

    def _average(self, optimizer: Optimizer) -> None:
        self.sync_gradients(nn.ParameterList(each for each in parameters_of(optimizer) if each.grad is not None))

    def _monitor_vars_learn(self) -> list[str]:
        return ["total_loss"]

    def _stateful(self) -> dict[str, Any]:
        parts = {"model": self._model, **vars(self._algorithm)}
        return {name: part for name, part in parts.items() if hasattr(part, "load_state_dict")}

    def _state_dict_learn(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._stateful().items()}
        return {**state, "updates": self._forward_learn_cnt}

    def _load_state_dict_learn(self, state_dict: dict[str, Any]) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state_dict[name])
        self._forward_learn_cnt = state_dict["updates"]

    def _init_eval(self) -> None:
        self._eval_model = model_wrap(self._model, wrapper_name="base")
        if "learn" not in self._enable_field:
            self._algorithm = builder_of(self._algorithm_class).attach(self)

    @torch.no_grad()
    def _forward_eval(self, data: dict[int, Any]) -> dict[int, Any]:
        adapter = adapter_of(self._algorithm)
        if adapter.memory is not None:
            raise SettingError(
                f"{adapter.name} is recurrent, and its eval mode keeps a state only if make_policy built it and it has "
                "been given a fetcher. Use OfflineEvaluator, or load_policy(policy).predict(obs, state=state)."
            )
        self._eval_model.eval()
        if adapter.pictures is not None:
            adapter.pictures.encoder.eval()
        obs = map_tree(lambda values: values.to(self._device), default_collate(list(data.values()), cat_1dim=False))
        actions = self._algorithm.act(adapter.encoded(obs)).cpu()
        return dict(zip(data, default_decollate({"action": actions}), strict=True))

    def _init_collect(self) -> None:
        """There is nothing to set up, but DI-engine enables this mode by default."""

    def _forward_collect(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} is an offline policy, and does not collect.")

    _process_transition = _get_train_sample = _forward_collect
