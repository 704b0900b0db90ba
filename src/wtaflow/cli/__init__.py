"""The command line: parse, call one public function, print."""

import io
import logging
import sys
from collections.abc import Sequence

import tyro

from wtaflow import __version__
from wtaflow.cli.commands import COMMANDS
from wtaflow.errors import WtaflowError
from wtaflow.runtime.rank import is_main_process

DESCRIPTION = (
    "Competitive Flow Matching: post-train a flow generator for better samples in few steps, test whether "
    "that helped, and ship the result. Start with: wtaflow demo --out runs/demo"
)


class StderrHandler(logging.Handler):
    """Prints wtaflow's log messages as plain lines on the standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # Looked up now: a progress bar replaces the stream.


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status. A user error prints one line and returns 1."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A pipe on Windows has no λ.
    if arguments == ["--version"]:
        print(f"wtaflow {__version__}")
        return 0
    logger = logging.getLogger("wtaflow")
    handler = StderrHandler()
    logger.setLevel(logging.WARNING if "--quiet" in arguments else logging.INFO)
    if not is_main_process():  # Other ranks would duplicate the output, so they log only errors.
        logger.setLevel(logging.ERROR)
        sys.stdout = io.StringIO()
    logger.addHandler(handler)
    try:
        tyro.extras.subcommand_cli_from_dict(
            COMMANDS,
            prog="wtaflow",
            description=DESCRIPTION,
            args=arguments or ["--help"],
            config=(tyro.conf.DisallowNone,),
        )
    except (WtaflowError, OSError) as error:
        print(f"wtaflow: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("wtaflow: interrupted.", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0
