"""The networks behind the feature spaces. Each takes uint8 RGB images [N, 3, S, S]."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wtaflow import assets
from wtaflow.codecs.representation import get_imagenet_statistics, load_pretrained_encoder
from wtaflow.data.preprocessing import to_pil_image
from wtaflow.errors import WtaflowError, get_first_line, import_extra, require
from wtaflow.evaluation.classifier import CLASSIFIER_IMAGE_SIZE, Classifier
from wtaflow.storage.files import get_cache_directory
from wtaflow.storage.tensor_files import read_tensors, skip_weight_init

SFID_CHANNELS = 7
MAX_DEFAULT_IMAGE_SIZE = 384
"""DINOv2 and its like are configured for 518 pixels, and are used at 224."""


@dataclass(frozen=True)
class Encoder:
    """A network, and the function that turns images into its named outputs [N, D]."""

    network: nn.Module
    encode: Callable[[Tensor], dict[str, Tensor]]
    """Returns 'features' and, for ADM's Inception, 'spatial' and 'logits'."""
    cpu_batch_size: int = 8


def load_fashion_encoder() -> Encoder:
    """Return the embedded Fashion-MNIST classifier, which sees images in grey at 28 pixels."""
    with skip_weight_init():
        network = Classifier()
    network.load_state_dict(read_tensors(assets.CLASSIFIER), assign=True)
    return Encoder(
        network,
        lambda images: {
            "features": network.extract_features(
                _resize_images(images.float().mean(1, True), CLASSIFIER_IMAGE_SIZE)
            )
        },
        250,
    )


def load_inception_encoder(*, as_adm: bool) -> Encoder:
    """Return TensorFlow's Inception of 2015, as torch-fidelity ports it.

    With `as_adm` it scales its input as ADM's evaluator does, and otherwise as FD-Loss does.
    """
    module = import_extra("torch_fidelity.feature_extractor_inceptionv3", "metrics")
    network = _download_model(
        "Inception", lambda: module.FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"])
    )
    feature_maps: list[Tensor] = []
    network.Mixed_6d.branch1x1.register_forward_hook(lambda _, __, output: feature_maps.append(output))
    if not as_adm:  # From (v − 128)/128 to 2v/255 − 1.
        network.Conv2d_1a_3x3.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 1) * (256 / 255) - 1)

    def encode(images: Tensor) -> dict[str, Tensor]:
        features, logits = network(images)
        # ADM's spatial features are flattened with the channels last.
        spatial = feature_maps.pop()[:, :SFID_CHANNELS].permute(0, 2, 3, 1).flatten(1)
        return (
            {"features": features, "spatial": spatial, "logits": logits} if as_adm else {"features": features}
        )

    return Encoder(network, encode)


def load_timm_encoder(name: str, size: int | None = None) -> Encoder:
    """Return a pretrained timm model that sees images at `size` pixels, by default its native size.

    The features are FD-Loss's: the class token, the attention pool, or the mean of the last map.
    """
    timm = import_extra("timm", "metrics")
    require(timm.is_model(name), f"timm has no model '{name}'.")
    is_vit = name.startswith("vit_")
    options = {"dynamic_img_size": True, "dynamic_img_pad": True} if is_vit else {}
    network = _download_model(
        name, lambda: timm.create_model(name, pretrained=True, num_classes=0, **options)
    )
    config = network.pretrained_cfg
    statistics = torch.tensor([config["mean"], config["std"]])[..., None, None]
    native_size = config["input_size"][-1]
    size = size or (224 if is_vit and native_size > MAX_DEFAULT_IMAGE_SIZE else native_size)

    def encode(images: Tensor) -> dict[str, Tensor]:
        mean, std = statistics.to(images.device)
        hidden = network.forward_features((_resize_images(images / 255, size) - mean) / std)
        if hidden.ndim == 4:
            return {
                "features": hidden.mean((1, 2) if getattr(network, "output_fmt", "") == "NHWC" else (2, 3))
            }
        if getattr(network, "attn_pool", None) is not None:
            return {"features": network.attn_pool(hidden)}
        return {"features": hidden[:, 0] if getattr(network, "num_prefix_tokens", 0) else hidden.mean(1)}

    return Encoder(network, encode)


def load_transformers_encoder(source: str, size: int | None = None) -> Encoder:
    """Return the image encoder at a Hub id or directory, which sees the whole image at `size` pixels.

    The normalisation and the default image size come from the model's files.
    """
    transformers = import_extra("transformers", "features")
    network = load_pretrained_encoder(source)
    network = getattr(network, "vision_model", network)  # CLIP and SigLIP include a text tower.
    input_name = getattr(network, "main_input_name", "pixel_values")  # Unset on transformers 5.0's towers.
    require(input_name == "pixel_values", f"{source} is not an image encoder.")
    if hasattr(network.config, "mask_ratio"):  # MAE would hide patches at random.
        network.config.mask_ratio = 0.0
    try:
        processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
        statistics = torch.tensor([processor["image_mean"], processor["image_std"]])[..., None, None]
    except (OSError, KeyError):
        statistics = get_imagenet_statistics(torch.device("cpu"))
    native_size = getattr(network.config, "image_size", 224)
    is_large_dino = native_size > MAX_DEFAULT_IMAGE_SIZE and "dino" in network.config.model_type
    size = size or (224 if is_large_dino else native_size)
    # ViT, CLIP and SigLIP resize their position embeddings only on request. DINOv2 always does.
    has_option = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
    options = {"interpolate_pos_encoding": True} if has_option and size != native_size else {}

    def encode(images: Tensor) -> dict[str, Tensor]:
        mean, std = statistics.to(images.device)
        output = network((_resize_images(images / 255, size) - mean) / std, **options)
        # A plain ViT's pooler is a layer that classification checkpoints leave untrained.
        has_dense_pooler = hasattr(getattr(network, "pooler", None), "dense")
        pooled = None if has_dense_pooler else output.get("pooler_output")
        return {"features": output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)}

    return Encoder(network, encode)


def load_dreamsim_encoder(device: torch.device) -> Encoder:
    """Return DreamSim's original ensemble. Its package fetches and runs DINO's code through torch.hub."""
    package = import_extra("dreamsim", "dreamsim")
    directory = get_cache_directory() / "dreamsim"
    hub_directory = torch.hub.get_dir()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            network, preprocess = _download_model(
                "DreamSim", lambda: package.dreamsim(device=device, cache_dir=str(directory))
            )
    finally:
        torch.hub.set_dir(hub_directory)  # The package changes it for the whole process.

    def encode(images: Tensor) -> dict[str, Tensor]:
        resized = torch.cat([preprocess(to_pil_image(pixels)) for pixels in images.cpu().numpy()])
        return {"features": network.embed(resized.to(images.device))}

    return Encoder(network, encode)


def _download_model(name: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:  # Each library raises its own exception types.
        raise WtaflowError(f"{name} cannot be loaded: {get_first_line(error)}") from error


def _resize_images(images: Tensor, size: int) -> Tensor:
    if images.shape[-1] == size:
        return images
    return F.interpolate(images, (size, size), mode="bicubic", antialias=True)
