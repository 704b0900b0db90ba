"""An adapter's directory: the model, its LoRA under diffusers' key names, and a model card."""

from pathlib import Path
from typing import Any

from wtaflow.checkpoints.hub import CARD, LORA_FILE
from wtaflow.config import AdapterConfig, Recipe
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import CONFIG_NAME, MODEL_FORMAT
from wtaflow.storage.files import write_atomically
from wtaflow.storage.hub_files import is_hub_id
from wtaflow.storage.output_manifest import OutputManifest, require_owned_directory
from wtaflow.storage.tensor_files import write_tensors
from wtaflow.wrappers.diffusers.pipelines import get_network_name
from wtaflow.wrappers.lora import get_lora_weight_names

TRAINS_DESCRIPTIONS = {
    "codes": "The codes alone",
    "lora": "The codes and a LoRA",
    "all": "The codes and all the weights",
}
CARD_TEMPLATE = """\
---
{base_line}pipeline_tag: text-to-image
tags: [wtaflow, competitive-flow-matching, diffusers]
---

# A Competitive Flow Matching adapter for {pipeline}

It gives each image a random code, and `code_scale` (λ) sets how strongly the code acts. The method is from
[Expanding the Quality-Coverage Frontier with Competitive Flow Matching](https://lilydaytoy.github.io/CFM/),
which has no text-to-image or LoRA results. `wtaflow diversity` measures this adapter's effect.

```python
import diffusers
import wtaflow

pipeline = diffusers.{pipeline}.from_pretrained("{base}")
wtaflow.attach(pipeline, "this directory or repository", code_scale=1.0)
images = pipeline("a lighthouse", num_images_per_prompt=4).images
```

| | |
|---|---|
| Trained | {trained} |
| Data | {count:,} captioned images of about {size} × {size} pixels |
| Steps | {length} at batch size {recipe.batch_size} and learning rate {recipe.learning_rate:g} |
| Competition | {recipe.candidates} candidates, {recipe.selection} selection |

{lora}The base model's licence applies to this adapter too.
"""
LORA_NOTE = """\
`pytorch_lora_weights.safetensors` is the LoRA alone, for `load_lora_weights`. It has no codes, so it
gives the images of λ = 0.

"""


def check_adapter_directory(directory: Path) -> None:
    """Raise `WtaflowError` if `write_adapter` would replace a file that wtaflow did not write."""
    require_owned_directory(directory / CONFIG_NAME, MODEL_FORMAT)
    OutputManifest(directory, "lora").check_writable([LORA_FILE], overwrite=True)


def write_adapter(
    directory: Path,
    model: FlowModel,
    pipeline: Any,
    settings: AdapterConfig,
    recipe: Recipe,
    image_count: int,
) -> None:
    """Write `model`, which was post-trained from `pipeline`, with its LoRA file and its model card."""
    model.save(directory, overwrite=True)
    _write_lora_file(directory, model, get_network_name(pipeline))
    _write_model_card(directory, pipeline, settings, recipe, image_count)


def _write_lora_file(directory: Path, model: FlowModel, component: str) -> None:
    outputs = OutputManifest(directory, "lora")
    weights = model.get_stored_weights()
    # diffusers loads a file without alphas at scale 1, which is the scale that was trained.
    renamed = {
        f"{component}.{target}.lora_{letter}.weight": weights[f"backbone.module.{name}"].cpu()
        for target in model.backbone.config.lora_targets
        for letter, name in zip("AB", get_lora_weight_names(target), strict=True)
    }
    if not renamed:
        outputs.remove_files()  # An existing file belongs to an earlier adapter.
        return
    with outputs.write_file(LORA_FILE) as temporary_path:
        write_tensors(renamed, temporary_path)


def _write_model_card(
    directory: Path, pipeline: Any, settings: AdapterConfig, recipe: Recipe, image_count: int
) -> None:
    """Write README.md, unless the user has edited it. It contains no caption and no local path."""
    path = directory / CARD
    source = str(pipeline.config.get("_name_or_path") or "")
    is_public = is_hub_id(source) and not Path(source).exists()
    text = CARD_TEMPLATE.format(
        base_line=f"base_model: {source}\n" if is_public else "",
        base=source if is_public else "the base model",
        pipeline=type(pipeline).__name__,
        trained=TRAINS_DESCRIPTIONS[str(settings.trains)],
        count=image_count,
        size=settings.image_size,
        lora=LORA_NOTE if settings.trains == "lora" else "",
        length=recipe.steps or f"{recipe.epochs:g} epochs",
        recipe=recipe,
    )
    generated = directory / f".{CARD}"
    is_edited = path.exists() and not (generated.exists() and generated.read_bytes() == path.read_bytes())
    for target in [generated] if is_edited else [path, generated]:
        with write_atomically(target) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
