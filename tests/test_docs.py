"""The examples in the README and the docs run as written, page by page, with expensive settings reduced.

A block after the line `<!-- not run -->` needs a download or a cluster. Its commands are only parsed.
"""

import functools
import re
import shlex
from pathlib import Path

import pytest
from helpers import write_image_directory

import wtaflow
from wtaflow import cli
from wtaflow.config import base
from wtaflow.data.sources import open_images

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"(<!-- not run -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)
MAX_SETTING_VALUES = {
    "steps": 2,
    "teacher_steps": 2,
    "count": 20,
    "search_count": 20,
    "batch_size": 8,
    "pool": 16,
    "codes": 2,
}
SETTING_OVERRIDES = {"minutes": 0.01, "calls": (2,), "noises": 1}


def parse_commands(block):
    """Yield the arguments of each wtaflow command, with the block's shell variables expanded."""
    variables = dict(re.findall(r'^(\w+)="(.*)"$', block, re.MULTILINE))
    expanded = re.sub(r"\$(\w+)", lambda name: variables.get(name[1], ""), block)
    for line in expanded.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["wtaflow"] or words[:1] == ["torchrun"]:
            yield words[words.index("wtaflow") + 1 :]


@pytest.fixture
def reduced_settings(monkeypatch):
    checked = base.validate_value

    def clamp_setting(name, value, *limits):
        value = checked(name, value, *limits)
        return (
            min(value, MAX_SETTING_VALUES[name])
            if name in MAX_SETTING_VALUES and isinstance(value, int)
            else value
        )

    def override_settings(settings, check=base.Settings.__post_init__):
        for name in SETTING_OVERRIDES.keys() & vars(settings).keys():
            object.__setattr__(settings, name, SETTING_OVERRIDES[name])
        check(settings)

    monkeypatch.setattr(base, "validate_value", clamp_setting)
    monkeypatch.setattr(base.Settings, "__post_init__", override_settings)
    monkeypatch.setattr("wtaflow.jobs.job_context.MIN_TEACHER_CALLS", 2)
    monkeypatch.setattr("wtaflow.jobs.sampler_search.GUIDANCES", (0.0, 0.5))
    # The report and the demo have their own tests, and would dominate the running time.
    for target in ("wtaflow.jobs.job.report", "wtaflow.sweeps.sweeping.report"):
        monkeypatch.setattr(target, lambda out, **_: out / "report.html")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.usefixtures("reduced_settings")
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    text = page.read_text(encoding="utf-8")
    namespace = {}
    blocks = CODE_BLOCK_PATTERN.findall(text)
    executed_code = "".join(block for is_skipped, _, block in blocks if not is_skipped)
    for directory in {"my-images", "real-images"} & set(re.findall(r"[\w-]+", executed_code)):
        write_image_directory(tmp_path / directory, open_images("demo"), 100)
    if "runs/mine" in executed_code and "--out runs/mine" not in executed_code:
        wtaflow.train("demo", "demo", "runs/mine", quiet=True)

    for is_skipped, language, block in blocks:
        if language == "python":
            code = compile(block, page.name, "exec")
            if not is_skipped:
                exec(code, namespace)
        for arguments in parse_commands(block) if language == "sh" else ():
            with monkeypatch.context() as patch:
                if is_skipped or arguments[0] == "demo":
                    command = cli.COMMANDS[arguments[0]]
                    patch.setitem(cli.COMMANDS, arguments[0], functools.wraps(command)(lambda *_, **__: None))
                assert cli.main(arguments) == 0, arguments


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            assert anchor in anchors
