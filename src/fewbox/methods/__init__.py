"""The methods, by name."""

from fewbox.methods.auto import AUTO
from fewbox.methods.base import Method
from fewbox.methods.csd import CSD
from fewbox.methods.pretrain import PRETRAIN
from fewbox.methods.soft_teacher import SOFT_TEACHER
from fewbox.methods.stac import STAC
from fewbox.methods.strong_weak import STRONG_WEAK
from fewbox.methods.supervised import SUPERVISED
from fewbox.methods.unbiased_teacher import UNBIASED_TEACHER
from fewbox.methods.unbiased_teacher_v2 import UNBIASED_TEACHER_V2

METHODS: dict[str, Method] = {
    "auto": AUTO,
    "supervised": SUPERVISED,
    "unbiased-teacher-v2": UNBIASED_TEACHER_V2,
    "strong-weak": STRONG_WEAK,
    "unbiased-teacher": UNBIASED_TEACHER,
    "stac": STAC,
    "csd": CSD,
    "soft-teacher": SOFT_TEACHER,
    "pretrain": PRETRAIN,
}
