"""Choosing a device, and copying tensors to and from it asynchronously."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from wtaflow.errors import WtaflowError, get_first_line

_DEVICE_LOCKS: dict[torch.device, AbstractContextManager[object]] = {}


def choose_device(name: str = "auto") -> torch.device:
    """Return the device of this name, or raise `WtaflowError`. "auto" is an accelerator if there is one."""
    if name in ("auto", "cuda") and torch.cuda.is_available():  # Under torchrun, this process's own.
        return torch.device("cuda", torch.cuda.current_device())
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise WtaflowError(f"The device '{name}' cannot be used: {get_first_line(error)}") from error


def get_device_lock(device: torch.device) -> AbstractContextManager[object]:
    """Return the lock to hold while temporarily changing a network's mode, weights or offsets.

    Threads on one device would share its processors anyway, so there is one lock for each device.
    """
    if torch.compiler.is_compiling():
        return nullcontext()
    return _DEVICE_LOCKS.setdefault(device, threading.RLock())


def is_asynchronous(device: torch.device) -> bool:
    """Return whether the host can queue the next step while the device runs the current one."""
    return device.type == "cuda"


def copy_to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `values` on `device`, without waiting for the work that the device has queued."""
    is_upload = values.is_cpu and device.type == "cuda"
    return values.pin_memory().to(device, non_blocking=True) if is_upload else values.to(device)


def start_copy_to_host(values: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start a copy to the host, and return a function that waits for only that copy and returns it."""
    if values.device.type != "cuda":
        return values.cpu
    copy = values.to("cpu", non_blocking=True)
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(values.device))

    def wait_for_copy() -> torch.Tensor:
        event.synchronize()
        return copy

    return wait_for_copy
