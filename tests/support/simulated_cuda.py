"""A CUDA device backed by CPU memory. It computes real values, rejects mixed devices, and counts host syncs.

A tensor is "on the GPU" if its storage has a flag. A dispatch mode checks the flags and propagates them
to results, and flagged tensors report `cuda:0`, so wtaflow takes its CUDA branches.

It does not simulate:
- speed, memory, or the results of CUDA's own kernels: the CPU computes all, by its own autocast rules;
- races between streams, such as reading an asynchronous copy too early;
- `torch.compile`, NCCL, or a second GPU;
- mixed devices inside a backward pass, where PyTorch's C++ creates tensors without flags;
- a sync inside an operator that is not listed in `SYNCHRONIZING_OPERATORS`.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # Imported under the patches, it would keep references to them.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
TENSOR_BASE = torch._C.TensorBase
"""The original implementations of the methods that the simulation replaces."""
SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "nonzero", "bincount", "equal", "_unique2", "masked_select"}
"""Operators whose result, or its size, the host must wait for."""
INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
CROSS_DEVICE_OPERATORS = {"copy_", "set_", "_has_compatible_shallow_copy_type"}


def is_on_gpu(tensor):
    return getattr(TENSOR_BASE.untyped_storage(tensor), "is_on_gpu", False)


def list_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class SimulatedGpu(TorchDispatchMode):
    """`waits` counts host syncs by (cause, file, line), and `operators` the GPU's work by name."""

    def __init__(self):
        super().__init__()
        self.waits = Counter()
        self.operators = Counter()

    def record_sync(self, cause):
        frame = sys._getframe()
        while "torch" in Path(frame.f_code.co_filename).parts or frame.f_code.co_filename == __file__:
            frame = frame.f_back
        self.waits[cause, Path(frame.f_code.co_filename).name, frame.f_lineno] += 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        kwargs = dict(kwargs or {})
        inputs = list_tensors(args, kwargs)
        uses_gpu = any(map(is_on_gpu, inputs))
        if uses_gpu:
            self.operators[name] += 1
            self._check_operator(operator, name, args, inputs)
        if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
            kwargs["device"] = CPU
            uses_gpu = True
        if uses_gpu and kwargs.get("generator") is not None:
            raise RuntimeError(f"{operator}: a tensor on cuda:0 cannot be filled by a CPU generator")
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        result = operator(*args, **kwargs)
        for tensor in list_tensors(result) if uses_gpu and name != "copy_" else ():
            TENSOR_BASE.untyped_storage(tensor).is_on_gpu = True
        return result

    def _check_operator(self, operator, name, args, inputs):
        # A CPU tensor without dimensions counts as a number, except where tensors are stacked or written to.
        on_host = [tensor for tensor in inputs if not is_on_gpu(tensor) and (tensor.ndim or name == "stack")]
        first = operator._schema.arguments[0].alias_info
        if first and first.is_write:
            on_host += [tensor for tensor in list_tensors(args[0]) if not is_on_gpu(tensor)]
        is_blocking_copy = name == "copy_" and on_host and not any(args[2:])
        if name in SYNCHRONIZING_OPERATORS or is_blocking_copy:
            self.record_sync(name)
        if name in INDEXING_OPERATORS and is_on_gpu(args[0]):  # Host indices are allowed, and synchronize.
            indices = list_tensors(args[1])
            if any(not is_on_gpu(index) or index.dtype == torch.bool for index in indices):
                self.record_sync(name)
            on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
        if name == "cat":
            on_host = [tensor for tensor in on_host if tensor.shape != (0,)]
        is_backward = torch._C._current_graph_task_id() != -1
        if on_host and name not in CROSS_DEVICE_OPERATORS and not is_backward:
            raise RuntimeError(f"{operator}: expected all tensors on one device, but found cuda:0 and cpu")
        if name in ("_int_mm", "_scaled_mm"):
            _check_cublas(name, *args[:2])


def _check_cublas(name, rows, weight):
    multiple = 8 if name == "_int_mm" else 16
    if rows.shape[1] % multiple or weight.shape[1] % multiple or (name == "_int_mm" and len(rows) <= 16):
        raise RuntimeError(f"{name}: cuBLAS does not take the sizes {rows.shape} and {weight.shape}")
    if name == "_scaled_mm" and (rows.stride(1) != 1 or weight.stride(0) != 1):
        raise RuntimeError(f"{name}: cuBLAS multiplies only a row-major by a column-major matrix")


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, to_gpu):
        context.from_gpu = is_on_gpu(tensor)
        copy = tensor.clone()
        TENSOR_BASE.untyped_storage(copy).is_on_gpu = to_gpu
        return copy

    @staticmethod
    def backward(context, gradient):
        return _Transfer.apply(gradient, context.from_gpu), None


def _create_tensor_methods(gpu):
    def to(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if tensor.is_meta or (device is not None and device.type == "meta"):
            return TENSOR_BASE.to(tensor, *args, **kwargs)
        if device is not None and (device.type == "cuda") != is_on_gpu(tensor):
            if not non_blocking:
                gpu.record_sync(f"copy to {device.type}")
            tensor = _Transfer.apply(tensor, device.type == "cuda")
        return TENSOR_BASE.to(
            tensor, dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format
        )

    def numpy(tensor, *, force=False):
        if is_on_gpu(tensor) and not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return TENSOR_BASE.numpy(to(tensor, CPU), force=force)

    def deepcopy(tensor, memo, original=torch.Tensor.__deepcopy__):
        if not is_on_gpu(tensor):
            return original(tensor, memo)
        return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))

    return {
        "device": property(lambda tensor: CUDA if is_on_gpu(tensor) else TENSOR_BASE.device.__get__(tensor)),
        "is_cuda": property(is_on_gpu),
        "is_cpu": property(lambda tensor: tensor.device == CPU),
        "to": to,
        "cpu": lambda tensor: to(tensor, CPU),
        "cuda": lambda tensor, _=None: to(tensor, CUDA),
        "numpy": numpy,
        "tolist": lambda tensor: TENSOR_BASE.tolist(to(tensor, CPU)),
        "pin_memory": lambda tensor: tensor.clone(),
        "new_tensor": lambda tensor, data: torch.tensor(data, dtype=tensor.dtype, device=tensor.device),
        "__deepcopy__": deepcopy,
    }


def _wrap_tensor_factory(create):
    def create_on_device(*args, device=None, **kwargs):
        tensor = create(*args, **kwargs)
        return tensor if device is None else tensor.to(device)

    return create_on_device


def _group_by_simulated_device(
    tensor_lists, with_indices, original=torch._C._group_tensors_by_device_and_dtype
):
    """Optimisers and clipping ask C++ where their tensors are."""
    groups = original(tensor_lists, with_indices)
    return {(lists[0][0].device, dtype): (lists, indices) for (_, dtype), (lists, indices) in groups.items()}


def _redirect_autocast(function, index):
    """Substitute CPU autocast for CUDA's. `index` is the position of the device type argument."""

    def call_with_cpu(*args, **kwargs):
        name = args[index] if len(args) > index else kwargs.pop("device_type", "cuda")
        return function(*args[:index], "cpu" if name == "cuda" else name, *args[index + 1 :], **kwargs)

    return call_with_cpu


@contextmanager
def simulate_cuda(capability=(9, 0)):
    """Yield a `SimulatedGpu`. Capability 9.0 is a Hopper card, with float8, and 8.0 an Ampere, with int8."""
    gpu = SimulatedGpu()
    generator = torch.Generator()
    replacements = {
        torch.Tensor: _create_tensor_methods(gpu),
        torch: {
            "tensor": _wrap_tensor_factory(torch.tensor),
            "as_tensor": _wrap_tensor_factory(torch.as_tensor),
            "is_autocast_enabled": _redirect_autocast(torch.is_autocast_enabled, 0),
            "get_autocast_dtype": _redirect_autocast(torch.get_autocast_dtype, 0),
        },
        torch._C: {"_group_tensors_by_device_and_dtype": _group_by_simulated_device},
        torch.autocast: {"__init__": _redirect_autocast(torch.autocast.__init__, 1)},
        torch.accelerator: {"current_accelerator": lambda *_, **__: None, "is_available": lambda: False},
        torch.cuda: {
            "_lazy_init": lambda: None,
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "device_count": lambda: 1,
            "device": lambda _: nullcontext(),
            "is_bf16_supported": lambda **_: capability >= (8, 0),
            "get_device_capability": lambda *_: capability,
            "get_device_properties": lambda _: SimpleNamespace(total_memory=80e9),
            "Event": mock.Mock,
            "current_stream": mock.Mock(),
            "is_current_stream_capturing": lambda: False,
            "default_generators": (generator,),
            "get_rng_state": lambda *_, **__: generator.get_state(),
            "set_rng_state": lambda state, *_, **__: generator.set_state(state),
        },
    }
    with ExitStack() as patches:
        for owner, attributes in replacements.items():
            for name, value in attributes.items():
                patches.enter_context(mock.patch.object(owner, name, value))
        yield patches.enter_context(gpu)
