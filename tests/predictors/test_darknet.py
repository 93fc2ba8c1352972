import struct

import cv2
import numpy as np
import pytest
import torch

import fewbox
from fewbox.core.batches import Images
from fewbox.core.errors import InputError
from fewbox.models.darknet import Darknet, darknet19, darknet19_layers, reorg, stored_tensors
from fewbox.predictors.darknet import describe, import_model

CONV = "[convolutional]\nbatch_normalize=1\nfilters={}\nsize=3\nstride=1\npad=1\nactivation=leaky\n"
POOL = "[maxpool]\nsize=2\nstride={}\n"
# Tiny YOLOv2's pool of stride 1, and YOLOv2's passthrough.
CFG = (
    "[net]\nwidth=96\nheight=96\nchannels=3\n"
    + (CONV.format(8) + POOL.format(2)) * 5
    + CONV.format(16)
    + POOL.format(1)
    + "[route]\nlayers=-4\n[reorg]\nstride=2\n[route]\nlayers=-1,-3\n"
    + "[convolutional]\nfilters=16\nsize=1\nstride=1\npad=1\nactivation=linear\n"
    + "[region]\nanchors = 0.6,0.9, 2,1.5\nclasses=3\ncoords=4\nnum=2\nsoftmax=1\nthresh=.6\nrescore=1\n"
)


def write_weights(path, network, header=None):
    """Seeded weights in darknet's order, scaled so that the signal neither dies nor saturates."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(header or struct.pack("<3iq", 0, 2, 0, 0))
        for conv in (module for module in network.modules() if isinstance(module, torch.nn.Conv2d)):
            ranges = [(-0.2, 0.2)] + [(0.8, 1.2), (-0.2, 0.2), (0.8, 1.2)] * (conv.bias is None)
            for low, high in ranges:
                random.uniform(low, high, conv.out_channels).astype("<f4").tofile(file)
            bound = np.float32((5 / conv.weight[0].numel()) ** 0.5)
            ((2 * random.random(conv.weight.numel(), np.float32) - 1) * bound).tofile(file)
    return path


@pytest.fixture
def files(tmp_path):
    (tmp_path / "own.cfg").write_text(CFG)
    return tmp_path / "own.cfg", write_weights(tmp_path / "own.weights", describe(tmp_path / "own.cfg")[1])


def noise(height, width):
    pixels = torch.rand(1, 3, height, width, generator=torch.Generator().manual_seed(0))
    return Images(pixels, torch.tensor([[width, height]]).float())


def opencv(cfg, weights, images):
    network = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    network.setInput(images.pixels.numpy())
    return network.forward()


def assert_same_as_opencv(cfg, weights, images):
    """OpenCV gives rows of centre, size, objectness and class scores, with the low scores zeroed."""
    expected, detector = opencv(cfg, weights, images), import_model(cfg, weights).detector
    outputs = detector(images)
    found = detector.candidates(outputs)[0]
    corners = (found.boxes / images.sizes.repeat(1, 2)).numpy()
    np.testing.assert_allclose((corners[:, :2] + corners[:, 2:]) / 2, expected[:, :2], atol=1e-4)
    np.testing.assert_allclose(corners[:, 2:] - corners[:, :2], expected[:, 2:4], rtol=1e-3)
    np.testing.assert_allclose(detector.classify(outputs)[0][0], expected[:, 4], atol=1e-4)
    shown = expected[:, 5:] > 0
    assert shown.any() and expected[:, 4].std() > 0.02
    np.testing.assert_allclose(found.scores.numpy()[shown], expected[:, 5:][shown], atol=1e-4)


def test_reorg_is_darknets_and_not_space_to_depth():
    scrambled = reorg(torch.arange(16).view(1, 4, 2, 2), 2)
    assert scrambled.flatten().tolist() == [0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15]


@pytest.mark.parametrize("header", [struct.pack("<3iq", 0, 2, 0, 5), struct.pack("<4i", 0, 1, 0, 5)])
def test_a_small_network_gives_opencvs_outputs(files, header):
    cfg, weights = files
    cfg.write_text(CFG.replace("thresh=.6", "thresh=0.001"))
    assert_same_as_opencv(cfg, write_weights(weights, describe(cfg)[1], header), noise(96, 96))


@pytest.mark.parametrize(
    ("name", "parameters", "size"),
    [("yolov2-voc", 50_655_389, 202_704_244), ("yolov2", 50_962_889, 203_934_244)],
)
def test_the_released_networks_give_opencvs_outputs(real_data, tmp_path, name, parameters, size):
    text = (real_data / f"darknet/{name}.cfg").read_text()
    (cfg := tmp_path / "own.cfg").write_text(text.replace("thresh = .6", "thresh=0.001"))
    weights = write_weights(tmp_path / "own.weights", shape := describe(cfg)[1])
    assert (sum(map(torch.numel, shape.parameters())), weights.stat().st_size) == (parameters, size + 20)
    assert_same_as_opencv(cfg, weights, noise(128, 128))
    weights.unlink()


def test_yolo9000_gives_opencvs_outputs_and_cocos_classes(real_data, tmp_path):
    cfg = real_data / "darknet/yolo9000.cfg"
    weights = write_weights(tmp_path / "own.weights", shape := describe(cfg)[1])
    assert (sum(map(torch.numel, shape.parameters())), weights.stat().st_size) == (48_793_101, 195_230_024)
    detector, images = import_model(cfg, weights, real_data / "darknet/coco.names").detector, noise(64, 64)
    assert (len(detector.classes.names), detector.classes.logit_names[5177]) == (80, "person")

    (tmp_path / "own.cfg").write_text(cfg.read_text().partition("[region]")[0])  # OpenCV has no tree
    expected = opencv(tmp_path / "own.cfg", weights, images)[0].transpose(1, 2, 0).reshape(12, -1)
    np.testing.assert_allclose(detector(images).class_logits[0], expected[:, 5:], atol=1e-3)
    weights.unlink()


def test_darknet19_takes_darknets_weights(tmp_path):
    with torch.device("meta"):
        classifier = Darknet([*darknet19_layers(), "conv 1000 1 1 none linear"])
    assert sum(map(torch.numel, classifier.parameters())) == 20_842_376
    weights = write_weights(tmp_path / "darknet19.weights", classifier)
    network = darknet19(str(weights))
    assert stored_tensors(network)[0].tolist() == np.fromfile(weights, "<f4", 32, offset=20).tolist()
    assert (network.strides[-2:], network.channels[-2:]) == ([16, 32], [512, 1024])
    weights.unlink()


def test_an_imported_model_predicts_and_is_fine_tuned(files, shapes, tmp_path):
    (tmp_path / "own.names").write_text("nut\nbolt\ngear\n")
    fewbox.import_darknet(*files, names=tmp_path / "own.names", out=tmp_path / "own.safetensors")
    model = fewbox.load(tmp_path / "own.safetensors")
    assert set(model.predict(np.zeros((50, 70, 3), np.uint8), 0).names) == {"nut", "bolt", "gear"}

    settings = {"method": "supervised", "steps": 2, "batch": 2, "init": tmp_path / "own.safetensors"}
    fewbox.train(labeled=shapes / "labels.json", out=tmp_path / "run", **settings)
    tuned = fewbox.load(tmp_path / "run")
    assert tuned.settings.yolov2 == model.settings.yolov2 and "washer" in tuned.classes
    before, after = (each.detector.backbone.blocks["0"].conv.weight for each in (model, tuned))
    assert 0 < (before - after).abs().max() < 0.01


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[reorg]", "[shortcut]", r"line 67: \[shortcut\] is not supported"),
        ("[region]", "[yolo]", r"\[yolo\] ends the network"),
        ("activation=leaky", "activation=mish", r"line 5: \[convolutional\] has activation=mish"),
        ("size=3", "size=3\ngroups=2", "groups=2"),
        ("filters=8", "filters=many", "filters=many"),
        ("filters=8", "filters=" + "9" * 30, "own.cfg"),
        ("filters=8", "filters=100000", "has 1.* bytes, but the network needs"),
        ("classes=3", "classes=4", "filters=18"),
        ("num=2", "num=3", "6 numbers"),
        ("layers=-1,-3", "layers=-1,0", "Layer 14, `route 13 0`"),
        ("softmax=1", "tree=data/9k.tree", "names data/9k.tree, which is not there"),
        ("[net]", "hello", "line 1: expected"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(files, old, new, message):
    files[0].write_text(CFG.replace(old, new))
    with pytest.raises(InputError, match=message):
        import_model(*files)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-4], "bytes, but the network needs"),
        (lambda data: data + bytes(4), "bytes, but the network needs"),
        (lambda data: b"", "has 0 bytes"),
        (lambda data: data[:-4] + struct.pack("<f", np.nan), "NaN"),
    ],
)
def test_bad_weights_are_refused(files, spoil, message):
    files[1].write_bytes(spoil(files[1].read_bytes()))
    with pytest.raises(InputError, match=rf"own\.weights .*{message}"):
        import_model(*files)
