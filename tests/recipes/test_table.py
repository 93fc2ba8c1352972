"""Each flag is honoured or refused."""

import sys
from dataclasses import fields

import pytest
import yaml

import fewbox
from fewbox.config.common import PseudoSettings
from fewbox.recipes.table import METHODS

NAMES = {field.name for field in fields(PseudoSettings)}
CALLERS = ("fewbox.methods", "fewbox.recipes.auto", "fewbox.recipes.papers")


@pytest.mark.parametrize("method", [name for name in METHODS if name != "pretrain"])
def test_a_method_takes_just_the_flags_that_a_run_of_it_reads(shapes, tiny, tmp_path, monkeypatch, method):
    read = set()

    def watched(self, name):
        if name in NAMES and sys._getframe(1).f_globals["__name__"].startswith(CALLERS):
            read.add(name)
        return object.__getattribute__(self, name)

    monkeypatch.setattr(PseudoSettings, "__getattribute__", watched)
    monkeypatch.setattr("fewbox.report.page.write_report", lambda *_, **__: None)
    fewbox.train(labeled=shapes, out=tmp_path, method=method, steps=3, **tiny)
    reads = METHODS[method][1].reads.split()
    assert read == {
        name.removeprefix("pseudo.").partition("=")[0] for name in reads if name.startswith("pseudo.")
    }


def test_a_stored_config_replays_under_another_method_and_says_what_is_not_read(
    shapes, tiny, tmp_path, caplog
):
    fewbox.train(labeled=shapes, out=tmp_path / "first", steps=3, **tiny)
    assert "does not read" not in caplog.text
    config = tmp_path / "first" / "config.yaml"
    assert "margin" in yaml.safe_load(config.read_text())["pseudo"]
    fewbox.train(config=config, method="supervised", out=tmp_path / "again")
    assert "supervised does not read the config's pseudo.mask, pseudo.mixup" in caplog.text
    with pytest.raises(fewbox.InputError, match=r"auto does not read --pseudo\.margin"):
        fewbox.train(config=config, pseudo={"margin": 0.2}, out=tmp_path / "refused")
