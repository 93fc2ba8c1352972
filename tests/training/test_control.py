import signal

import pytest
from training.test_faults import at_call
from training.test_runs import same_weights

import fewbox
from fewbox.core.errors import Interrupted
from fewbox.training.trainer import Trainer


def test_the_control_is_the_run_without_unlabeled_images_also_after_a_stop(
    shapes, tiny, tmp_path, monkeypatch
):
    settings = tiny | {
        "labeled": shapes,
        "steps": 4,
        "network": {"weights": "random", "width": 16, "score_floor": 0},
    }
    alone = fewbox.train(out=tmp_path / "alone", unlabeled="none", **settings)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        at_call(patch, Trainer, "step", 6, lambda: signal.raise_signal(signal.SIGINT))
        fewbox.train(out=tmp_path / "run", control=True, **settings)
    metrics = fewbox.train(resume=tmp_path / "run").metrics
    assert same_weights(tmp_path / "run" / "control", alone.folder)
    assert not same_weights(tmp_path / "run", alone.folder)
    assert metrics["control"]["val"] == alone.metrics["val"]
    difference = metrics["val"]["AP"] - alone.metrics["val"]["AP"]
    assert metrics["control"]["gain"] == {"AP": pytest.approx(difference), "low": None, "high": None}

    fewbox.train(out=tmp_path / "run", overwrite=True, **settings | {"method": "supervised"})
    assert not list((tmp_path / "run" / "control").glob("*.safetensors"))
    with pytest.raises(fewbox.InputError, match="--control needs"):
        fewbox.train(out=tmp_path / "none", control=True, unlabeled="none", **settings)
