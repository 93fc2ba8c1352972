import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fewbox.batches import BoxBatch, Images, Targets
from fewbox.classes.space import ClassSpace
from fewbox.data.dataset import Kind, Sample
from fewbox.hardware import Hardware
from fewbox.methods.auto import AUTO, student_inputs
from fewbox.methods.sifting import sift, thresholds_for_counts
from fewbox.methods.tags import tag_losses
from fewbox.settings import Settings
from fewbox.settings.common import AugmentSettings, PseudoSettings
from fewbox.training import trial
from fewbox.training.contest import blend
from fewbox.training.inputs import Origin, gather_inputs
from fewbox.training.signals import StopRequest
from fewbox.training.state import Record, StageRecord
from fewbox.training.trial import Result, harmless_flips

HERE, THERE, FAR = [0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50]


def labelled(boxes, labels, scores, tags=()):
    unmarked = np.zeros(len(boxes), bool)
    columns = (
        np.array(boxes, float).reshape(-1, 4),
        np.array(labels, int),
        unmarked,
        unmarked,
        np.array(scores),
    )
    return Sample("a.jpg", Kind.TAGGED if tags else Kind.UNLABELED, 64, 64, *columns, tags=tags)


def test_each_class_has_its_own_threshold():
    labels, scores = np.array([0, 2, 0, 0, 2]), np.array([0.5, 0.3, 0.9, 0.7, 0.2])
    assert thresholds_for_counts(labels, scores, np.array([2, 1, 5])).tolist() == [0.5, 0, 0]


def test_half_as_many_boxes_again_as_the_labeled_set_has_are_taught_each_with_its_chance():
    samples = [labelled([HERE, THERE], [0, 0], scores) for scores in ([0.9, 0.35], [0.56, 0.3])]
    first, second = sift(samples, np.array([1.0]))
    assert (first.kind, first.boxes.tolist(), second.boxes.tolist()) == (Kind.BOXED, [HERE, THERE], [HERE])
    assert [*first.scores, *second.scores] == pytest.approx([1, 0.5, 0.8])


def test_images_in_which_the_teacher_finds_little_are_not_taught_as_empty():
    assert sift([labelled([HERE], [0], [0.09]), labelled([], [], [])], np.array([1.0])) == []


def test_a_tag_corrects_the_class_of_a_box():
    (sample,) = sift([labelled([HERE, HERE, FAR], [0, 1, 0], [0.9, 0.1, 0.8], tags=(1,))], np.array([1.0, 0]))
    assert (sample.boxes.tolist(), sample.labels.tolist()) == ([HERE, FAR], [1, 0])
    assert sample.scores == pytest.approx([1, 0.4 / 0.7])


def test_a_tag_trains_only_the_prediction_that_is_surest_of_it():
    objectness = torch.tensor([[0.9, 0.2, 0.01]], requires_grad=True)
    logits = torch.tensor([[[0.99, 0.01], [0.5, 0.5], [0.01, 0.99]]]).log().requires_grad_()

    class Student:
        classes = ClassSpace(["cat", "dog"])
        __call__ = classify = lambda self, _: (objectness, logits)

    views = {"tagged": SimpleNamespace(tags=torch.tensor([[False, True]]), weak=None)}
    losses = tag_losses(SimpleNamespace(student=Student(), views=views, settings=Settings(tag_weight=1)))
    assert losses["class/tag"].total.item() == pytest.approx(math.log(2))
    assert losses["class/tag_objectness"].total.item() == pytest.approx(0.5 * 5 * 0.1**2)
    sum(loss.total for loss in losses.values()).backward()
    assert (objectness.grad != 0).tolist() == (logits.grad != 0).any(-1).tolist() == [[False, True, False]]


def test_only_pseudo_labeled_images_are_masked_and_mixed():
    pixels = torch.tensor([0.0, 1]).view(2, 1, 1, 1).expand(-1, 3, 128, 128)
    boxes = BoxBatch.of(torch.tensor([[HERE], [THERE]]).float(), torch.zeros(2, 1).long())
    views = SimpleNamespace(
        weak=Images(pixels, torch.full((2, 2), 128.0)),
        targets=Targets(boxes, torch.ones(2, 1).bool()),
        augment=AugmentSettings(labeled_views="weak"),
        cell=1,
    )
    settings = Settings(pseudo=PseudoSettings(mask=1, mixup=1))
    step = SimpleNamespace(views={"labeled": views, "unlabeled": views}, settings=settings)
    torch.manual_seed(0)
    images, targets = student_inputs("unlabeled", step)
    # Black and white half and half, and the same with grey squares in place of either or both.
    assert images.pixels.unique().tolist() == pytest.approx([0.225, 0.45, 0.5, 0.725])
    assert targets.boxes.boxes.tolist() == [[HERE, THERE], [THERE, HERE]]
    assert student_inputs("labeled", step) == (views.weak, views.targets)


def test_the_last_stage_drops_the_unlabeled_images_if_they_lost():
    last = AUTO.stages(Settings(), ["labeled", "unlabeled"])[-1]
    assert last.given_winner("all images").sources == ("labeled", "unlabeled")
    assert (last.given_winner("labels alone").sources, last.given_winner("labels alone").start) == (
        ("labeled",),
        "take the best",
    )


@pytest.mark.parametrize(
    ("unboxed", "verdict", "steps", "expected"),
    [(False, {}, 900, 7), (False, {}, 25, 6), (True, {}, 900, 5), (True, {"gain": {}}, 900, 7)],
)
def test_the_teacher_is_blended_with_a_best_model_that_has_learnt_all_classes(
    unboxed, verdict, steps, expected
):
    teacher = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    teacher.weight.fill_(5)
    record = Record(stages=[StageRecord("first", 0, 0, steps)], verdict=verdict)
    state = SimpleNamespace(teacher=teacher, best={"weight": torch.tensor([[10.0]])}, record=record)
    blend(0.4, 5, SimpleNamespace(has_unboxed_classes=lambda: unboxed, labeled=range(10)), state)
    assert teacher.weight.item() == expected


def test_the_trial_gives_a_trained_backbone_twice_the_time_and_the_benefit_of_the_doubt(shapes, monkeypatch):
    budgets = []

    def try_out(settings, *_):
        budgets.append(settings.time)
        frozen = trial.is_frozen(settings)
        return Result(settings.backbone, frozen, *[0.36 if frozen else 0.33] * 3)

    monkeypatch.setattr(trial, "try_out", try_out)
    inputs = gather_inputs(Settings(labeled=(str(shapes),)), Origin())
    chosen = trial.choose_by_trial({"time": "10m"}, inputs, Hardware.choose("cpu"), StopRequest())
    assert (budgets, chosen.backbone, chosen.time) == (["48s", "24s"], "convnext_atto.d2_in1k", "10m")


def test_only_flips_that_cost_a_model_little_are_used():
    assert harmless_flips(Result("photos", True, 0.3, 0.29, 0.1)) == {
        "augment": {"flip": 0.5, "upside_down": 0}
    }
    assert harmless_flips(Result("digits", False, 0.6, 0.2, 0.1)) == {
        "augment": {"flip": 0, "upside_down": 0}
    }
    assert harmless_flips(Result("nothing learnt", False, 0.01, 0, 0.02)) == {}
