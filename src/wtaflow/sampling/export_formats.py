"""The file formats of an exported sampler. Each is written, and read back for validation."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_flatten_with_path, tree_leaves

from wtaflow.errors import WtaflowError, get_first_line, import_extra, require

INPUT_NAMES = ("noise", "code", "conditions")


class ExportFormat(Protocol):
    """An export file format."""

    companions: tuple[str, ...]
    """The suffixes of any further files that `write` may create beside the main one."""

    def write(self, program: ExportedProgram, path: Path) -> None:
        """Write the program without its stack traces, which hold local paths."""

    def read(self, path: Path) -> Callable[..., Tensor]:
        """Return the file as a function from the program's inputs to its samples."""


class Pt2Format:
    """PyTorch's own archive."""

    companions: tuple[str, ...] = ()

    def write(self, program: ExportedProgram, path: Path) -> None:
        for module in program.graph_module.modules():
            if isinstance(module, fx.GraphModule):
                for node in module.graph.nodes:
                    node.meta = {key: value for key, value in node.meta.items() if key == "val"}
        # PyTorch's archive writer aborts the process if a write fails, so it writes to memory.
        archive = io.BytesIO()
        torch.export.save(program, archive)
        path.write_bytes(archive.getbuffer())

    def read(self, path: Path) -> Callable[..., Tensor]:
        return torch.export.load(path).module()


class OnnxFormat:
    """ONNX, with an input for each tensor, such as "conditions.camera.front"."""

    companions: tuple[str, ...] = (".data",)  # An ONNX file holds 2 GB at most, so large weights go here.

    def __init__(self) -> None:
        self.optimizer = import_extra("onnxscript.optimizer", "onnx")
        self.passes = import_extra("onnx_ir.passes.common", "onnx")
        self.runtime = import_extra("onnxruntime", "onnx")

    def write(self, program: ExportedProgram, path: Path) -> None:
        inputs = dict(zip(INPUT_NAMES, program.example_inputs[0], strict=False))
        key_paths: list[Any] = [key_path for key_path, _ in tree_flatten_with_path(inputs)[0]]
        names = [".".join(str(entry.key) for entry in key_path) for key_path in key_paths]
        try:
            converted: Any = torch.onnx.export(
                program, input_names=names, output_names=["samples"], optimize=False, verbose=False
            )
        except torch.onnx.OnnxExporterError as error:
            cause: Any = error.__cause__ or error  # The exporter's own message only names the stage.
            raise WtaflowError(
                f"This network cannot be written as ONNX, so try .pt2: {get_first_line(cause)}"
            ) from error
        # The full optimiser takes time quadratic in the steps, and a runtime has its own. What the steps
        # repeat is merged before constants are folded, or each step would store its own transposed weights.
        self.passes.CommonSubexpressionEliminationPass()(converted.model)
        self.optimizer.fold_constants(converted.model)
        self.optimizer.remove_unused_nodes(converted.model)
        graph = converted.model.graph
        for node in graph.all_nodes():
            node.metadata_props.clear()
        for value in (*graph.inputs, *graph.outputs):
            value.shape = value.shape.copy()
            value.shape[0] = "batch"
        converted.save(path)

    def read(self, path: Path) -> Callable[..., Tensor]:
        session = self.runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def run(*inputs: Any) -> Tensor:
            pairs = zip(session.get_inputs(), tree_leaves(inputs), strict=True)
            (samples,) = session.run(None, {input_info.name: values.numpy() for input_info, values in pairs})
            return torch.from_numpy(samples)

        return run


FORMATS: dict[str, Callable[[], ExportFormat]] = {".pt2": Pt2Format, ".onnx": OnnxFormat}


def get_export_format(path: Path) -> ExportFormat:
    """Return the format that a file's suffix names, or raise `WtaflowError` if it cannot be written."""
    require(path.suffix in FORMATS, f"{path} must end in .pt2, for PyTorch, or in .onnx, for ONNX.")
    return FORMATS[path.suffix]()
