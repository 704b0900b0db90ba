"""Jobs that take no reference reject the settings that need one, before they load or write anything."""

import pytest

import wtaflow


@pytest.mark.parametrize("name", ["evaluate_every", "evaluate_count", "preview_every"])
def test_adapt_rejects_evaluations_and_previews(tmp_path, name):
    with pytest.raises(wtaflow.WtaflowError, match=f"adapt .* takes no {name}=5"):
        wtaflow.adapt(tmp_path / "pipeline", tmp_path / "images", tmp_path / "output", **{name: 5})
    assert not list(tmp_path.iterdir())


def test_distill_rejects_evaluations(tmp_path):
    with pytest.raises(wtaflow.WtaflowError, match=r"distill .* takes no evaluate_every=5"):
        wtaflow.distill("demo", tmp_path / "output", evaluate_every=5)
    assert not list(tmp_path.iterdir())
