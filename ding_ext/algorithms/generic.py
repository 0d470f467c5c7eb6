"""For a policy that no Algorithm describes. It gets the fetcher's batch as it is, and runs its own update."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only
from treevalue import TreeValue

from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import BatchSpec, aligned, treetensor


class Generic(Algorithm):
    policy_class = object
    actions = "both"
    batch_spec = BatchSpec(columns=())


class GenericAdapter(Adapter, of=Generic):
    takes_images = True

    def stock_batch(self, data: Any) -> Any:
        return treetensor(tree_map_only(Tensor, aligned, data.json())) if isinstance(data, TreeValue) else data
