import math
from dataclasses import replace

import pytest
import torch
from torchvision.ops import box_iou

import fewbox
from fewbox.classes.tree import Tree
from fewbox.config.layers import merge
from fewbox.config.parsing import to_settings
from fewbox.core.batches import BoxBatch, Images, Targets
from fewbox.core.errors import InputError
from fewbox.methods.csd import mirror
from fewbox.models import create_detector
from fewbox.models.descent import detect_nodes
from fewbox.models.yolov2 import YoloV2, region
from fewbox.recipes.presets import PRESETS
from fewbox.runs.first_weights import carry_over

PRIORS = [(20.0, 30.0), (70.0, 50.0)]
CLASSES = ["cat", "dog", "car"]
TREE = Tree(["animal", "car", "cat", "dog"], [-1, -1, 0, 0], [""] * 4).to_json()
WIDTH, HEIGHT = 128, 96
BOXES = torch.tensor([[[10.0, 12, 28, 50], [40, 20, 120, 80]], [[70, 60, 90, 94], [0, 0, 0, 0]]])
LABELS = torch.tensor([[0, 2], [1, -1]])


def yolo(classes=CLASSES, tree=None, **own):
    torch.manual_seed(0)
    values = {
        "detector": "yolov2",
        "backbone": "test_convnext",
        "network": {"weights": "random", "width": 16},
    }
    own = {"priors": sum(PRIORS, ()), "norm": "group"} | own
    return create_detector(to_settings(values | {"yolov2": own}, "test"), classes, tree)


def images(count=2):
    pixels = torch.rand(count, 3, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0))
    return Images(pixels, torch.tensor([[WIDTH, HEIGHT]] * count).float())


def targets(labels=LABELS, ignored=None, negatives=(True,) * 3):
    return Targets(BoxBatch.of(BOXES, labels, ignored), torch.tensor([negatives] * 2))


def with_raw_outputs(detector, raw):
    """`raw` is (B, rows, columns, priors, 5 + C)."""
    detector.output.register_forward_hook(lambda *_: raw.flatten(3).permute(0, 3, 1, 2))
    return detector


def totals(detector, wanted):
    return {
        name: loss.total for name, loss in detector.losses(detector.match(detector(images()), wanted)).items()
    }


def darknet_deltas(raw, boxes, labels, warming_up):
    """Minus the gradient for one image, predictor by predictor, as darknet's region layer defines it."""
    deltas = torch.zeros_like(raw)

    def box(row, column, prior):
        t = raw[row, column, prior]
        center = (t[:2].sigmoid() + torch.tensor([column, row])) * 32
        half = t[2:4].exp() * torch.tensor(PRIORS[prior]) / 2
        return torch.cat([center - half, center + half])[None]

    def pull(at, scale, x, y, w, h):
        t = raw[at]
        shift = t[:2].sigmoid()
        deltas[at][:2] = scale * (torch.tensor([x, y]) - shift) * shift * (1 - shift)
        deltas[at][2:4] = scale * (torch.tensor([w, h]) - t[2:4])

    def push(at, scale, target):
        objectness = raw[at][4].sigmoid()
        deltas[at][4] = scale * (target - objectness) * objectness * (1 - objectness)

    for at in map(tuple, torch.ones(raw.shape[:3]).nonzero().tolist()):
        push(at, float(box_iou(box(*at), boxes).max() <= 0.6), 0)
        if warming_up:
            pull(at, 0.01, 0.5, 0.5, 0, 0)
    for true, label in zip(boxes, labels, strict=True):
        (x, y), (w, h) = ((true[:2] + true[2:]) / 64).tolist(), (true[2:] - true[:2]).tolist()
        prior = int(
            box_iou(torch.tensor([[0, 0, w, h]]), torch.tensor([(0, 0, *p) for p in PRIORS])).argmax()
        )
        at = int(y), int(x), prior
        logs = math.log(w / PRIORS[prior][0]), math.log(h / PRIORS[prior][1])
        pull(at, 2 - w * h / (WIDTH * HEIGHT), x % 1, y % 1, *logs)
        push(at, 5, box_iou(box(*at), true[None])[0, 0])
        deltas[at][5:] = torch.eye(3)[label] - raw[at][5:].softmax(0)
    return deltas


@pytest.mark.parametrize("progress", [0.05, 0.5])
def test_the_region_loss_has_darknets_gradients(progress):
    detector = yolo(prior_warmup=0.1)
    raw = 0.5 * torch.randn(2, 3, 4, 2, 8)
    raw[0, 1, 2, 0, :4] = torch.tensor([0, 0, math.log(4), math.log(2)])  # a good box from the wrong prior
    with_raw_outputs(detector, raw.requires_grad_()).progress = progress
    losses = detector.losses(detector.match(detector(images()), targets()))
    sum(loss.total / loss.count for loss in losses.values()).backward()
    with torch.no_grad():
        deltas = [
            darknet_deltas(raw[i], BOXES[i, :n], LABELS[i, :n], progress < 0.1) for i, n in enumerate([2, 1])
        ]
    assert deltas[0][1, 2, 0, 4] == 0
    torch.testing.assert_close(raw.grad, -torch.stack(deltas) / 2)


@pytest.mark.parametrize("location", ["direct", "offset"])
def test_decoding_undoes_encoding(location):
    predictors = yolo(location=location)(images()).predictors
    boxes = BOXES[:, :1].expand(-1, 24, -1)
    torch.testing.assert_close(region.decode(region.encode(boxes, predictors), predictors), boxes)


def test_helpers_join_a_box_but_take_no_other_boxs_best_prior():
    predictors = yolo()(images(1)).predictors
    boxes = torch.tensor([[[-14.0, -4, 46, 36], [11, 11, 21, 21]]])  # both in the first cell

    def first_cell(labels, helper_iou):
        return region.responsible(predictors, BoxBatch.of(boxes, torch.tensor([labels])), 32, helper_iou)[
            0, :2
        ]

    assert first_cell([0, -1], 1).tolist() == [-1, 0]
    assert first_cell([0, -1], 0.2).tolist() == [0, 0]
    assert first_cell([0, 0], 0.2).tolist() == [1, 0]


def test_an_ignored_box_is_neither_target_nor_background():
    detector = yolo()
    matches = detector.match(detector(images()), targets(ignored=LABELS == 2))
    assert matches.boxes.present.sum(1).tolist() == [1, 1]
    background = matches.background[0].view(3, 4, 2)
    assert not background[1, 1:].any() and background[0, 1:].all()


def test_an_image_with_no_negatives_teaches_no_background():
    unknown, known = totals(yolo(), targets(negatives=(False,) * 3)), totals(yolo(), targets())
    assert unknown.pop("class/background") == 0 < known.pop("class/background")
    assert unknown == known


def test_what_looks_like_an_undeclared_class_is_not_background():
    raw = torch.zeros(2, 3, 4, 2, 8)
    raw[..., 5:] = torch.tensor([0.7, 0.2, 0.1]).log()
    detector = with_raw_outputs(yolo(), raw)
    matches = detector.match(detector(images()), targets(negatives=(False, True, True)))
    assert matches.background.max() == pytest.approx(0.3)
    as_darknet = with_raw_outputs(yolo(spare_undeclared=False), raw)
    matches = as_darknet.match(as_darknet(images()), targets(negatives=(False, True, True)))
    assert matches.background.unique().tolist() == [0, 1]


def test_background_keeps_its_weight_in_a_tree_with_few_boxed_classes():
    """Ten families of ten kinds, all of them classes. Only the first kind has boxes."""
    names = [f"node {number}" for number in range(110)]
    tree = Tree(names, [-1] * 10 + [number // 10 for number in range(100)], [""] * 110)
    detector, negatives = yolo(names, tree.to_json()), torch.arange(110)[None] == 10
    logits = torch.zeros(1, 3, 110)
    logits[0, 1, [0, 10]] = logits[0, 2, 5] = 30  # sure of that kind, and of another family
    assert detector.known_absent(logits, negatives)[0].tolist() == pytest.approx([0.9, 1, 0], abs=1e-4)
    assert detector.classes.unrelated(torch.arange(110)[None] == 0).sum() == 99


@pytest.mark.parametrize(
    "own",
    [
        {"stride": 16, "objectness": "cross-entropy", "tree": TREE},
        {"stride": 8, "passthrough": "wide", "norm": "batch"},
        {"passthrough": "none", "norm": "none", "location": "offset", "rescore": False},
        {"head": "linear", "stride": 16},
    ],
)
def test_each_variant_trains_all_of_its_head_with_and_without_boxes(own):
    detector = yolo(**own)
    losses, empty = totals(detector, targets()), totals(detector, targets(torch.full_like(LABELS, -1)))
    assert losses.keys() == empty.keys() and empty["box"] == empty["class"] == 0 < losses["box"]
    (sum(losses.values()) + sum(empty.values())).backward()
    for parameter in (*detector.neck.parameters(), *detector.output.parameters()):
        assert parameter.grad.isfinite().all() and parameter.grad.any()


def test_descent_names_a_box_as_exactly_as_it_is_sure():
    raw = torch.zeros(1, 3, 4, 2, 9)
    raw[..., 4] = -20
    raw[0, 0, 0, 0, 4:] = torch.tensor([9, 0.9, 0.1, 0.1, 0.9]).log()
    raw[0, 2, 3, 0, 4:] = torch.tensor([4, 0.9, 0.1, 0.5, 0.5]).log()
    found = detect_nodes(with_raw_outputs(yolo(tree=TREE), raw), images(1), 0.3)[0]
    assert [TREE["names"][label] for label in found.labels] == ["dog", "animal"]
    assert found.scores.tolist() == pytest.approx([0.9, 0.8])
    assert found.boxes[0].tolist() == [6, 1, 26, 31]
    with pytest.raises(InputError, match="--tree"):
        detect_nodes(yolo(), images(1))


def test_a_terrier_is_reported_once_and_as_a_dog_where_only_dogs_are_wanted():
    raw = torch.zeros(1, 3, 4, 2, 8)
    raw[..., 4] = -20
    raw[0, 0, 0, 0, 4:] = torch.tensor([9, 1, 0.8, 0.2]).log()
    tree = Tree(["dog", "terrier", "poodle"], [-1, 0, 0], [""] * 3)
    detector = with_raw_outputs(yolo(tree.names, tree.to_json()), raw)
    for wanted, label, score in [(None, 1, 0.72), (torch.tensor([True, False, False]), 0, 0.9)]:
        found = detector.detect(images(1), 0.3, wanted)
        assert found.labels[found.present].tolist() == [label]
        assert found.scores[found.present].tolist() == pytest.approx([score])


def test_a_mirrored_place_is_the_same_prior_in_the_mirrored_cell():
    detector = yolo()
    outputs = detector(images())
    found = detector.predict_regions(outputs, mirror(detector.reference_boxes(outputs), WIDTH))
    assert torch.equal(found.object_logits.view(2, 3, 4, 2), outputs.object_logits.view(2, 3, 4, 2).flip(2))


def test_the_rows_of_a_class_follow_its_name():
    old, new = yolo(), yolo(["bus", "car"])
    carry_over(old, new)
    before, after = (detector(images()) for detector in (old, new))
    torch.testing.assert_close(after.boxes, before.boxes)
    torch.testing.assert_close(after.class_logits[..., 1], before.class_logits[..., 2])


def test_the_priors_are_fitted_to_the_boxes():
    sizes = torch.tensor([[10.0, 40], [90, 30]]).repeat(5, 1)
    assert YoloV2.defaults(192, sizes, 5)["yolov2"]["priors"] == [10, 40, 90, 30]


@pytest.mark.parametrize(
    ("preset", "own", "classes", "parameters"),
    [
        ("yolov2", {}, 20, 50_655_389),
        ("yolov2", {}, 80, 50_962_889),
        ("yolov2", {"passthrough": "wide"}, 20, 67_137_565),
        ("yolo9000", {}, 9418, 48_793_101),
    ],
)
def test_the_presets_build_the_published_networks(preset, own, classes, parameters):
    settings = to_settings(merge(PRESETS[preset](), {"yolov2": own}), preset)
    with torch.device("meta"):
        with pytest.raises(InputError, match="No pretrained weights"):
            create_detector(settings, ["a"], None)
        settings = replace(settings, network=replace(settings.network, weights="random"))
        detector = create_detector(settings, list(map(str, range(classes))), None)
    assert sum(parameter.numel() for parameter in detector.parameters()) == parameters


def test_it_learns_two_images_by_heart():
    detector = yolo(**YoloV2.defaults(WIDTH, torch.tensor(PRIORS), 5)["yolov2"])
    optimizer = torch.optim.Adam(detector.parameters(), 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        sum(totals(detector, targets()).values()).backward()
        optimizer.step()
    found = detector.detect(images(), 0.4)
    for image, count in enumerate([2, 1]):
        overlaps, best = box_iou(BOXES[image, :count], found.boxes[image]).max(1)
        assert found.present[image].sum() == count and overlaps.min() > 0.7
        assert found.labels[image, best].tolist() == LABELS[image, :count].tolist()


def test_a_run_with_a_tree_predicts_in_the_users_names_or_by_descent(shapes, tiny, tmp_path):
    (tmp_path / "parts.txt").write_text("part\n  bolt\n  ring\n    nut\n    washer\n")
    settings = {"method": "supervised", "detector": "yolov2", "tree": tmp_path / "parts.txt", "steps": 2}
    fewbox.train(labeled=shapes / "labels.json", out=tmp_path / "run", **settings, **tiny)
    model, image = fewbox.load(tmp_path / "run"), next(shapes.rglob("*.[jp][pn]g"))
    assert set(model.predict(image, 0).names) & {"bolt", "nut", "washer"} and len(model.classes) == 3
    assert set(model.predict(image, 0, descend=True).names) & {"part", "ring"}
