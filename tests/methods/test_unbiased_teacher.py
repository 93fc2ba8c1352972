import pytest

import fewbox
from fewbox.methods.unbiased_teacher import UNBIASED_TEACHER
from fewbox.stored import to_settings


@pytest.mark.parametrize(
    ("method", "box_loss", "learns_edges"),
    [
        ("unbiased-teacher", "confidence", False),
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


def test_a_burn_in_without_a_share_is_left_out():
    planned = UNBIASED_TEACHER.stages(
        to_settings({"pseudo": {"burn_in": 0}}, "test"), ["labeled", "unlabeled"]
    )
    assert [(stage.name, stage.share) for stage in planned] == [("mutual learning", 1)]
