"""What the methods with a teacher share: their stages, and how two kinds of losses are joined."""

from collections.abc import Callable, Collection

from fewbox.detectors.base import Losses
from fewbox.methods.base import Source, Stage, Step, weigh
from fewbox.methods.supervised import burn_in
from fewbox.settings import Settings
from fewbox.settings.common import PseudoSettings


def teacher_and_student(
    losses: Callable[[Step], Losses],
) -> Callable[[Settings, Collection[Source]], list[Stage]]:
    """A burn-in, if it has a share of the run, and then the teacher's lessons."""

    def stages(settings: Settings, sources: Collection[Source]) -> list[Stage]:
        share = settings.pseudo.burn_in
        lessons = Stage(
            "mutual learning", 1 - share, losses, ("labeled", "unlabeled"), "copy student to teacher"
        )
        return [burn_in(share), lessons] if share else [lessons]

    return stages


def weighted_total(labeled: Losses, unlabeled: Losses, pseudo: PseudoSettings) -> Losses:
    """labeled + λ · unlabeled for classes and for boxes; as an average, each over 1 + λ."""
    class_weight, box_weight = pseudo.class_weight, 0 if pseudo.box_loss == "none" else pseudo.box_weight
    classes, boxes = (1 / (1 + class_weight), 1 / (1 + box_weight)) if pseudo.total == "average" else (1, 1)
    unlabeled = weigh(unlabeled, class_weight * classes, box_weight * boxes, "pseudo")
    return weigh(labeled, classes, boxes) | unlabeled
