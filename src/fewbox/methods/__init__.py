"""The methods, by name."""

from fewbox.methods.auto import AUTO
from fewbox.methods.base import Method
from fewbox.methods.supervised import SUPERVISED
from fewbox.methods.unbiased_teacher_v2 import UNBIASED_TEACHER_V2

METHODS: dict[str, Method] = {
    "auto": AUTO,
    "supervised": SUPERVISED,
    "unbiased-teacher-v2": UNBIASED_TEACHER_V2,
}
