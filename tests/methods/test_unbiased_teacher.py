import pytest

import fewbox


@pytest.mark.parametrize(
    ("method", "box_loss", "learns_edges"),
    [
        ("unbiased-teacher", "none", False),
        ("unbiased-teacher-v2", "none", False),
        ("unbiased-teacher-v2", "confidence", True),
    ],
)
def test_only_the_second_version_learns_the_edges_of_pseudo_boxes(
    method, box_loss, learns_edges, shapes, tiny, tmp_path
):
    own = {"detector": "faster-rcnn", "pseudo": {"threshold": 0.1, "box_loss": box_loss}}
    run = fewbox.train(labeled=shapes, out=tmp_path, method=method, steps=2, **tiny | own)
    values = run.metrics["history"][-1]["values"]
    learnt = {name.removeprefix("loss/pseudo/") for name in values if "pseudo/" in name and values[name] > 0}
    assert learnt == {"class", "class/rpn"} | ({"box"} if learns_edges else set())


def test_a_burn_in_without_a_share_is_left_out(shapes, tiny, tmp_path):
    run = fewbox.train(
        labeled=shapes, out=tmp_path, method="unbiased-teacher", steps=2, pseudo={"burn_in": 0}, **tiny
    )
    assert [(stage["name"], stage["steps"]) for stage in run.metrics["stages"]] == [("mutual learning", 2)]
