"""The paths inside a point's command, which are relative to the directory that the command runs in."""

import ast
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from wtaflow.storage.relative_paths import format_relative_path

PYTHON_PATH_ARGUMENT = re.compile(r"""(wtaflow\.load\(|module=)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
PATH_PREFIXES = ("./", "../", "~/")


def rebase_command(command: str, old_directory: Path, new_directory: Path) -> str:
    """Return a command that runs in `old_directory` as one that runs in `new_directory`."""

    def rebase_path(source: str) -> str:
        is_path = f"{source}/".startswith(PATH_PREFIXES) or Path(source).is_absolute()
        if not is_path:
            return source
        path = Path(source).expanduser()
        if not path.is_absolute():
            path = Path(os.path.normpath(old_directory.resolve() / path))
        return format_relative_path(path, new_directory)

    return map_command_paths(command, rebase_path)


def map_command_paths(command: str, convert: Callable[[str], str]) -> str:
    """Apply `convert` to the model, guide and module paths. A command that does not parse is unchanged."""

    def convert_module(spec: str) -> str:
        location, _, factory = spec.rpartition(":")
        if location.endswith(".py"):
            return f"{convert(location)}:{factory}"
        directory, _, name = location.rpartition("/")
        return f"{convert(directory)}/{name}:{factory}" if directory else spec

    def convert_argument(match: re.Match[str]) -> str:
        converter = convert_module if match[1] == "module=" else convert
        return match[1] + repr(converter(ast.literal_eval(match[2])))

    converters = {"--guide": convert, "--module": convert_module, "--guide-module": convert_module}
    try:
        if not command.startswith("wtaflow sample "):
            return PYTHON_PATH_ARGUMENT.sub(convert_argument, command)
        words = shlex.split(command)
    except (ValueError, SyntaxError):
        return command
    converted = [
        convert(word) if index == 2 else converters.get(words[index - 1], str)(word)
        for index, word in enumerate(words)
    ]
    return command if converted == words else shlex.join(converted)
