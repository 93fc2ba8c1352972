"""Each command as a function. Only here are the folders below joined."""

from collections.abc import Sequence
from pathlib import Path

PathLike = str | Path
Sources = Sequence[PathLike] | PathLike
