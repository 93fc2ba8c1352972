"""Each command as a function. Only here are the folders below joined."""

from pathlib import Path

PathLike = str | Path
