import base64
import io
import os
import re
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

from fewbox.datasets.dataset import Dataset
from fewbox.predictors.base import as_sample
from fewbox.report.page import write_report
from fewbox.report.pictures import FP, TRUTH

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
STAGES_COMPARED = {
    "first_stage": {"AP": 0.143},
    "gain": {"AP": 0.157, "low": 0.1, "high": 0.2},
    "kept": "all images",
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.pieces = [], [], []
        self.feed(html)
        self.tables = [
            [
                [
                    re.sub("<small>.*|<.*?>", "", cell)
                    for cell in re.findall("(?s)<t[hd].*?>(.*?)</t[hd]>", row)
                ]
                for row in table.split("</tr>")[:-1]
            ]
            for table in re.findall("<table.*?</table>", html, re.DOTALL)
        ]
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
    truth = random_truth(0, images=30)
    found = random_found(0, truth)
    page = report(truth.samples, found)
    assert f"How good is the model? {100 * oracle(truth, found).stats[0]:.1f} mAP 95% interval" in page.text
    assert "images add" not in page.text
    assert "The image could not be read" in page.text


def control(gain, low, high):
    return {"control": {"val": {"AP": 0.3}, "gain": {"AP": gain, "low": low, "high": high}}}


def test_few_images_give_no_interval(report):
    truth = random_truth(0)
    text = report(truth.samples, random_found(0, truth), run=RUN | control(0.02, None, None)).text
    assert "On 12 held-out images: too few" in text
    assert "Too few images to tell" in text
    assert "interval" not in text


def test_two_stages_of_one_run_are_no_gain(report):
    text = report(run=RUN | STAGES_COMPARED).text
    assert "images add? Not measured" in text
    assert "15.7" not in text


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (control(0.03, 0.01, 0.05), ["+3.0 mAP", "+1.0 to +5.0", "control: better", "budget, scored 30.0"]),
        (control(0.03, -0.01, 0.05), ["no clear difference"]),
        (control(-0.03, -0.05, -0.01) | STAGES_COMPARED, ["-3.0 mAP", "control: worse"]),
        ({}, ["Not measured", "--control"]),
        ({"method": "supervised"}, ["None used"]),
        ({"images": RUN["images"] | {"tagged": 5}}, ["What did the unlabeled and tagged images add?"]),
        ({"stopped": "interrupted", "history": [], "stages": []}, ["step 2: interrupted", "Not scored"]),
    ],
)
def test_what_the_other_images_added(report, changes, expected):
    text = report(run=RUN | changes).text
    assert [phrase for phrase in expected if phrase not in text] == []


def test_the_tables_add_up_with_each_other_and_with_the_headline(report):
    truth = random_truth(1, images=30, crowd=0.1, difficult=0.1)
    page = report(truth.samples, random_found(1, truth, error=0.15))
    (_, *classes, total), (_, *types, all_types), (_, *matrix) = page.tables

    def numbers(rows, columns):
        return np.array([[int(cell.strip("-") or 0) for cell in row[columns]] for row in rows])

    objects, tp, fn, fp = counts = numbers(sorted(classes), slice(3, 7)).T
    assert objects.sum() == sum((~each.ignored).sum() for each in truth.samples)
    assert (objects == tp + fn).all()
    assert counts.sum(1).tolist() == list(map(int, total[3:7]))
    assert np.mean([float(row[1]) for row in classes]) == pytest.approx(float(total[1]), abs=0.1)
    assert f"the model? {total[1]} " in page.text
    assert f"finds {tp.sum() / objects.sum():.0%} of the {objects.sum()} objects" in page.text
    assert numbers(types, slice(1, 3)).sum(0).tolist() == [fp.sum(), fn.sum()]
    assert all_types[1:] == [total[6], total[5]]
    assert numbers(matrix, slice(1, None)).sum(1)[:3].tolist() == objects.tolist()
    assert numbers(matrix, slice(1, None)).sum(0)[:3].tolist() == (tp + fp).tolist()


def test_the_stages_add_up_to_the_run(report):
    stages = [("first", 1200, 3600.4), ("labelling", 0, 10.4), ("second", 34, 20.4)]
    stages = [dict(zip(("name", "steps", "seconds"), stage, strict=True)) for stage in stages]
    assert report(run=RUN | {"stages": stages, "steps": 1234, "seconds": 3640.2}).tables[0][1:] == [
        ["first", "1,200", "1:00:00"],
        ["labelling", "-", "0:00:11"],
        ["second", "34", "0:00:20"],
        ["Outside the stages", "-", "0:00:09"],
        ["Total", "1,234", "1:00:40"],
    ]


def test_the_image_counts_add_up(report):
    truth = random_truth(0, images=11)
    text = report(truth.samples, random_found(0, truth), run=RUN | {"refit": True}).text
    assert "102 labeled images: 90 to train on and 12 held out until the last stage. 1,000 unlabeled" in text
    assert "11 held-out images (1 more could not be read)" in text
    assert "12 held out." in report(run=RUN).text


def test_the_scores_of_stages_lead_to_the_headline(report):
    box = [0, 0, 9, 9]
    training = report([sample([box])], [detections([box], [0.9])], run=RUN | STAGES_COMPARED).text
    assert "first stage scored 14.3 mAP, and a later one, trained for longer, 30.0." in training
    assert "went on from “all images”, to the 100.0 at the top" in training


def test_a_model_that_finds_nothing(report):
    text = report([sample([[0, 0, 9, 9]])], [detections([], [])], run=RUN | {"refit": True}).text
    assert "0.0 mAP" in text
    assert "it draws no boxes" in text
    assert "went on to train on these images" in text
    assert "nan" not in text


def test_a_perfect_model_has_no_worst_images(report):
    page = report([sample([[0, 0, 9, 9]])], [detections([[0, 0, 9, 9]], [0.9])])
    assert ("0 false positives and 0 false negatives" in page.text, page.pictures()) == (True, [])


def test_a_crowded_image_is_explained(report):
    boxes = np.array([0, 0, 9, 9]) + 10 * np.arange(150)[:, None]
    text = report([sample(boxes)], [detections(boxes, [0.9] * 150)]).text
    assert "mAP is 100.0 with every detection scored" in text
    assert "finds 100% of the 150 objects" in text


def test_boxes_land_on_a_large_turned_jpeg(report, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (2560, 1280), "navy").save(tmp_path / "a.jpg", exif=exif)
    image = sample([[200, 400, 600, 1200]], path=str(tmp_path / "a.jpg"), width=1280, height=2560)
    labels, model = report([image], [detections([[800, 1600, 1200, 2400]], [0.9])]).pictures()
    assert labels.shape == (640, 320, 3)
    assert labels[200, 51] == pytest.approx(TRUTH, abs=25)
    assert model[500, 201] == pytest.approx(FP, abs=25)
    assert str(tmp_path) not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_deep_images_use_the_white_level_and_corrupt_ones_are_passed_over(report, tmp_path):
    Image.fromarray(np.full((8, 8), 1023, np.uint16)).save(tmp_path / "deep.png")
    (tmp_path / "bad.png").write_text("no image")
    pseudo = [(as_sample(tmp_path / name), detections([], [])) for name in ("bad.png", "deep.png")]
    (picture,) = report(run=RUN, pseudo=pseudo, value_range=(0, 4095)).pictures()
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
    report(samples, found, classes, title=MARKUP, run=run, pseudo=[(as_sample(path), found[0])])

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
