import pytest
import torch

from fewbox.core.batches import PADDING_GREY, BoxBatch, Images, Targets
from fewbox.loading.mixing import mask, share_shown


def batch(channels, cell, count=200):
    """Images of 96 × 64 px that are 1 everywhere, each with a box over one square and one over all."""
    boxes = torch.tensor([[32.0, 16, 48, 32], [0, 0, 96, 64]]).expand(count, -1, -1)
    images = Images(torch.ones(count, channels, 64 // cell, 96 // cell), boxes[:, 1, 2:])
    return images, Targets(BoxBatch.of(boxes, torch.zeros(count, 2).long()), torch.ones(count, 1).bool())


def test_the_share_of_a_box_that_shows_is_that_of_its_pixels():
    torch.manual_seed(0)
    shown, corners = (torch.rand(8, 4, 6) < 0.5).float(), torch.randint(1, 30, (8, 5, 4))
    boxes = torch.cat([corners[..., :2], corners[..., :2] + corners[..., 2:]], -1)
    pixels = shown.repeat_interleave(16, 1).repeat_interleave(16, 2)
    counted = [
        [image[top:bottom, left:right].mean() for left, top, right, bottom in own]
        for image, own in zip(pixels, boxes, strict=True)
    ]
    torch.testing.assert_close(share_shown(boxes.float(), shown), torch.tensor(counted))


@pytest.mark.parametrize(("channels", "cell", "blank"), [(3, 1, PADDING_GREY), (5, 16, 0)])
def test_pixels_and_features_lose_whole_squares_and_a_hidden_box_is_not_taught(channels, cell, blank):
    torch.manual_seed(0)
    images, targets = mask(*batch(channels, cell), 0.6, cell)
    squares = images.pixels.unfold(2, 16 // cell, 16 // cell).unfold(3, 16 // cell, 16 // cell)
    hidden = (squares == blank).movedim(1, -1).flatten(3).all(-1)  # (B, 4, 6)
    assert torch.equal(~hidden, (squares == 1).movedim(1, -1).flatten(3).all(-1))
    assert hidden.float().mean().item() == pytest.approx(0.3, abs=0.04)
    assert torch.equal(targets.boxes.ignored[:, 0], hidden[:, 1, 2])
    assert torch.equal(targets.boxes.ignored[:, 1], hidden.sum((1, 2)) > 18)


def test_a_share_of_zero_changes_nothing():
    images, targets = mask(*batch(3, 1), 0, 1)
    assert (images.pixels == 1).all() and targets.boxes.is_target.all()
