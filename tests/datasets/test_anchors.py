import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fewbox
from fewbox.core.boxes import iou
from fewbox.core.errors import InputError
from fewbox.datasets.anchors import centered_iou, cluster, mean_iou

sizes = st.lists(st.tuples(st.integers(1, 500), st.integers(1, 500)), min_size=1, max_size=12).map(np.array)


@given(sizes, sizes)
def test_centered_iou_is_that_of_boxes_with_one_centre(boxes, priors):
    expected = iou(np.hstack([-priors, priors])[:, None], np.hstack([-boxes, boxes]))
    np.testing.assert_allclose(centered_iou(boxes, priors), expected)


def test_small_boxes_count_as_much_as_large_ones():
    """Euclidean k-means would merge the two small kinds, and split the large one."""
    kinds = np.array([[4.0, 8], [16, 6], [300, 300]])
    boxes = np.repeat(kinds, 200, 0) * np.random.default_rng(0).uniform(0.8, 1.2, (600, 2))
    np.testing.assert_allclose(cluster(boxes, 3), kinds, rtol=0.03)


def test_there_are_no_more_priors_than_sizes():
    boxes = np.array([[3.0, 5], [8, 2], [3, 5]])
    assert cluster(boxes, 5).tolist() == [[3, 5], [8, 2]]
    assert mean_iou(boxes, np.array([[3.0, 5]])) == pytest.approx((2 + 6 / 25) / 3)


def test_anchors_are_in_pixels_at_the_image_size(tmp_path):
    (tmp_path / "boxes.json").write_text(
        '{"images": [{"id": 1, "file_name": "a.jpg", "width": 200, "height": 100}],'
        '"categories": [{"id": 1, "name": "dog"}],'
        '"annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 50, 20]},'
        '{"image_id": 1, "category_id": 1, "bbox": [0, 0, 90, 90], "iscrowd": 1}]}'
    )
    found = fewbox.anchors(tmp_path / "boxes.json", count=1, image_size=400)
    assert found.to_json() == {"anchors": [[100, 40]], "mean_iou": 1, "image_size": 400}
    with pytest.raises(InputError, match="--count 1"):
        fewbox.anchors(tmp_path / "boxes.json", count=2)


@pytest.mark.parametrize(("count", "published"), [(5, 0.61), (9, 0.672)])
def test_the_papers_mean_iou_is_reached_on_voc(real_data, count, published):
    assert fewbox.anchors(real_data / "voc07", count=count).mean_iou >= published
