"""Editors and type checkers see the settings that each public function takes."""

import inspect
import runpy
from pathlib import Path
from typing import Any

import pytest

import wtaflow
from wtaflow.config import keywords


def test_generated_keywords_are_up_to_date():
    pytest.importorskip("ruff")
    expected = runpy.run_path(Path(__file__).parents[2] / "tools/write_keywords.py")["format_module"]()
    assert Path(keywords.__file__).read_text(encoding="utf-8") == expected, "Run: make keywords"


def test_public_functions_have_typed_keywords():
    callables = {
        name: getattr(wtaflow, name) for name in wtaflow.__all__ if name not in ("metrics", "WtaflowError")
    }
    untyped = {
        name
        for name, function in callables.items()
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is parameter.VAR_KEYWORD and parameter.annotation is Any
    }
    assert untyped == {"compare_diversity"}  # It passes them on to the user's pipeline.
