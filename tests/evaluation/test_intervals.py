from dataclasses import replace

import numpy as np
import pytest
from evaluation.scenes import CLASSES, detections, oracle, random_found, random_truth, sample

from fewbox.data.dataset import Dataset
from fewbox.evaluation.intervals import Gain, compare, interval, weighted_ap
from fewbox.evaluation.scores import score
from fewbox.evaluation.table import tabulate


@pytest.mark.parametrize("seed", range(6))
def test_weights_equal_pycocotools_on_repeated_images(seed):
    truth = random_truth(seed, images=6, crowd=0.15, difficult=0.15)
    found = random_found(seed, truth)
    drawn = np.random.default_rng(seed).integers(6, size=6)
    repeated = Dataset(CLASSES, [replace(truth.samples[index], id=k) for k, index in enumerate(drawn)])
    weights = np.array([np.ones(6), np.bincount(drawn, minlength=6)])
    expected = oracle(truth, found).stats[0], oracle(repeated, [found[index] for index in drawn]).stats[0]
    assert weighted_ap(tabulate(truth, found), weights) == pytest.approx(expected)


def test_interval_is_as_wide_as_ap_varies_between_data_sets():
    truths = [random_truth(seed, images=40) for seed in range(60)]
    pairs = [(truth, random_found(seed, truth)) for seed, truth in enumerate(truths)]
    figures = [score(*pair).AP for pair in pairs]
    low, high = interval(*pairs[0])
    assert low < figures[0] < high
    assert high - low == pytest.approx(2 * 1.96 * np.std(figures), rel=0.3)
    assert interval(*pairs[0]) == (low, high)


def test_compare_tells_a_gain_from_luck():
    truth = random_truth(0, images=40)
    baseline, alike, better = (random_found(seed, truth, e) for seed, e in [(0, 0.1), (1, 0.1), (2, 0.03)])
    gain, luck = compare(truth, baseline, better), compare(truth, baseline, alike)
    assert pytest.approx(0, abs=1e-6) == gain.AP - (score(truth, better).AP - score(truth, baseline).AP)
    assert 0 < gain.low < gain.AP < gain.high
    assert luck.low < 0 < luck.high
    assert compare(truth, baseline, baseline) == Gain(0, 0, 0)  # the resamples are paired


@pytest.mark.parametrize("samples", [[], [sample([])], [sample([[0, 0, 9, 9]]), sample([])]])
def test_under_two_boxed_images_rule_nothing_out(samples):
    truth, found = Dataset(CLASSES, samples), [detections([[0, 0, 9, 9]], [0.9])] * len(samples)
    assert interval(truth, found) == (0, 1)
    assert compare(truth, found, found) == Gain(0, -1, 1)
