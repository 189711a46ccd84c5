import base64
import io
import json
import random
import subprocess
import sys
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from robusttrain.report.html import write_report
from robusttrain.vision import record_evaluation

HOSTILE = "\"'></title></pre><script>alert(1)</script><img src=x onerror=alert(2)>细胞"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(path.read_text("utf-8"))
        self.text = "\n".join(self.texts)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def all(self, wanted):
        return [attributes for name, attributes in self.elements if name == wanted]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def fake_trainer(folder):
    trainer = SimpleNamespace(run_dir=folder, step=50, notices=[], images={})
    trainer.notify = lambda message, kind: trainer.notices.append(message)
    trainer.log_image = trainer.images.__setitem__
    return trainer


def example(index):
    mask = np.zeros((30, 40), np.uint8)
    return f"{HOSTILE}{index}.png", np.full((30, 40, 3), 20 * index, np.uint8), mask, mask + 1


@pytest.fixture
def run(tmp_path):
    rows = [{"step": step, "lr": 0.1, "train/loss": 1 / step} for step in range(1, 51)]
    rows[24]["val/miou"], rows[49]["val/miou"], rows[49][f"val/{HOSTILE}"] = 0.25, 0.625, 1
    write_lines(tmp_path / "metrics.jsonl", [*rows, {"step": 25, "eval": True, "val/miou": 0.875}])
    kinds = ["notice", "skip", "restart", HOSTILE]
    events = [{"kind": k, "step": 9, "rank": 1, "message": HOSTILE, "time": 1e9} for k in kinds]
    write_lines(tmp_path / "events.jsonl", events)
    status = {"state": "failed", "message": HOSTILE, "step": 50, "total_steps": 80}
    status["seconds"] = {"computing": 90, HOSTILE: 30}
    (tmp_path / "status.json").write_text(json.dumps(status))
    (tmp_path / "config.yaml").write_text(json.dumps({"trainer": HOSTILE}))
    (tmp_path / "diagnosis.txt").write_text(HOSTILE, "utf-8")
    record_evaluation(
        fake_trainer(tmp_path),
        classes=["road", HOSTILE],
        class_scores={"IoU": np.array([0.4321, np.nan])},
        confusion=np.array([[30, 10], [0, 5]]),
        image_scores=[0.5, 0.9, float("nan"), 0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8],
        image_score_name=HOSTILE,
        example=example,
    )
    return tmp_path


def test_the_page_shows_what_the_run_recorded(run):
    page = Page(write_report(run))

    charts = [chart["aria-label"] for chart in page.all("svg")]
    assert charts[:3] == ["train/loss", "val/miou", "lr"]
    for shown in ("last 0.625", "25 (eval)", "0.875", "50 of 80", "0.432", "75%", "1 min 30 s"):
        assert shown in page.texts
    assert "1 × skip, 1 × restart" in page.text
    assert "malformed" not in page.text
    originals = [image["src"] for image in page.all("img") if image["alt"] == "image"]
    pictures = [Image.open(io.BytesIO(base64.b64decode(src.split(",")[1]))) for src in originals]
    assert [round(np.mean(picture) / 20) for picture in pictures] == [3, 4, 5, 6, 1, 9, 8, 7]


def test_users_text_stays_text_and_nothing_is_fetched(run):
    evaluation = json.loads((run / "evaluation.json").read_text())
    evaluation["examples"][0]["truth"] = HOSTILE
    (run / "evaluation.json").write_text(json.dumps(evaluation))
    page = Page(write_report(run))

    assert page.texts.count(HOSTILE) >= 10
    assert page.all("script") == page.all("link") == []
    for _, attributes in page.elements:
        assert not any(name.startswith("on") for name in attributes)
        assert attributes.get("src", "data:").startswith("data:")
        assert attributes.get("href", "#").startswith("#")


def test_files_that_are_missing_cut_short_or_mangled_never_stop_the_page(run):
    originals = {path: path.read_bytes() for path in run.iterdir()}
    junk = [b"null", b"[]", b'"x"', b"NaN", b"1e999", b"-1", b"{}", b"true", b"9" * 400]
    draw = random.Random(0)
    for _ in range(150):
        for path, content in originals.items():
            words = content.replace(b",", b" ,").replace(b"}", b" }").split(b" ")
            for _ in range(3):
                words[draw.randrange(len(words))] = draw.choice(junk)
            cut = content[: draw.randrange(len(content))]
            path.write_bytes(draw.choice([content, cut, b" ".join(words), draw.randbytes(40)]))
            if draw.random() < 0.1:
                path.unlink()
        assert "Timeline" in write_report(run).read_text("utf-8")


@pytest.mark.parametrize("values", [[0], [5, 5], [1e-30, 1e30], [-3, 2], [1e-320, 2e-320]])
def test_any_curve_stays_inside_its_chart(tmp_path, values):
    rows = [{"step": step, "train/loss": value} for step, value in enumerate(values)]
    write_lines(tmp_path / "metrics.jsonl", rows)
    dots = Page(write_report(tmp_path)).all("circle")
    assert len(dots) == len(values)
    assert all(0 <= float(dot["cx"]) <= 360 and 0 <= float(dot["cy"]) <= 190 for dot in dots)


def test_a_long_run_is_thinned_but_keeps_every_score_and_its_end(tmp_path):
    rows = [{"step": step, "train/loss": step, "note": "x" * 200} for step in range(1, 30_001)]
    rows[1]["val/miou"], rows[2]["val/miou"] = 0.111, 0.222
    write_lines(tmp_path / "metrics.jsonl", rows)
    path = write_report(tmp_path)
    page = Page(path)

    assert {"0.111", "0.222", "30,000"} <= set(page.texts)
    assert "One training step in 2" in page.text
    assert path.stat().st_size < 50_000


def test_many_classes_get_a_list_of_confusions(tmp_path):
    matrix = np.eye(60, dtype=int) * 90
    matrix[7, 31] = 10
    record_evaluation(
        fake_trainer(tmp_path), classes=[f"c{i}" for i in range(60)], confusion=matrix
    )
    assert "c7\nc31\n10\n10.0%" in Page(write_report(tmp_path)).text


def test_sample_predictions_reach_tensorboard_and_a_failure_to_draw_is_only_a_warning(tmp_path):
    trainer = fake_trainer(tmp_path)
    record_evaluation(trainer, classes=["a", "b"], image_scores=[0.2, 0.1], example=example)
    assert {name: image.shape for name, image in trainer.images.items()} == {
        "val/worst_1": (288, 3 * 384, 3),
        "val/best_1": (288, 3 * 384, 3),
    }
    record_evaluation(trainer, classes=["a"], image_scores=[1], example=lambda index: 1 / 0)
    assert "ZeroDivisionError" in trainer.notices[0]
    assert json.loads((tmp_path / "evaluation.json").read_text())["classes"] == ["a"]


def test_the_command_needs_no_torch_and_refuses_a_folder_that_is_no_run(run, cli):
    command = [sys.executable, "-X", "importtime", "-m", "robusttrain", "report", str(run)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (run / "report.html").exists()
    assert not {"torch", "numpy"} & set(done.stderr.split())

    (run / "empty").mkdir()
    refused = cli("report", str(run / "empty"), cwd=run)
    assert refused.returncode == 2
    assert "is not a run folder" in refused.stdout
    assert list((run / "empty").iterdir()) == []
