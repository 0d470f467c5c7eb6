"""A policy's greedy action as a function of tensors alone. The `Actor` calls it, and an export is its trace."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ding_ext.algorithms.acting import greedy
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.errors import SettingError
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK
from ding_ext.tree import Tree, map_tree, slice_rows


class Greedy:
    def __init__(self, algorithm: Algorithm, processor: Processor) -> None:
        self._algorithm, self._adapter, self._processor = algorithm, adapter_of(algorithm), processor
        #: The steps that the policy looks at; 0 for one observation.
        self.window = self._adapter.window
        #: A recurrent policy's.
        self.memory = self._adapter.memory
        #: The return that it is prompted with, if it is; in rewards times `offline.reward_scale`.
        self.target_return = self._adapter.target_return
        self.discrete = processor.actions.discrete if self._adapter.discrete is None else self._adapter.discrete

    def inputs(self, obs: Tree, history: Tree = None) -> Tree:
        """What the model gets, from observations and their history as a log stores them."""
        history = map_tree(torch.clone, history) if self._processor.history else None
        processed = self._processor(map_tree(torch.clone, obs), 2 if self.window else 1, history)
        return self._adapter.encoded(self.on_device(processed))

    def recalled(self, inputs: Tree, memory: Tensor | None) -> tuple[Tree, Tensor | None]:
        """What the policy acts on, and its next state. One that is not recurrent acts on the inputs themselves."""
        if self.memory is None:
            return inputs, None
        outputs, memory = self.memory.recall(slice_rows(inputs, np.s_[:, None]), self.on_device(memory))
        return slice_rows(outputs, np.s_[:, 0]), memory.cpu()

    def on_device(self, tree: Tree) -> Tree:
        return None if tree is None else map_tree(lambda values: values.to(self._algorithm.device), tree)

    def __call__(self, inputs: Tree, given: Mapping[str, Tensor]) -> Tensor:
        """Return actions in the policy's units, for `recalled` inputs.

        `given` has the names of an export's further inputs: `action_mask` and `noise`; for a window, `length`; and
        for a prompted policy, `past_action`, `return_to_go` and `timestep`.
        """
        given = self.on_device(given)
        if self.window:
            return self._on_windows(inputs, given)
        if "noise" in given:
            return self._adapter.act_with_noise(inputs, given["noise"])
        if (actions := greedy(self._algorithm, inputs, given.get(MASK))) is None:
            raise SettingError(f"The eval mode of {self._adapter.name} gives no 'action'.")
        return actions

    def _on_windows(self, inputs: Tree, given: Mapping[str, Tensor]) -> Tensor:
        steps = {"obs": inputs, "length": given["length"]}
        if self.target_return is not None:
            action = self._processor.actions.encode(given["past_action"].clone())
            steps["timestep"] = given["timestep"]
            steps["action"] = action if self.discrete else action.reshape(*steps["timestep"].shape, -1)
            steps["return_to_go"] = given["return_to_go"] * self._processor.spec.objective.scale  # as it was trained
        outputs = self._adapter.act_on_windows(steps)
        if not self.discrete:
            return outputs
        return (outputs.masked_fill(~given[MASK], -torch.inf) if MASK in given else outputs).argmax(1)
