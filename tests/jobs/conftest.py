"""Fixtures for the tests of `improve`."""

import json

import pytest


@pytest.fixture(scope="module", autouse=True)
def skip_report():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wtaflow.jobs.job.report", lambda out, **_: out / "report.html")
        yield


@pytest.fixture
def downgrade_manifest():
    """Return a function that rewrites improve.json of a finished, undistilled job as version 1 or 2."""

    def downgrade(directory, version=2):
        record = json.loads((directory / "improve.json").read_text())
        plan = record.pop("plan")
        decisions = {
            "seconds": plan["seconds"],
            "updates of a trial": plan["trial_steps"],
            "seconds of training": 1.0,
            "samples of a search": [plan["search_samples"], 1.0],
            "samples of a confirmation": plan["confirmation_samples"],
        }
        for name, (learning_rate,) in record.pop("state")["learning_rates"].items():
            steps = plan[f"{name.replace('-', '_')}_steps"]
            decisions[f"trial of {name}"] = [learning_rate, 1 / (steps + 0.5)]
        del record["job"]["has_data"], record["job"]["pretrained_guide"]
        record["job"]["batch_size"] = None
        (directory / "improve.json").write_text(
            json.dumps(record | {"version": version, "decisions": decisions})
        )

    return downgrade
