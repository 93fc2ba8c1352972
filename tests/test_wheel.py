"""The package as a wheel, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
USE = """
import sys, fewbox
assert fewbox.__file__.startswith(sys.argv[2])
fewbox.tree(["bolt", "nut", "washer"], out="parts.tree")
small = {"backbone": "test_convnext", "network": {"weights": "random", "width": 16}, "image_size": 64}
short = {"preset": "unbiased-teacher-fcos", "batch": 2, "steps": 2}
fewbox.train(labeled=sys.argv[1], tree="parts.tree", out="run", **small, **short)
fewbox.predict("run", sys.argv[1] + "/0000.jpg", out="found.json", draw="drawn")
"""


def test_a_wheel_holds_every_file_and_works_alone(shapes, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {
        path.relative_to(source / "src").as_posix() for path in source.glob("src/**/*") if path.is_file()
    }
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert files - set(wheel.namelist()) == set()
        wheel.extractall(site)

    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", USE, shapes, site], cwd=tmp_path, env=environment, check=True)
    assert "<style>" in (tmp_path / "run" / "report.html").read_text("utf-8")
    assert (tmp_path / "drawn" / "0000.jpg").is_file()
