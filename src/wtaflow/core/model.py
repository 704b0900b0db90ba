"""FlowModel: a backbone, its flow and, once added, a conditioner."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from wtaflow.core.backbone import Backbone
from wtaflow.core.conditioning import Conditioner, Conditions, Offsets, map_conditions, repeat_for_candidates
from wtaflow.core.flow import Flow
from wtaflow.core.image_format import ImageFormat
from wtaflow.core.labels import check_labels
from wtaflow.core.saving import GUIDE_DIRECTORY, check_destination, write_model_directory
from wtaflow.errors import WtaflowError, require
from wtaflow.runtime import ddp  # noqa: F401  It must be imported before DDP wraps a model.
from wtaflow.runtime.compilation import compile_blocks
from wtaflow.runtime.modules import get_unique_weights


class FlowModel(nn.Module):
    """A flow-matching generator: a backbone, how it was trained and, once added, a pathway for codes.

    `wtaflow.load`, `wtaflow.create` and `wtaflow.wrap` return one.

    Args:
        backbone: The network.
        flow: Its conventions of time and prediction.
        image_format: The format of its decoded samples, or None if they are not images.
        class_names: The names of its classes, in the order of their labels.

    Example:
        >>> model = wtaflow.load("demo").add_codes()
        >>> v = model.velocity(torch.randn(2, 1, 28, 28), 0.5, torch.tensor([3, 7]), torch.randn(2, 8))
    """

    def __init__(
        self,
        backbone: Backbone,
        flow: Flow,
        image_format: ImageFormat | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.flow = flow
        self.image_format = image_format
        self.class_names = None if class_names is None else tuple(class_names)
        self.conditioner: Conditioner | None = None
        self.objective = ""
        """A description of the objective that `train` last used, or "" if it is unknown."""
        self.sampling: dict[str, Any] = {}
        """The default arguments of `sample`, including any `guide`. `save` stores them."""
        self.source_directory: Path | None = None
        """The model directory that it was loaded from, if any. It is not stored."""
        self.selectors: dict[str, Any] = {}
        """The `Selector` that `wta_loss` keeps for each selection that it was given by name."""

    @property
    def device(self) -> torch.device:
        """The device that the weights are on."""
        return next(self.parameters()).device

    @property
    def code_dim(self) -> int:
        """The dimension of a code, or 0 for a model without codes."""
        return 0 if self.conditioner is None else self.conditioner.dim

    def add_codes(self, dim: int = 8, variant: str = "standard") -> Self:
        """Add the pathway for codes in place, and return the model. It has no effect until it is trained.

        Args:
            dim: The dimension of a code.
            variant: "standard" or, for JiT, "patch-tokens", which also adds the code to the image's tokens.

        Raises:
            WtaflowError: If the model already has codes, or its backbone has no such variant.
        """
        require(dim > 0, f"The code dimension must be at least 1, not {dim}.")
        require(self.conditioner is None, f"This model already has codes, of dimension {self.code_dim}.")
        variants = self.backbone.code_variants
        require(variant in variants, f"The code variant of {self.backbone.family} must be one of {variants}.")
        # Built on the CPU, so that a seed gives the same weights on any device.
        conditioner = Conditioner(dim, variant, self.backbone.build_code_pathways(dim, variant))
        self.conditioner = conditioner.to(self.device).train(self.training)
        return self

    def compute_offsets(self, code: Tensor | None, code_scale: float = 1.0) -> Offsets:
        """Return each site's offset for `code` [B, dim], times λ. The result is empty if either is off."""
        if code is None or code_scale == 0:
            return {}
        if self.conditioner is None:
            raise WtaflowError("This model has no codes. Call model.add_codes() first.")
        require(
            code.shape[-1] == self.code_dim,
            f"A code of this model has {self.code_dim} numbers, not {code.shape[-1]}.",
        )
        return self.conditioner(code.view(-1, self.code_dim), code_scale)

    def forward(self, x: Tensor, t: Tensor, labels: Conditions, offsets: Offsets) -> tuple[Tensor, ...]:
        """Return a float32 velocity from each head, the main one first, with the rows of `offsets`."""
        x_repeated = repeat_for_candidates(x, *offsets.values())
        t_repeated = repeat_for_candidates(t, *offsets.values())
        if (
            not self.backbone.repeats_inputs_internally and not torch.compiler.is_exporting()
        ):  # Exports have one code.
            x, t = x_repeated, t_repeated
            labels = map_conditions(lambda rows: repeat_for_candidates(rows, x_repeated), labels)
        outputs = self.backbone(
            self.flow.to_network_state(x, t), self.flow.to_network_time(t), labels, offsets
        )
        return tuple(self.flow.to_velocity(output.float(), x_repeated, t_repeated) for output in outputs)

    def velocity(
        self,
        x: Tensor,
        t: Tensor | float,
        labels: Conditions = None,
        code: Tensor | None = None,
        code_scale: float = 1.0,
    ) -> Tensor:
        """Return the float32 velocity, shaped like `x`, that points from noise towards data (Eq. 6).

        Args:
            x: States [B, ...] in model space.
            t: Their time, as one number or [B], from 0 (noise) to 1 (data).
            labels: One class for each state or, for a wrapped model, its conditions.
            code: [B, dim], or one code for all. Without it, the result is the base model's.
            code_scale: λ, the factor on the code's offsets.

        Raises:
            WtaflowError: If `code` does not match the model or, on a CPU, a label is out of range.
        """
        t = torch.as_tensor(t, dtype=torch.float32, device=x.device).expand(len(x))
        if x.is_cpu and not torch.compiler.is_compiling():  # On a GPU, every step would wait for the check.
            check_labels(self.backbone, labels)
        offsets = self.compute_offsets(code, code_scale)
        require(
            all(len(offset) in (1, len(x)) for offset in offsets.values()),
            f"Give one code, or one for each of the {len(x)} examples.",
        )
        return self(x, t, labels, offsets)[0]

    def compile(self, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Compile the blocks in place with `torch.compile`'s arguments, and return the model.

        The weights keep their names. On a machine without a compiler, the blocks stay as they are.
        """
        compile_blocks(self.backbone.get_profile().get_blocks(), self.device, *args, **kwargs)
        return self

    def count_macs(self) -> int:
        """Return the multiply-accumulates in the matrix products of one example's forward pass."""
        from torch.utils.flop_counter import FlopCounterMode

        x = torch.zeros(1, *self.backbone.shape, device=self.device)
        labels = x.new_zeros(1, dtype=torch.long) if self.backbone.num_classes else None
        code = x.new_zeros(1, self.code_dim) if self.code_dim else None
        with (
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(SDPBackend.MATH),  # The counter does not see inside the CPU's fused attention.
            torch.no_grad(),
            FlopCounterMode(display=False) as counter,
        ):
            self.velocity(x, 0.5, labels, code)
        return counter.get_total_flops() // 2

    def get_stored_weights(self) -> dict[str, Tensor]:
        """Return the weights that a model directory holds, by name. A frozen module's are left out."""
        codes = {} if self.conditioner is None else get_unique_weights(self.conditioner)
        parts = {"backbone": self.backbone.get_stored_weights(), "conditioner": codes}
        return {f"{part}.{name}": value for part, weights in parts.items() for name, value in weights.items()}

    def get_config(self) -> dict[str, Any]:
        """Return the content of config.json, which rebuilds the model without its weights."""
        return {
            "family": self.backbone.family,
            "backbone": asdict(self.backbone.config),
            "flow": asdict(self.flow),
            "codes": self.conditioner and {"dim": self.code_dim, "variant": self.conditioner.variant},
            "images": self.image_format and asdict(self.image_format),
            "class_names": self.class_names,
            "objective": self.objective,
        }

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write a model directory, which `wtaflow.load` reads.

        Args:
            folder: Where to write config.json, model.safetensors and any guide. Other files are kept.
            overwrite: Replace a model that wtaflow saved there.

        Raises:
            WtaflowError: If another program's files would be replaced or, without `overwrite`, a model would.
        """
        folder = Path(folder).expanduser()
        sampling = dict(self.sampling)
        check_destination(folder, overwrite=overwrite)
        if isinstance(guide := sampling.get("guide"), FlowModel):
            guide.save(folder / GUIDE_DIRECTORY, overwrite=overwrite)
            sampling["guide"] = GUIDE_DIRECTORY
        elif isinstance(guide, Path):
            sampling["guide"] = str(guide.absolute())
        self.backbone.record_frozen_weights()
        config = self.get_config() | {"sampling": sampling}
        write_model_directory(
            folder, config, self.get_stored_weights(), self.image_format, overwrite=overwrite
        )


def require_image_format(model: FlowModel) -> ImageFormat:
    """Return the model's image format, or raise `WtaflowError` if its samples are not images."""
    if model.image_format is None:
        raise WtaflowError("This model has no codec for images. wtaflow.sample returns its raw samples.")
    return model.image_format
