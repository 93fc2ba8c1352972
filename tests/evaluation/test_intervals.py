from dataclasses import replace

import numpy as np
import pytest
from evaluation.scenes import CLASSES, detections, oracle, random_found, random_truth, sample

from fewbox.datasets.dataset import Dataset
from fewbox.evaluation.intervals import Gain, compare, interval, weighted_ap
from fewbox.evaluation.scores import score
from fewbox.evaluation.table import tabulate

BOX = [0, 0, 9, 9]


@pytest.mark.parametrize("seed", range(6))
def test_weights_equal_pycocotools_on_repeated_images(seed):
    truth = random_truth(seed, images=6, crowd=0.15, difficult=0.15)
    found = random_found(seed, truth)
    drawn = np.random.default_rng(seed).integers(6, size=6)
    repeated = Dataset(CLASSES, [replace(truth.samples[index], id=k) for k, index in enumerate(drawn)])
    ids = [truth.samples[index].id for index in drawn]
    weights = np.array([np.ones(6), np.bincount(ids, minlength=6)])
    expected = oracle(truth, found).stats[0], oracle(repeated, [found[index] for index in drawn]).stats[0]
    assert weighted_ap(tabulate(truth, found), weights) == pytest.approx(expected)


def test_intervals_cover_the_figure_of_the_whole_set():
    whole = random_truth(0, images=600)
    baseline, better = random_found(0, whole), random_found(1, whole, error=0.08)
    whole_ap = score(whole, better).AP
    whole_gain = whole_ap - score(whole, baseline).AP
    covered, figures, widths = [], [], []
    for drawn in np.random.default_rng(0).integers(600, size=(40, 30)):
        truth = Dataset(CLASSES, [whole.samples[index] for index in drawn])
        first, second = ([found[index] for index in drawn] for found in (baseline, better))
        gain, (low, high) = compare(truth, first, second), interval(truth, second)
        covered.append((low <= whole_ap <= high, gain.low <= whole_gain <= gain.high))
        figures.append(score(truth, second).AP)
        widths.append(high - low)
    assert np.mean(covered, axis=0).min() >= 0.9
    assert np.mean(widths) < 6 * np.std(figures)  # and not by being wide


def test_compare_tells_a_gain_from_luck():
    truth = random_truth(0, images=40)
    baseline, alike, better = (random_found(seed, truth, e) for seed, e in [(0, 0.1), (1, 0.1), (2, 0.03)])
    gain, luck = compare(truth, baseline, better), compare(truth, baseline, alike)
    assert pytest.approx(0, abs=1e-6) == gain.AP - (score(truth, better).AP - score(truth, baseline).AP)
    assert 0 < gain.low < gain.AP < gain.high
    assert luck.low < 0 < luck.high
    assert compare(truth, baseline, baseline) == Gain(0, 0, 0)  # the resamples are paired


def half_found(labels, empty=0):
    """One object in each image, found in every other one."""
    truth = Dataset(CLASSES, [sample([BOX], [label]) for label in labels] + [sample([])] * empty)
    found = [detections([BOX], [0.9], [label])[: k % 2] for k, label in enumerate(labels)]
    return truth, found + [detections([], [])] * empty


@pytest.mark.parametrize(("images", "empty"), [(0, 0), (0, 30), (2, 0), (19, 30)])
def test_under_twenty_images_with_objects_give_no_interval(images, empty):
    truth, found = half_found([0] * images, empty)
    gain = compare(truth, [seen[:0] for seen in found], found)
    assert (interval(truth, found), gain.low, gain.high) == (None, None, None)
    assert pytest.approx(images // 2 / max(images, 1), abs=0.01) == gain.AP


@pytest.mark.parametrize(("rare", "has_interval"), [(9, False), (10, True)])
def test_a_rare_class_rules_out_the_interval_of_map_but_not_that_of_a_difference(rare, has_interval):
    truth, found = half_found([0] * (20 - rare) + [1] * rare)
    assert (interval(truth, found) is not None) == has_interval
    assert compare(truth, [seen[:0] for seen in found], found).low > 0


@pytest.mark.parametrize("found", [detections([], []), detections([BOX], [0.9])])
def test_all_wrong_or_all_right_is_not_certainty(found):
    assert interval(Dataset(CLASSES, [sample([BOX])] * 30), [found] * 30) is None
