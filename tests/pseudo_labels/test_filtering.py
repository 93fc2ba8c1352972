import numpy as np
import pytest
import torch

from fewbox.datasets.dataset import Kind, Sample
from fewbox.pseudo_labels.filtering import filter_pseudo_labels
from fewbox.pseudo_labels.thresholds import count_matched, score_histogram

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
    labels, scores = torch.tensor([0, 2, 0, 0, 2, -1]), torch.tensor([0.505, 0.3, 0.9, 0.7, 0.2, 0.8])
    histogram = score_histogram(labels, scores, 3)
    assert count_matched(histogram, torch.tensor([2, 1, 5])).tolist() == pytest.approx([0.51, 0, 0])


def test_half_as_many_boxes_again_as_the_labeled_set_has_are_taught_each_with_its_chance():
    samples = [labelled([HERE, THERE], [0, 0], scores) for scores in ([0.9, 0.35], [0.56, 0.3])]
    first, second = filter_pseudo_labels(samples, np.array([1.0]))
    assert (first.kind, first.boxes.tolist(), second.boxes.tolist()) == (Kind.BOXED, [HERE, THERE], [HERE])
    assert [*first.scores, *second.scores] == pytest.approx([1, 0.5, 0.8])


def test_images_in_which_the_teacher_finds_little_are_not_taught_as_empty():
    assert filter_pseudo_labels([labelled([HERE], [0], [0.09]), labelled([], [], [])], np.array([1.0])) == []


def test_a_tag_corrects_the_class_of_a_box():
    (sample,) = filter_pseudo_labels(
        [labelled([HERE, HERE, FAR], [0, 1, 0], [0.9, 0.1, 0.8], tags=(1,))], np.array([1.0, 0])
    )
    assert (sample.boxes.tolist(), sample.labels.tolist()) == ([HERE, FAR], [1, 0])
    assert sample.scores == pytest.approx([1, 0.4 / 0.7])


def test_a_given_threshold_replaces_the_fitted_ones():
    (sample,) = filter_pseudo_labels(
        [labelled([HERE, THERE, FAR], [0] * 3, [0.9, 0.6, 0.4])], np.array([9.0]), 0.5
    )
    assert sample.boxes.tolist() == [HERE, THERE]


def test_of_two_boxes_on_one_object_the_better_is_taught():
    (sample,) = filter_pseudo_labels([labelled([HERE, [0, 0, 10, 5]], [0, 0], [0.9, 0.8])], np.array([9.0]))
    assert sample.boxes.tolist() == [HERE]
