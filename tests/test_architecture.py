import ast
import re
import subprocess
import sys
from pathlib import Path

import fewbox
from fewbox.recipes.table import METHODS

SOURCE = Path(fewbox.__file__).parent
LAYERS = [
    "cli",
    "api",
    "report",
    "recipes",
    "runs",
    "training",
    "methods",
    "pseudo_labels",
    "predictors",
    "evaluation",
    "models",
    "loading",
    "datasets",
    "classes",
    "config",
    "core",
]


def depth(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def test_imports_point_down():
    upward = []
    for file in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py", SOURCE / "__main__.py"}:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fewbox."):
                own, imported = file.relative_to(SOURCE).parts[0], node.module.split(".")[1]
                upward += [(file.name, node.module)] if depth(imported) < depth(own) else []
    assert upward == []


def test_help_and_mistakes_need_no_torch(tmp_path):
    script = """
import sys
from fewbox.cli import main
assert main(["--help"]) == 0
assert main(["train", "--labeled", "missing.json", "--out", "run"]) == 2
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "missing.json" in done.stderr


def test_the_guides_new_method_trains(shapes, tiny, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8")
    monkeypatch.setitem(METHODS, "self-training", None)  # so that it is removed afterwards
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], {})
    run = fewbox.train(
        labeled=shapes, method="self-training", detector="yolov2", steps=4, out=tmp_path, **tiny
    )
    assert "loss/pseudo/class" in run.metrics["history"][-1]["values"]
