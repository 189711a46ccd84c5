import json
import shutil

import numpy as np
import pytest
from PIL import Image

from robusttrain.vision.deploy.check.duplicates import image_findings

PLAIN = """
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from robusttrain import Trainer

class Pictures(Dataset):
    classes = ["cat", "dog", "yak"]
    def __init__(self, split):
        self.numbers = range(20) if split == "train" else range(19, 24)
    def __len__(self):
        return len(self.numbers)
    def __getitem__(self, index):
        number = self.numbers[index]
        if number == 3:
            raise OSError("lost file")
        image = torch.full((3, 16, 16), number / 30 if number != 5 else float("nan"))
        return image, 2 if number == 23 else number % 2

class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield {"x": torch.randn(4)}

class Plain(Trainer):
    def build_model(self):
        return torch.nn.Linear(1, 1)
    def compute_losses(self, model, batch):
        return model(batch).sum()
    def build_dataset(self, split):
        print("chatter")
        return DATASET
"""


@pytest.fixture
def check_plain(command, tmp_path):
    def check(dataset, *flags):
        (tmp_path / "plain.py").write_text(PLAIN.replace("DATASET", dataset))
        (tmp_path / "plain.yaml").write_text("trainer: plain:Plain")
        return command("check", "plain.yaml", *flags)

    return check


def findings_of(done):
    return {finding["kind"]: finding for finding in json.loads(done.out)["findings"]}


def test_a_plain_dataset_is_audited_by_loading_it(check_plain, tmp_path):
    done = check_plain("Pictures(split)", "--json")
    result, findings = json.loads(done.out), findings_of(done)

    assert done.status == 0
    assert result["splits"]["train"]["class_counts"] == {"cat": 10, "dog": 9}
    assert findings["sample_error"]["files"] == ["sample 3: OSError: lost file"]
    assert findings["not_finite"]["files"] == ["sample 5"]
    assert findings["shared_sample"]["files"] == ["val sample 0 = train sample 19"]
    assert "'yak'" in findings["class_not_in_train"]["message"]
    assert len(findings) == 4
    assert Image.open(tmp_path / result["contact_sheet"]).width > 1000


def test_an_endless_stream_is_sampled(check_plain):
    done = check_plain("Endless() if split == 'train' else None", "--samples", 7)
    assert done.status == 0
    assert "train: a stream, of which 7 were loaded" in done.text
    assert "sample['x']: float32 [4]" in done.text
    assert "no validation" in done.text


@pytest.mark.parametrize(
    ("dataset", "said"),
    [
        ("[]", "gave no samples"),
        ("DataLoader(Pictures(split))", "the trainer makes the loader"),
        ("[torch.zeros(2), torch.zeros(3)]", "cannot be put into a batch"),
        ("torch.utils.data.Subset(Pictures(split), [3])", "lost file"),
    ],
)
def test_what_cannot_be_trained_on_exits_2(check_plain, dataset, said):
    done = check_plain(dataset, "--json")
    assert done.status == 2
    assert json.loads(done.out)["ok"] is False
    assert said in json.loads(done.out)["error"]


def test_a_recipes_folder_is_audited_and_left_untouched(segmenter, command, tmp_path):
    data = shutil.copytree(segmenter.data, tmp_path / "data")
    for kind in ("images", "masks"):
        shutil.copy(data / f"train/{kind}/1.png", data / f"val/{kind}/copy.png")
    (data / "train/masks/2.png").unlink()
    before = sorted(data.rglob("*"))
    done = command("check", "deeplab", "options.data=data", "run.dir=run", "--json")

    assert done.status == 0
    findings = findings_of(done)
    (pair,) = findings["shared_image"]["files"]
    assert "copy.png" in pair
    assert pair.endswith("train/images/1.png")
    assert any(file.endswith("2.png") for f in findings.values() for file in f["files"])
    masks = [np.array(Image.open(path)).ravel() for path in data.glob("val/masks/*")]
    counts = json.loads(done.out)["splits"]["val"]["class_counts"]
    assert list(counts.values()) == np.bincount(np.concatenate(masks)).tolist()
    assert sorted(data.rglob("*")) == before
    assert (tmp_path / "run/check.png").exists()


def test_a_model_that_fit_would_refuse_is_refused(segmenter, command):
    done = command("check", "deeplab", f"options.data={segmenter.data}", "options.backbone=resnut")
    assert done.status == 2
    assert "resnut" in done.text


def test_copies_are_found_resized_and_recompressed_but_similar_scenes_are_not(tmp_path):
    def scene(seed):
        cells = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
        return Image.fromarray(cells).resize((400, 300), Image.Resampling.BICUBIC)

    for seed in range(30):
        scene(seed).save(tmp_path / f"t{seed}.bmp")
    scene(1).save(tmp_path / "v-same.png")
    scene(2).resize((201, 150)).save(tmp_path / "v-smaller.jpg", quality=70)
    scene(99).save(tmp_path / "v-new.png")
    moved = scene(3)
    moved.paste((255, 255, 255), (100, 100, 125, 125))
    moved.save(tmp_path / "v-with-an-object.png")
    (tmp_path / "v-cut.png").write_bytes((tmp_path / "v-new.png").read_bytes()[:999])
    findings = image_findings(sorted(tmp_path.glob("t*")), sorted(tmp_path.glob("v*")))

    assert {f.kind: [x.replace(f"{tmp_path}/", "") for x in f.files] for f in findings} == {
        "unreadable": ["v-cut.png"],
        "shared_image": ["v-same.png = t1.bmp"],
        "similar_image": ["v-smaller.jpg ~ t2.bmp"],
    }
