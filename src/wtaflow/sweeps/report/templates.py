"""Renders the HTML templates of wtaflow's offline pages."""

import base64
import io
from pathlib import Path

import jinja2
from PIL import Image

PACKAGE_DIRECTORY = Path(__file__).parents[2]
MAX_THUMBNAIL_SIZE = 512


def render_template(template: str, **values: object) -> str:
    """Render a Jinja template, with HTML escaping of the values.

    Args:
        template: The template's file name, which is unique in the package.
        **values: The template's variables.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(sorted({path.parent for path in PACKAGE_DIRECTORY.rglob("*.jinja")})),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(values)


def encode_thumbnail(image: Image.Image) -> str:
    """Downscale the image in place, and return it as a WebP data URL."""
    encoded = io.BytesIO()
    image.thumbnail((MAX_THUMBNAIL_SIZE, MAX_THUMBNAIL_SIZE), Image.Resampling.LANCZOS)
    image.save(encoded, "webp", quality=90, method=0)  # The fastest method, as a page may have hundreds.
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
