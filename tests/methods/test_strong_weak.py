from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import fewbox
from fewbox.config import Settings
from fewbox.config.two_stage import FasterRcnnSettings, StrongWeakSettings
from fewbox.core.batches import BoxBatch, Images, Targets
from fewbox.loading.mixing import following, mix, mixup, mosaic
from fewbox.methods.base import Step
from fewbox.methods.strong_weak import grade, head_masks, least_agreement, neighbour_agreement
from fewbox.models.suppression import Candidates

PAPER = StrongWeakSettings(agreement=0.6, floor=0.5)


def graded(scores, qualities, box=(2.0, 2, 6, 4)):
    scores, qualities = torch.tensor(scores), torch.tensor(qualities)
    found = BoxBatch.of(
        torch.tensor(box).expand(*scores.shape, 4), torch.zeros(scores.shape, dtype=torch.long)
    )
    return grade(replace(found, scores=scores), scores >= 0.7, qualities >= PAPER.agreement, PAPER.floor)


@pytest.mark.parametrize(
    ("score", "quality", "tier"),
    [
        (0.9, 0.9, "clean"),
        (0.7, 0.6, "clean"),
        (0.9, 0.5, "dirty"),
        (0.6, 0.9, "dirty"),
        (0.6, 0.5, "dropped"),
        (0.4, 0.9, "dropped"),
    ],
)
def test_the_table_of_clean_and_dirty(score, quality, tier):
    box = graded([[score]], [[quality]])
    masks = {"clean": box.clean, "dirty": box.dirty, "dropped": ~box.is_target}
    assert [name for name, mask in masks.items() if mask] == [tier]


def test_a_dirty_box_teaches_the_weak_head_all_or_its_good_half():
    boxes = graded([[0.9, 0.9, 0.6]], [[0.9, 0.5, 0.9]])
    whole, half = head_masks(boxes, PAPER), head_masks(boxes, replace(PAPER, dirty="good-half"))
    assert whole.strong.tolist() == half.strong.tolist() == [[True, False, False]]
    assert whole.weak_class.all() and whole.weak_box.all()
    assert (half.weak_class.tolist(), half.weak_box.tolist()) == (
        [[True, True, False]],
        [[True, False, True]],
    )


@pytest.fixture
def batch():
    """Four plain 8 × 4 images with one box each: clean, dirty, clean, dirty."""
    pixels = torch.tensor([0.0, 0.2, 0.4, 0.8]).view(4, 1, 1, 1).repeat(1, 3, 4, 8)
    negatives = torch.tensor([[True, True], [True, False], [True, True], [False, True]])
    images = Images(pixels, torch.tensor([[8.0, 3], [6, 4], [8, 4], [7, 4]]))
    return images, Targets(graded([[0.9], [0.6], [0.9], [0.6]], [[0.9]] * 4), negatives)


def test_mixup_blends_with_the_next_image_and_each_box_keeps_its_tier(batch):
    images, targets = mixup(
        *batch, torch.tensor([True, False, False, True]), *(following(each, 1) for each in batch)
    )
    assert images.pixels[:, 0, 0, 0].tolist() == pytest.approx([0.1, 0.2, 0.4, 0.4])
    assert images.sizes.tolist() == [[8, 4], [6, 4], [8, 4], [8, 4]]
    assert targets.boxes.clean.int().tolist() == [[1, 0], [0, 0], [1, 0], [0, 1]]
    assert targets.boxes.dirty.int().tolist() == [[0, 1], [1, 0], [0, 0], [1, 0]]
    assert targets.negatives.int().tolist() == [[1, 0], [1, 0], [1, 1], [0, 1]]


def test_mosaic_tiles_four_images_and_each_box_keeps_its_tier(batch):
    images, targets = mosaic(*batch, torch.tensor([False, True, False, False]))
    torch.testing.assert_close(images.pixels[1, 0, ::2, ::4], torch.tensor([[0.2, 0.4], [0.8, 0]]))
    assert targets.boxes.boxes[1].tolist() == [[1, 1, 3, 2], [5, 1, 7, 2], [1, 3, 3, 4], [5, 3, 7, 4]]
    assert targets.boxes.dirty[1].tolist() == [True, False, True, False]
    assert images.sizes[1].tolist() == [8, 4] and not targets.negatives[1].any()
    assert torch.equal(images.pixels[0], batch[0].pixels[0]) and targets.negatives[0].all()
    assert targets.boxes.boxes[0, targets.boxes.present[0]].tolist() == [[2, 2, 6, 4]]


@pytest.mark.parametrize(("mosaics", "mixups", "boxes"), [(0, 0, 1), (0, 1, 2), (1, 0, 4), (1, 1, 4)])
def test_each_kind_of_mixing_is_a_setting(batch, mosaics, mixups, boxes):
    assert mix(*batch, mosaics, mixups)[1].boxes.is_target.sum(1).tolist() == [boxes] * 4


@pytest.mark.parametrize(("keep", "heads"), [("teacher", 2), ("student", 1)])
def test_a_run_counts_the_tiers_and_saves_the_model_asked_for(keep, heads, shapes, tiny, tmp_path):
    own = {
        "strong_weak": {"keep": keep},
        "faster_rcnn": {"heads": heads, "hidden": 32},
        "optimizer": {"ema": 1},
    }
    run = fewbox.train(
        labeled=shapes, out=tmp_path, method="strong-weak", detector="faster-rcnn", steps=7, **tiny | own
    )
    values = run.metrics["history"][-1]["values"]
    assert values["clean_boxes"] + values["dirty_boxes"] == pytest.approx(values["pseudo_boxes"])
    assert values["dropped_boxes"] > 0
    assert ("loss/pseudo/class/weak" in values) == (heads == 2)
    saved = load_file(tmp_path / "model.safetensors")["heads.0.first.weight"]
    checkpoint = load_file(tmp_path / "checkpoint.safetensors")
    assert torch.equal(saved, checkpoint["student/heads.0.first.weight"]) == (keep == "student")


def test_heads_that_agree_on_one_proposal_may_not_on_its_neighbours():
    box, half, far = [0.0, 0, 10, 10], [0.0, 0, 10, 5], [50.0, 50, 60, 60]
    boxes, scores = torch.tensor([[box, half, far]]), torch.tensor([[[0, 0.6], [0.8, 0.2], [0, 1]]])
    found = BoxBatch.of(boxes[:, :1], torch.tensor([[1]]))
    quality = neighbour_agreement(found, boxes, Candidates(boxes, scores, scores, boxes))
    assert quality.item() == pytest.approx((0.6 * 1 + 0.2 * 0.5) / 0.8)


def test_a_fitted_epsilon_fails_a_quarter_of_the_confident_boxes():
    quality, settings = torch.tensor([[0.955, 0.855, 0.905, 0.975, 0.1]]), StrongWeakSettings(agreement=None)
    confident = BoxBatch.of(torch.zeros(1, 5, 4), torch.tensor([[0, 1, 0, 1, -1]]))
    settings = Settings(strong_weak=settings, faster_rcnn=FasterRcnnSettings(heads=2))
    views = {"unlabeled": SimpleNamespace(readable=torch.ones(1, dtype=torch.bool))}
    step = Step(settings, None, None, views, 0, torch.ones(2), {}, lambda x: x)
    assert (quality >= least_agreement(step, confident, quality)).tolist() == [
        [True, False, True, True, False]
    ]
