"""The search for sampling settings is the same for every model, and the verdict reports its caveats."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import sample_normal
from torch import nn

import wtaflow
from wtaflow.cli.printing import print_improvement
from wtaflow.config import SamplingConfig
from wtaflow.jobs.confirmation import confirm_results
from wtaflow.jobs.job_context import Variant
from wtaflow.jobs.sampler_search import search_sampler_settings
from wtaflow.jobs.start_times import list_start_times, translate_start_time
from wtaflow.sweeps.reporting import report
from wtaflow.sweeps.rows import read_rows
from wtaflow.sweeps.verdict import Findings, Result, TrainingSummary, Verdict

OPTIONS = {"minutes": 0.01, "learning_rate": 1e-3, "batch_size": 16, "quiet": True, "device": "cpu"}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(2, 2)

    def forward(self, x, t):
        return self.out(x)


def create_flow(timestep_count):
    levels = torch.linspace(0.999, 0.01, timestep_count) ** 2
    return wtaflow.DiscreteDiffusion(prediction="noise", alphas_cumprod=levels, clip_range=1.0)


def search_and_confirm(compute_score):
    """Return the search's result and the verdict for guided flow models with `compute_score(name, point)`."""

    def evaluate(variant, point):
        score = compute_score(variant.name, point)
        return SimpleNamespace(score=score, score_error=0.1, recall=1.0, guide="internal", preview_id="")

    model = wtaflow.wrap(Network(), wtaflow.Flow(), "out")
    variants = {name: Variant(name, model, "internal") for name in ("pretrained", "post-trained")}
    search = search_sampler_settings(variants, [2], SamplingConfig(), evaluate)
    (verdict,) = confirm_results(variants, search, [2], evaluate)
    return search, verdict


def test_start_times_fit_the_steps_and_have_distinct_timesteps():
    flow = create_flow(10)
    starts = [flow.replace_start_time(time).timesteps(8)[0] for time in list_start_times(flow, 8)]
    assert starts == [9, 8, 7]
    assert list_start_times(wtaflow.Flow(), 8) == []


def test_student_default_start_time_is_translated_for_the_teacher():
    flows = (create_flow(100), create_flow(100).build_student_flow())
    teacher, student = (wtaflow.wrap(Network(), flow, "out", example=sample_normal(2, 2)) for flow in flows)
    first_time = translate_start_time(None, student, teacher, 4)
    assert (
        flows[0].replace_start_time(first_time).timesteps(4) == flows[1].timesteps(4) != flows[0].timesteps(4)
    )
    assert translate_start_time(None, teacher, teacher, 4) is None


def test_sampler_gain_is_not_credited_to_post_training():
    def compute_score(name, point):
        is_local_maximum = name == "pretrained" and point.guidance == 1.0
        return 20.0 if is_local_maximum else 1 + abs(point.guidance - 3)

    search, verdict = search_and_confirm(compute_score)
    assert search.best_points["pretrained", 2].guidance == 3 and verdict.best == "pretrained"


def test_baseline_is_confirmed_at_the_winning_settings():
    def compute_score(name, point):
        if (name, point.seed) == ("pretrained", 0):  # The search cannot tell its points apart.
            return 1 + 0.01 * point.guidance
        return 1 + abs(point.guidance - 3)

    search, verdict = search_and_confirm(compute_score)
    assert search.best_points["pretrained", 2].guidance == 0
    assert verdict.best == "pretrained" and verdict.results["pretrained"].settings["guidance"] == 3


@pytest.mark.parametrize("has_data", [True, False])
def test_job_respects_a_small_timestep_count(tmp_path, monkeypatch, has_data):
    monkeypatch.setattr("wtaflow.jobs.synthetic_data.MAX_SHARDS", 2)
    data = sample_normal(100, 2).tanh()
    model = wtaflow.wrap(Network(), create_flow(6), "out", example=data)
    findings = wtaflow.improve(model, data if has_data else None, tmp_path, calls=2, **OPTIONS).findings
    rows = read_rows(tmp_path / "sweep.csv")
    assert findings.many_steps.settings["steps"] == 6 and {row.steps for row in rows} == {2, 6}
    searched = [row for row in rows if (row.stage, row.steps) == ("search", 2)]
    measured = {(row.model, row.solver, row.sampler) for row in searched}
    for name in findings.verdicts[0].results:
        best = min((row for row in searched if row.model == name), key=lambda row: row.score)
        assert all((other, best.solver, best.sampler) in measured for other in findings.verdicts[0].results)


def test_every_output_reports_the_many_step_score_and_a_low_match_gain(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("wtaflow.jobs.job.report", report)
    state = sample_normal(200, 2)

    class Regressor(Network):
        def forward(self, x, t, state):
            return self.out(state)

    model = wtaflow.wrap(Regressor(), wtaflow.Flow(prediction="data", floor=0.05), "out")
    result = wtaflow.improve(model, (state, {"state": state}), tmp_path, calls=8, **OPTIONS)
    stored = json.loads((tmp_path / "verdict.json").read_text())
    (row,) = (row for row in read_rows(tmp_path / "sweep.csv") if (row.steps, row.stage) == (20, "confirmed"))
    assert (row.model, row.score) == ("pretrained", stored["many_steps"]["score"])
    assert (
        stored["many_steps"]["calls"] == 20 and abs(stored["training"]["post-trained"]["match_gain"]) < 0.05
    )
    many_steps, competition = stored["notes"]
    assert f"{row.score:.3g}" in many_steps and "Competition did nothing" in competition
    print_improvement(result)
    page = result.report.read_text("utf-8")
    for text in (capsys.readouterr().out, page):
        assert many_steps in text and competition in text
    assert Findings.read_json(tmp_path) == result.findings
    assert str(tmp_path) not in page + json.dumps(stored)


def test_high_match_gain_adds_no_note():
    verdict = Verdict(2, {"pretrained": Result(1, 0, {})})
    findings = Findings("fd", [verdict], {"post-trained": TrainingSummary(10, 1.0, 1e-3, match_gain=0.4)})
    assert findings.notes == replace(findings, training={}).notes == []
