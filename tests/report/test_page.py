import base64
import io
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from evaluation.scenes import CLASSES, detections, oracle, random_found, random_truth, sample
from PIL import Image

from fewbox.data.dataset import Dataset
from fewbox.report.page import write_report
from fewbox.report.pictures import TRUE, WRONG

MARKUP = "\"'><script>console.error(1)</script>{{7*7}}"
FILE_NAME = '"><script>console.error(1).png'
RUN = {
    "method": "auto",
    "detector": "fcos",
    "backbone": "resnet18",
    "images": {"labeled": 90, "held_out": 12, "unlabeled": 1000, "tagged": 0},
    "steps": 2,
    "seconds": 75.0,
    "seconds_per_step": 0.3,
    "pseudo_boxes_per_image": None,
    "stopped": None,
    "stages": [{"name": "burn-in", "steps": 2, "seconds": 70.0}],
    "history": [
        {"step": 1, "stage": "burn-in", "values": {"loss": float("nan"), "lr": 0, "loss/class": None}},
        {"step": 2, "stage": "mutual", "values": {"loss": 1.5, "pseudo_boxes": 0.7}},
    ],
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.pieces = [], [], []
        self.feed(html)
        self.text = " ".join("".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href", "srcset")]

    def handle_data(self, data):
        self.pieces.append(data)

    def pictures(self):
        jpegs = [each.partition(",")[2] for each in self.addresses if each.startswith("data:image")]
        return [np.array(Image.open(io.BytesIO(base64.b64decode(each))), int) for each in jpegs]


@pytest.fixture
def report(tmp_path):
    def write(samples=(), found=(), classes=CLASSES, **more):
        settings = {"title": "weld", "threshold": 0.4} | more
        write_report(tmp_path / "report.html", truth=Dataset(classes, samples), found=found, **settings)
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return write


def test_the_page_opens_with_the_score(report):
    truth = random_truth(0)
    found = random_found(0, truth)
    page = report(truth.samples, found)
    assert f"How good is the model? {100 * oracle(truth, found).stats[0]:.1f} AP 95% interval" in page.text
    assert "images add" not in page.text
    assert "The image could not be read" in page.text


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"gain": {"AP": 0.03, "low": 0.01, "high": 0.05}}, ["+3.0 AP", "+1.0 to +5.0", "They helped"]),
        ({"gain": {"AP": 0.03, "low": -0.01, "high": 0.05}}, ["No clear difference"]),
        (
            {
                "gain": {"AP": -0.03, "low": -0.05, "high": -0.01},
                "first_stage": {"AP": 0.3},
                "kept": "labels alone",
            },
            ["−3.0 AP", "did harm", "30.0 AP on the labels alone, and 27.0", "model from labels alone"],
        ),
        ({}, ["Not measured", "--unlabeled none", "2 steps in 1 min 15 s"]),
        ({"method": "supervised"}, ["None used"]),
        ({"images": RUN["images"] | {"tagged": 5}}, ["What did the unlabeled and tagged images add?"]),
        ({"stopped": "interrupted", "history": [], "stages": []}, ["step 2: interrupted", "Not scored"]),
    ],
)
def test_what_the_other_images_added(report, changes, expected):
    text = report(run=RUN | changes).text
    assert [phrase for phrase in expected if phrase not in text] == []


def test_a_model_that_finds_nothing(report):
    text = report([sample([[0, 0, 9, 9]])], [detections([], [])], run=RUN | {"refit": True}).text
    assert "0.0 AP" in text
    assert "it draws no boxes" in text
    assert "went on to train on these images" in text
    assert "nan" not in text


def test_a_perfect_model_has_no_worst_images(report):
    page = report([sample([[0, 0, 9, 9]])], [detections([[0, 0, 9, 9]], [0.9])])
    assert ("0 misses and 0 false alarms" in page.text, page.pictures()) == (True, [])


def test_a_crowded_image_is_explained(report):
    boxes = np.array([0, 0, 9, 9]) + 10 * np.arange(150)[:, None]
    text = report([sample(boxes)], [detections(boxes, [0.9] * 150)]).text
    assert "AP is 100.0 with every detection scored" in text
    assert "finds 100% of the 150 objects" in text


def test_boxes_land_on_a_large_turned_jpeg(report, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (2560, 1280), "navy").save(tmp_path / "a.jpg", exif=exif)
    image = sample([[200, 400, 600, 1200]], path=str(tmp_path / "a.jpg"), width=1280, height=2560)
    labels, model = report([image], [detections([[800, 1600, 1200, 2400]], [0.9])]).pictures()
    assert labels.shape == (640, 320, 3)
    assert labels[200, 51] == pytest.approx(TRUE, abs=25)
    assert model[500, 201] == pytest.approx(WRONG, abs=25)
    assert str(tmp_path) not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_deep_images_use_the_white_level_and_corrupt_ones_are_passed_over(report, tmp_path):
    Image.fromarray(np.full((8, 8), 1023, np.uint16)).save(tmp_path / "deep.png")
    (tmp_path / "bad.png").write_text("no image")
    pseudo = [(str(tmp_path / name), detections([], [])) for name in ("bad.png", "deep.png")]
    (picture,) = report(run=RUN, pseudo=pseudo, white_level=4095).pictures()
    assert picture.mean() == pytest.approx(64, abs=2)


def test_a_file_name_that_is_not_unicode(report):
    assert "caf?.png" in report([sample([[0, 0, 9, 9]], path="caf\udce9.png")], [detections([], [])]).text


def test_scoring_and_reporting_do_without_torch():
    code = "import sys, fewbox.report.page; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.fixture
def browse(tmp_path):
    """Open a file of `tmp_path` in Chromium. Gives its DOM, its console messages and the paths requested."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    def open_page(name):
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
        flags += (
            " --disable-component-update --disable-sync --no-proxy-server --enable-logging=stderr --dump-dom"
        )
        flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
        command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / f'profile-{name}'}"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        command += [f"http://127.0.0.1:{server.server_port}/{name}"]
        requests.clear()
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
        return Page(done.stdout), [line for line in done.stderr.splitlines() if ":CONSOLE" in line], requests

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield open_page
        server.shutdown()


def test_in_a_browser_names_stay_text_and_nothing_is_fetched(report, browse, tmp_path):
    path, truth, classes = str(tmp_path / FILE_NAME), random_truth(0), (MARKUP, "傷", "cat")
    Image.new("RGB", (300, 300)).save(path)
    found = [replace(seen, classes=classes) for seen in random_found(0, truth)]
    history = [*RUN["history"], {"step": 3, "stage": MARKUP, "values": {MARKUP: 1}}]
    run = RUN | {"stopped": MARKUP, "backbone": MARKUP, "history": history}
    samples = [replace(each, path=path) for each in truth.samples]
    report(samples, found, classes, title=MARKUP, run=run, pseudo=[(path, found[0])])

    page, console, requests = browse("report.html")
    assert (console, requests) == ([], ["/report.html"])
    assert "script" not in page.tags
    assert all(address.startswith("data:") for address in page.addresses)
    assert len(page.pictures()) == 13
    assert page.text.count(MARKUP) == 8  # title 2, backbone, cause, stage, class table, confusions 2
    assert FILE_NAME in page.text

    # The page's policy turns any request into a console message. This shows that one would be seen.
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    (tmp_path / "leaky.html").write_text(html.replace("<main>", '<main><img src="a.png">'), encoding="utf-8")
    assert "a.png" in "".join(browse("leaky.html")[1])
