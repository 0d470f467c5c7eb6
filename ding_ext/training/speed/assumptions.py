"""What a recorded update takes as fixed, so that it is recorded again when the policy is changed between updates."""

import operator
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ding_ext.algorithms.base import Algorithm
from ding_ext.torch_internals import has_gradient_hooks, has_hooks, member_tables
from ding_ext.training.traversal import containers, find, modules_of, named_buffers, named_parameters


class Contents:
    """The very objects that some dicts and lists hold. They are checked at every update, and most are empty."""

    def __init__(self, holders: list[Any]) -> None:
        self._holders = list({id(holder): holder for holder in holders}.values())
        self.renew()

    def renew(self) -> None:
        self._empty = [holder for holder in self._holders if not holder]
        self._views = [holder.values() if isinstance(holder, dict) else holder for holder in self._holders if holder]
        self._values = list(chain.from_iterable(self._views))

    def hold(self) -> bool:
        if any(self._empty) or sum(map(len, self._views)) != len(self._values):
            return False
        return all(map(operator.is_, chain.from_iterable(self._views), self._values))

    def new_names(self) -> list[str]:
        """Return the keys whose values were not there before."""
        items = [
            item for each in self._holders for item in (each.items() if isinstance(each, dict) else enumerate(each))
        ]
        if len(items) == len(self._values):
            keys = [key for (key, value), before in zip(items, self._values, strict=True) if value is not before]
        else:
            known = set(map(id, self._values))
            keys = [key for key, value in items if id(value) not in known]
        return [key for key in keys if isinstance(key, str)]


class Assumptions:
    """Every attribute of the policy and its layers, and where its tensors lie."""

    def __init__(self, algorithm: Algorithm) -> None:
        policy = algorithm.policy
        self._modules = modules_of(policy)
        self.tensors = {**find(policy, Tensor), **named_parameters(policy), **named_buffers(policy)}
        groups = [optimizer.param_groups for optimizer in find(policy, Optimizer).values()]
        layers = [table for layer in self._modules for table in (vars(layer), *member_tables(layer))]
        fixed = [*layers, *containers(algorithm.cfg), *groups, *(group["params"] for each in groups for group in each)]
        #: A step reads its optimiser's options as it runs. So they and their schedulers may change between updates.
        self.rates = [*chain(*groups), *containers(list(find(policy, LRScheduler).values()))]
        known = set(map(id, [*fixed, *self.rates]))
        self._fixed = Contents(fixed)
        self._counting = Contents([holder for holder in containers(policy) if id(holder) not in known])
        self._places = self._tensor_places()

    def renew(self) -> None:
        """Accept what has changed outside the layers and the config."""
        self._counting.renew()

    def hold(self) -> bool:
        return self._fixed.hold() and self._counting.hold() and self._places == self._tensor_places()

    def new_names(self) -> list[str]:
        return [*self._fixed.new_names(), *self._counting.new_names()]

    def hooked(self) -> bool:
        return any(map(has_gradient_hooks, self.tensors.values())) or any(map(has_hooks, self._modules))

    def _tensor_places(self) -> list[Any]:
        return [(each.data_ptr(), each.requires_grad, has_gradient_hooks(each)) for each in self.tensors.values()]
