"""Captioned images as a pipeline's latents and text embeddings, encoded once and cached on disk."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import safe_open
from torch import Tensor, nn

from wtaflow.codecs.codecs import to_signed
from wtaflow.config import AdapterConfig, Recipe
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.images import ImageDataset
from wtaflow.data.preprocessing import center_crop, compute_crop_geometry
from wtaflow.errors import WtaflowError, require
from wtaflow.integrations.diffusers.buckets import BucketOrder, find_nearest_bucket, list_bucket_sizes
from wtaflow.integrations.diffusers.device_placement import place_temporarily
from wtaflow.integrations.diffusers.module_hooks import copy_without_hooks
from wtaflow.migrations.adapter_cache import is_version_1_cache
from wtaflow.migrations.image_fingerprints import compute_captioned_fingerprint
from wtaflow.runtime.devices import copy_to_device
from wtaflow.runtime.distributed import World
from wtaflow.runtime.progress import show_progress
from wtaflow.runtime.randomness import CPU, PerExampleRng
from wtaflow.storage.records import RecordFormat
from wtaflow.storage.tensor_files import compute_weights_digest, read_tensors, write_tensors
from wtaflow.wrappers.diffusers import pipelines
from wtaflow.wrappers.diffusers.specs import TIME_IDS_KEY, get_network_spec, get_pipeline_spec

BUCKETS_SUFFIX = "-buckets"
"""Ends the fingerprint when `crop="buckets"`, so that a run records its crop mode."""
LATENTS_KEY = "latents"
CACHE_VERSION = 2
"""Incremented whenever the decoding of image files changes."""
CACHE_FORMAT = RecordFormat("wtaflow-cache")
CACHE_MANIFEST = "cache.json"


def is_cache_directory(directory: Path) -> bool:
    """Return whether `directory` is a cache of latents and embeddings that `adapt` wrote."""
    return CACHE_FORMAT.is_format_of(directory / CACHE_MANIFEST) or is_version_1_cache(directory)


class CaptionedExamples:
    """Examples for post-training a pipeline. Nothing is written until `fill` is called.

    A cached file's name is a digest of everything that determines its content, so it is never stale.

    Args:
        images: A dataset with captions.
        pipeline: The diffusers pipeline whose VAE and text encoders are used.
        settings: The source of `image_size` and `crop`.
        recipe: The source of `batch_size` and `label_dropout`.
        directory: The cache directory.

    Raises:
        WtaflowError: If the images have no captions, or `directory` holds files that wtaflow did not write.
    """

    def __init__(
        self, images: ImageDataset, pipeline: Any, settings: AdapterConfig, recipe: Recipe, directory: Path
    ) -> None:
        if images.captions is None:
            raise WtaflowError(
                f"{images.name} has no captions. Put each in a .txt beside its image, or list them in a "
                "metadata.csv with the columns file_name and caption."
            )
        require(
            is_cache_directory(directory) or not (directory.is_file() or any(directory.glob("[!.]*"))),
            f"{directory} holds other files and no cache that wtaflow wrote. Choose another directory.",
        )
        self.size: int | None = len(images)
        self._images = images
        self._captions = images.captions
        self._pipeline = pipeline
        self._recipe = recipe
        self._image_size = cast(int, settings.image_size)
        self._directory = directory / f"v{CACHE_VERSION}"
        self._has_buckets = settings.crop == "buckets"
        self._suffix = BUCKETS_SUFFIX if self._has_buckets else ""
        self._takes_time_ids = get_pipeline_spec(pipeline).takes_time_ids
        if self._has_buckets:
            self._buckets = list_bucket_sizes(self._image_size, pipelines.get_pixels_per_token(pipeline))
        else:
            self._buckets = [(self._image_size, self._image_size)]
            images.log_conversion(ImageFormat(size=self._image_size, channels=3))
        self._encoders = [
            component
            for name, component in pipeline.components.items()
            if name.startswith("text_encoder") and isinstance(component, nn.Module)
        ]
        self._text_key = compute_weights_digest(
            type(pipeline).__name__, *map(copy_without_hooks, self._encoders)
        )
        # The entries that start with an underscore hold the VAE's path and the diffusers version.
        config = sorted((name, str(value)) for name, value in pipeline.vae.config.items() if name[0] != "_")
        source = repr((images.compute_fingerprint(), self._image_size))
        self._source_digest = compute_weights_digest(source, copy_without_hooks(pipeline.vae))
        self._latent_key = repr((self._source_digest, images.compute_digest(), config))
        self._latent_key += repr(self._buckets) if self._has_buckets else ""
        self._latent_key += TIME_IDS_KEY if self._takes_time_ids else ""

    def compute_fingerprint(self) -> str:
        """Return a short string that changes with any image or caption, or any weight that encodes them."""
        digest = _hash_text(repr((self._source_digest, self._text_key, list(self._captions))))
        return digest[:16] + self._suffix

    def version_1_fingerprint(self) -> str:
        """Return the fingerprint by which a run of format version 1 names these examples."""
        vae = copy_without_hooks(self._pipeline.vae)
        encoders = list(map(copy_without_hooks, self._encoders))
        name = type(self._pipeline).__name__
        digest = compute_captioned_fingerprint(self._images, self._image_size, name, vae, encoders)
        return digest + self._suffix

    @torch.no_grad()
    def fill_cache(self, device: torch.device, world: World, quiet: bool) -> None:
        """Encode uncached images and then captions, with only the encoders in use on `device`.

        Raises:
            WtaflowError: If an encoder gives values that are not finite. They are not cached.
        """
        world.run_on_main(lambda: CACHE_FORMAT.write(self._directory.parent / CACHE_MANIFEST, {}))
        distinct = list(dict.fromkeys([None, *self._captions]))
        captions = [
            distinct[i]
            for i in world.get_local_range(len(distinct))
            if not self._get_text_path(distinct[i]).exists()
        ]
        indices = [
            index
            for index in world.get_local_range(len(self._images))
            if not self._get_latent_path(index).exists()
        ]
        with show_progress("Encoding", len(captions) + len(indices), quiet=quiet) as advance:
            vae = self._copy_vae_to(device) if indices else None
            for index in indices:
                write_tensors(self._encode_image(vae, index), self._get_latent_path(index))
                advance(1)
            del vae
            with place_temporarily(self._encoders if captions else [], device):
                for caption in captions:
                    embeddings = pipelines.encode_caption(self._pipeline, caption, device)
                    subject = "the negative prompt" if caption is None else f"the caption {caption[:60]!r}"
                    _check_finite(embeddings, subject)
                    write_tensors(embeddings, self._get_text_path(caption))
                    advance(1)
        self._pipeline.maybe_free_model_hooks()  # Model offloading leaves the last encoder on the device.
        world.barrier()
        if self._has_buckets:
            cell = pipelines.get_pixels_per_cell(self._pipeline)
            counts = Counter(f"{width * cell} × {height * cell}" for _, height, width in self._shapes)
            sizes = ", ".join(f"{count:,} of {size}" for size, count in counts.most_common())
            self._images.log_once(f"The images of {self._images.name} become {sizes} pixels.")

    def prefetch(self, upcoming: Sequence[PerExampleRng]) -> None:
        """Do nothing: reading the cache takes far less time than a training step."""

    def load_batch(self, draws: PerExampleRng) -> tuple[Tensor, dict[str, Tensor]]:
        """Return latents [B, channels, height, width] and their conditions by name, on `draws.device`."""
        indices = self._order.get_indices(draws)
        drops = replace(draws, device=CPU).sample_label_dropout(
            self._recipe.label_dropout
        )  # Chosen on the host.
        examples = []
        for index, is_dropped in zip(indices, drops, strict=True):
            caption = None if is_dropped else self._captions[index]
            example = read_tensors(self._get_latent_path(index)) | read_tensors(self._get_text_path(caption))
            _check_finite(example, f"image {index} or its caption in {self._directory.parent}")
            examples.append(example)
        # Captions of different lengths come with masks, which the padding extends.
        padded = {
            name: nn.utils.rnn.pad_sequence([example[name] for example in examples], True)
            for name in examples[0]
        }
        sent = {name: copy_to_device(rows, draws.device) for name, rows in padded.items()}
        return sent.pop(LATENTS_KEY), sent

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        """Each image's latent shape. Reading the cache's headers is faster than decoding the images."""

        def read_shape(index: int) -> tuple[int, ...]:
            with safe_open(self._get_latent_path(index), "pt") as file:
                return tuple(file.get_slice(LATENTS_KEY).get_shape())

        return [read_shape(index) if self._has_buckets else () for index in range(len(self._images))]

    @cached_property
    def _order(self) -> BucketOrder:
        return BucketOrder(self._shapes, self._recipe.batch_size)

    def _copy_vae_to(self, device: torch.device) -> Any:
        vae = self._pipeline.vae
        overflows = vae.dtype == torch.float16 and vae.config.get("force_upcast")  # As SDXL's does.
        return nn.Module.to(copy_without_hooks(vae), device, torch.float32 if overflows else vae.dtype)

    def _encode_image(self, vae: Any, index: int) -> dict[str, Tensor]:
        image = self._images.load_image(index)
        width, height = bucket = find_nearest_bucket(image.size, self._buckets)
        pixels = to_signed(torch.from_numpy(center_crop(image, bucket, 3).copy())[None])
        encode: Any = get_network_spec(pipelines.get_network(self._pipeline)).encode
        encoded = {LATENTS_KEY: encode(vae, pixels.to(vae.device, vae.dtype))[0].cpu()}
        if self._takes_time_ids:
            _, (left, top) = compute_crop_geometry(image.size, bucket)
            time_ids = [image.height, image.width, top, left, height, width]
            encoded[TIME_IDS_KEY] = torch.tensor(time_ids).float()
        _check_finite(encoded, f"image {index} of {self._images.name}")
        return encoded

    def _get_text_path(self, caption: str | None) -> Path:
        """None means a dropped caption, which some pipelines encode differently from the empty string."""
        suffix = "-dropped" if caption is None else ""
        name = _hash_text(self._text_key + (caption or "")) + suffix
        return self._directory / "text" / f"{name}.safetensors"

    def _get_latent_path(self, index: int) -> Path:
        return self._directory / "latents" / _hash_text(self._latent_key) / f"{index:08d}.safetensors"


def _hash_text(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:24]


def _check_finite(encoded: Mapping[str, Tensor], subject: str) -> None:
    require(
        all(values.isfinite().all() for values in encoded.values()),
        f"The encoding of {subject} is not finite. An encoder in float16 can overflow, so load the pipeline "
        "in bfloat16 or float32.",
    )
