"""What `--device` comes to on this host."""

import torch

from ding_ext.errors import SettingError


def uses_cuda(device: str) -> bool:
    if device == "cuda" and not torch.cuda.is_available():
        why = "This build of torch has no CUDA" if torch.version.cuda is None else "torch finds no GPU on this host"
        raise SettingError(f"--device cuda needs a GPU. {why}. Use --device cpu or auto.")
    return device != "cpu" and torch.cuda.is_available()


def device_name(cuda: bool) -> str:
    if cuda:
        return f"cuda:{torch.cuda.current_device()}"
    threads = torch.get_num_threads()
    return f"the CPU ({threads} thread{'s' * (threads > 1)})"
