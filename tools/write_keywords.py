"""Write config/keywords.py, which shows the settings to editors and type checkers. Run: make keywords

A setting is declared once, in its dataclass. Python cannot derive a `TypedDict` from one in a way that type
checkers follow, so this writes them out, and a test fails when they are out of date.
"""

import inspect
import re
import subprocess
import sys
import textwrap
from dataclasses import fields
from pathlib import Path

from wtaflow import config
from wtaflow.config.commands import CommandConfig

PATH = Path(config.__file__).with_name("keywords.py")
COMMANDS = CommandConfig.__subclasses__()
POSITIONAL = (config.SelectionConfig, "selection")
"""`Selector` takes this by position, so it is typed with `Recipe`."""
HEADER = '''"""The settings as typed keyword arguments. `make keywords` writes this from the dataclasses."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from wtaflow.config import Precision, SelectionName, SolverName
'''


def get_annotation(group: type, name: str) -> str:
    """Return a field's type as its source has it, widened to what `validate_value` accepts for a tuple."""
    source = "".join(inspect.getsource(base) for base in group.__mro__[:-1])
    (type_text, *_) = re.findall(rf"^    {name}: (.+?) = declare_option", source, re.MULTILINE)
    type_text = re.sub(r"^tuple\[(int|float), \.\.\.\]", r"\1 | Sequence[\1]", type_text)
    return re.sub(r"^tuple\[(.+), \.\.\.\]", r"Sequence[\1]", type_text)


def get_typed_dict_name(config_class: type) -> str:
    """Return the name of the `TypedDict` for a group of settings or a command."""
    return config_class.__name__.removesuffix("Config") + "Keywords"


def list_groups() -> list[type]:
    """Return the groups of settings that a function takes as keywords, each after its base class."""
    groups = [group for command in COMMANDS for group in command.get_groups().values()]
    bases = [base for group in (*groups, config.ImportConfig) for base in reversed(group.__mro__[:-2])]
    return list(dict.fromkeys(bases))


def format_group(group: type) -> str:
    """Return the source of the `TypedDict` for one group of settings."""
    parent = group.__base__
    inherited = {setting.name for setting in fields(parent) if (parent, setting.name) != POSITIONAL}
    base = "TypedDict" if parent is config.Settings else get_typed_dict_name(parent)
    lines = [
        f"class {get_typed_dict_name(group)}({base}, total=False):",
        f'    """The fields of `{group.__name__}`."""\n',
    ]
    for setting in fields(group):
        if setting.name not in inherited and (group, setting.name) != POSITIONAL:
            lines.append(f"    {setting.name}: {get_annotation(group, setting.name)}")
            lines += textwrap.wrap(
                f'"""{setting.metadata["help"]}"""', 106, initial_indent="    ", subsequent_indent="    "
            )
    return "\n".join(lines)


def format_command(command: type[CommandConfig]) -> str:
    """Return the source of the `TypedDict` that joins a command's groups."""
    bases = ", ".join(map(get_typed_dict_name, command.get_groups().values()))
    return (
        f"class {get_typed_dict_name(command)}({bases}, total=False):\n"
        f'    """The settings of `{command.__name__}`."""'
    )


def format_module() -> str:
    """Return the whole file, formatted."""
    text = "\n\n\n".join([HEADER, *map(format_group, list_groups()), *map(format_command, COMMANDS)])
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(PATH)]
    return subprocess.run(formatter, input=text, capture_output=True, encoding="utf-8", check=True).stdout


if __name__ == "__main__":
    PATH.write_text(format_module(), encoding="utf-8")
