"""Copies to a GPU that do not wait for it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def send(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`values.to(device)`, which from ordinary memory would wait for all the work that the GPU has queued."""
    if device.type == "cuda" and values.is_cpu:
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def send_all(batch: Any, device: torch.device) -> Any:
    """Send each tensor of a batch that was made on the host."""
    return batch if device.type == "cpu" else tree_map_only(torch.Tensor, partial(send, device=device), batch)


def start_uploads(chunks: Iterator[Any], device: torch.device) -> Iterator[tuple[Any, Any]]:
    """For the background thread: pin each chunk and start its copy on a side stream."""
    if device.index is not None:
        torch.cuda.set_device(device)  # a new thread is on GPU 0, and pinning memory would open that one too
    # torch hands out each priority's 32 streams in turn, and graphs are captured on one of the usual priority.
    stream = torch.cuda.Stream(device, priority=-1)
    for chunk in chunks:
        with torch.cuda.stream(stream):
            sent = send_all(chunk, device)
            copied = stream.record_event()
        yield sent, copied


def finish_upload(upload: tuple[Any, Any], device: torch.device) -> Any:
    """For the consumer: make its stream wait for the copy, and keep the memory until that stream is done with it."""
    chunk, copied = upload
    stream = torch.cuda.current_stream(device)
    stream.wait_event(copied)
    tree_map_only(torch.Tensor, lambda values: values.record_stream(stream), chunk)
    return chunk
