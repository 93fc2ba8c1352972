"""Large images with small objects are learnt and predicted in tiles, with no flag."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from predictors.colours import scene, use_colours
from safetensors.torch import load_file

import fewbox
from fewbox.config.layers import Request
from fewbox.core.boxes import Transform
from fewbox.datasets.dataset import Kind, Sample
from fewbox.datasets.images import load_image
from fewbox.datasets.tiling import Tiling
from fewbox.datasets.training_data import Origin, TrainingData
from fewbox.loading.decoding import Decoder
from fewbox.recipes.crops import crop_settings, in_tiles
from fewbox.report.summary import run_summary


def scan(width, height, side, count=50, path="scan.jpg"):
    corners = np.random.default_rng(0).integers(np.subtract((width, height), side) + 1, size=(count, 2))
    boxes, unmarked = np.c_[corners, corners + side].astype(float), np.zeros(count, bool)
    return Sample(path, Kind.BOXED, width, height, boxes, np.zeros(count, int), unmarked, unmarked)


def data_of(*samples):
    return TrainingData(("spot",), list(samples), [], False, [], [], None, None, Origin())


@given(st.integers(40, 2000), st.integers(40, 2000), st.integers(100, 800))
def test_each_object_is_whole_in_a_tile_and_all_tiles_have_one_scale(width, height, side):
    whole = scan(width, height, 30)
    tiles = Tiling(side, 30).cut([whole])
    assert {max(tile.width, tile.height) for tile in tiles} == {side}
    seen = {tuple(box + np.tile(tile.window[:2], 2)) for tile in tiles for box in tile.boxes}
    assert set(map(tuple, whole.boxes)) <= seen


def test_objects_of_15_px_in_100_megapixels_are_enlarged_and_background_is_thinned():
    data = in_tiles(data_of(scan(12000, 8400, 15)), request := Request({}))
    assert data.tiling == (683, 27)
    assert crop_settings(data, request, 1)["image_size"] == 1024  # so 22 px
    trained = data.to_train_on(refit=True)
    assert len(data.labeled) == 19 * 13 and 0.7 < np.mean([len(tile.boxes) > 0 for tile in trained]) < 0.8
    assert in_tiles(data_of(scan(12000, 8400, 900)), request).tiling is None
    assert in_tiles(data_of(scan(12000, 8400, 15)), Request({"image_size": 640})).tiling is None


def test_a_scan_is_decoded_once_for_all_of_its_tiles(tmp_path, monkeypatch):
    for name in "ab":
        scene((300, 200), red=(150, 20, 190, 60)).save(tmp_path / f"{name}.png")
    tiles = Tiling(128, 20).cut([scan(300, 200, 9, path=str(tmp_path / f"{name}.png")) for name in "ab"])
    opened, decoder = [], Decoder(None)
    monkeypatch.setattr(
        "fewbox.loading.decoding.load_image", lambda p, **_: opened.append(p) or load_image(p)
    )
    decoder.prepare(mixed := tiles[::2] + tiles[1::2])
    for tile in mixed:
        exact = np.asarray(Image.open(tile.path).crop(tile.window), float)
        assert abs(decoder.read(tile, 128).array - exact).mean() < 1
    assert len(opened) == 2


@pytest.mark.parametrize("size", [(700, 400), (96, 80)])
def test_a_model_of_tiles_sees_any_image_at_the_scale_that_it_learnt(monkeypatch, size):
    model, views = replace(use_colours(monkeypatch), tile_overlap=60), []
    monkeypatch.setattr(model, "run", lambda *given, run=model.run: views.extend(given[2]) or run(*given))
    box = (size[0] - 50, 20, size[0] - 10, 60)
    found = model.predict(scene(size, red=box))
    np.testing.assert_allclose(found.boxes, [box], atol=2)
    assert found.size == size and {max(view.source_size) for view in views} == {192}


def test_a_transposed_view_leads_back_to_the_same_boxes(monkeypatch):
    turns = [
        Transform(1, 1, mirrored, turned, True) for mirrored in (False, True) for turned in (False, True)
    ]
    found = fewbox.TTA(use_colours(monkeypatch), turns).predict(scene((96, 64), red=(10, 20, 40, 60)))
    np.testing.assert_allclose(found.boxes, [(10, 20, 40, 60)], atol=0.5)
    assert found.scores == pytest.approx([0.9])  # so all four agree


def test_a_run_on_tiles_says_so_replays_and_hands_them_on(shapes, tiny, slim, tmp_path):
    run = fewbox.train(labeled=shapes, out=tmp_path / "run", steps=4, tile_size=64, **tiny)
    assert run.metrics["images"]["labeled"] == 17 and run.metrics["tiles"]["held_out"] == 3 * 4
    assert "12 tiles of 3 held-out images" in run_summary(run.metrics, run.folder)
    fewbox.train(config=run.folder / "config.yaml", out=tmp_path / "again")
    first, again = (load_file(tmp_path / name / "model.safetensors") for name in ("run", "again"))
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    fewbox.train(labeled=shapes, init=run, out=tmp_path / "next", steps=1, unlabeled="none", batch=2)
    assert json.loads((tmp_path / "next" / "metrics.json").read_text())["tiles"]["side"] == 64
    assert fewbox.load(run).with_options().side == 64
