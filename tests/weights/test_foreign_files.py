"""Files as other code writes them. Nothing in them is imported or called."""

import argparse
import collections
import gzip
import os
import pickle
import sys
import tarfile
import types
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_close
from pets import network
from safetensors.torch import save_file
from torch import nn

from robusttrain import DataError
from robusttrain.checkpoint.weights import read_weights

GOOD, OTHER = network(seed=1).state_dict(), network(seed=2).state_dict()


def prefixed(prefix, tensors=GOOD):
    return {prefix + name: value for name, value in tensors.items()}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="w.pth", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


LAYOUTS = {
    "bare": GOOD,
    "state_dict": {"epoch": 3, "best": torch.tensor(0.5), "state_dict": prefixed("module.")},
    "model_state": {"model_state": prefixed("_orig_mod.module."), "cur_itrs": 9},
    "model_state_dict": {"model_state_dict": GOOD, "optimizer": {"param_groups": [], "s": OTHER}},
    "compiled part": {"net": {k.replace("body.", "body._orig_mod."): v for k, v in GOOD.items()}},
    "with a loss": {"state_dict": prefixed("net.") | {"criterion.weight": torch.ones(3)}},
    "by part": {name: part.state_dict() for name, part in network().named_children()},
    "list": [GOOD, 7],
    "whole model": network(),
    "wrapped whole model": {"model": nn.DataParallel(network()), "ema": None},
    "no counters": {k: v for k, v in GOOD.items() if "num_batches" not in k},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_prefixes(load, saved, layout):
    loaded = load(network(seed=0), saved(LAYOUTS[layout], "w.pth.tar"), whole=True)
    assert_close(loaded.tensors, GOOD, 0)
    assert not loaded.warned


def test_the_content_decides_and_not_the_suffix(load, saved, tmp_path):
    save_file(prefixed("model."), tmp_path / "w.bin")
    for file in (tmp_path / "w.bin", saved(GOOD, "w.safetensors")):
        assert_close(load(network(seed=0), file).tensors, GOOD, 0)


@pytest.mark.parametrize("is_zip", [True, False])
def test_half_precision_that_was_saved_on_a_gpu(load, saved, monkeypatch, is_zip):
    half = {name: value.half() for name, value in GOOD.items()}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        content = {"model": half, "args": argparse.Namespace(lr=np.float32(1))}
        file = saved(content, _use_new_zipfile_serialization=is_zip)
    assert b"cuda:3" in file.read_bytes()
    expected = {name: half[name].to(value.dtype) for name, value in GOOD.items()}
    assert_close(load(network(seed=0), file, whole=True).tensors, expected, 0)


THEIR_CODE = """
import enum
open(__file__ + '.imported', 'w').close()
class ConfigDict(dict): pass
class Rows(list): pass
class Mode(enum.Enum): A = 1
class History:
    __slots__ = ('values', 'method')
    class Inner: pass
    def mean(self): pass
"""


def test_objects_of_classes_that_are_not_imported(load, saved, tmp_path, monkeypatch):
    theirs = types.ModuleType("theirs")
    theirs.__file__ = str(tmp_path / "elsewhere")
    exec(THEIR_CODE, vars(theirs))
    history, meta = theirs.History(), theirs.ConfigDict(dataset_meta={"classes": ("a", "b", "c")})
    history.values, history.method, meta.frozen = np.arange(3.0), theirs.History.mean, True
    hub = [history, theirs.History.Inner(), theirs.Rows([1, 2]), {theirs.Mode.A: Path("x")}]
    hub += [collections.defaultdict(list, a=[1]), collections.deque([1]), np.random.get_state()]
    hub.append(hub)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "theirs", theirs)
        file = saved({"meta": meta, "state_dict": theirs.ConfigDict(GOOD), "message_hub": hub})
    (tmp_path / "theirs.py").write_text(THEIR_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    allowed = set(torch.serialization.get_safe_globals())

    assert_close(load(network(seed=0), file).tensors, GOOD, 0)
    assert read_weights(file).description == {"classes": ["a", "b", "c"]}
    assert not (tmp_path / "theirs.py.imported").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


class WithMetadata(torch.Tensor):
    """Like MONAI's MetaTensor."""


@pytest.mark.parametrize("is_zip", [True, False])
def test_subclasses_of_tensor_give_their_values(saved, is_zip):
    tensors = {name: value.as_subclass(WithMetadata) for name, value in GOOD.items()}
    tensors["head.bias"].affine = np.eye(2)
    found = read_weights(saved(tensors, _use_new_zipfile_serialization=is_zip)).tensors
    assert {type(value) for value in found.values()} == {torch.Tensor}
    assert_close(found, GOOD, 0)


def test_class_names_from_numpy_are_names_and_placeholders_are_not(saved):
    names = ["cat", "猫", "guinea pig"]
    for classes in (np.array(names), np.array(names, object), list(np.array(names))):
        assert read_weights(saved({**GOOD, "classes": classes})).description == {"classes": names}
    for classes in (np.arange(3), {0: "LABEL_0", 1: "LABEL_1"}):
        assert not read_weights(saved({**GOOD, "id2label": classes})).description


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_code_never_runs(load, saved, tmp_path, is_zip):
    marker, format = tmp_path / "marker", {"_use_new_zipfile_serialization": is_zip}
    file = saved({"model": GOOD, "x": Calls(exec, f"open({str(marker)!r}, 'w').close()")}, **format)
    assert_close(load(network(seed=0), file).tensors, GOOD, 0)
    with pytest.raises(DataError, match=r"would call \w+.mkdir.*Nothing was run"):
        read_weights(saved({"model": GOOD, "x": Calls(os.mkdir, str(marker))}, "os.pth", **format))
    assert not marker.exists()
    torch.load(file, weights_only=False)
    assert marker.exists()


def test_a_checkpoint_of_real_lightning(load, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    omegaconf = pytest.importorskip("omegaconf")

    class Module(lightning.LightningModule):
        def __init__(self, config, arguments, classes):
            super().__init__()
            self.save_hyperparameters()
            self.model = network()

        def training_step(self, batch):
            self.log("loss", loss := self.model(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    config = omegaconf.OmegaConf.create({"sizes": [1, 2], "optim": {"lr": "${sizes.0}"}})
    module = Module(config, argparse.Namespace(root=tmp_path), ["eel", "cat", "dog"])
    keeper = lightning.callbacks.ModelCheckpoint(tmp_path, monitor="loss")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[keeper], **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(4, 3).double(), 4))
    with pytest.raises(pickle.UnpicklingError):
        torch.load(keeper.best_model_path, weights_only=True)

    loaded = load(network(seed=0), keeper.best_model_path, classes=["cat", "dog", "eel"])
    expected = module.model.state_dict()
    expected |= {name: expected[name][[1, 2, 0]] for name in ("head.weight", "head.bias")}
    assert_close(loaded.tensors, expected, 0)
    assert "entry state_dict.model" in loaded.text


@pytest.mark.parametrize(
    ("content", "other", "reason"),
    [
        ({"model": OTHER, "ema": {"module": GOOD, "updates": 9}}, "model", "moving average"),
        (prefixed("net.", OTHER) | prefixed("net_ema.module."), "net", "moving average"),
        (  # mmengine swaps the two when it saves
            {"meta": {}, "ema_state_dict": prefixed("module.", OTHER), "state_dict": GOOD},
            "ema_state_dict.module",
            "moving average",
        ),
        ({"best": OTHER, "model": GOOD}, "best", "usual name"),
        ({"student": GOOD, "teacher": OTHER}, "teacher", "comes first"),
    ],
)
def test_of_several_networks_one_is_chosen_with_a_reason(load, saved, content, other, reason):
    file = saved(content)
    loaded = load(network(seed=0), file, whole=True)
    assert_close(loaded.tensors, GOOD, 0)
    assert reason in loaded.text
    assert f"{file}#{other}." in loaded.text
    assert loaded.warned == (reason == "comes first")
    assert_close(load(network(seed=0), f"{file}#{other}", whole=True).tensors, OTHER, 0)
    with pytest.raises(DataError, match=r"has no entry nosuch\. Give one of"):
        read_weights(f"{file}#nosuch")


def test_a_backbones_file_goes_into_a_larger_model(load, saved):
    body = network().body.state_dict()
    file = saved({"state_dict": prefixed("module.encoder.", body | {"fc.bias": torch.ones(9)})})
    loaded = load(network(seed=0), file)
    assert_close(loaded.tensors, network(seed=0).state_dict() | prefixed("body.", body), 0)
    assert "into the model's body" in loaded.text
    assert "head.weight, head.bias" in loaded.text
    with pytest.raises(DataError, match=r"nothing of the right name and shape for head\.weight"):
        load(network(seed=0), file, whole=True)

    twins = load(nn.ModuleDict({"left": network().body, "right": network().body}), file)
    assert twins.warned
    assert "fit right just as well" in twins.text


def test_a_poor_match_is_a_warning_and_a_chance_match_is_refused(load, saved):
    assert load(network(), saved({"head.weight": GOOD["head.weight"]})).warned
    unrelated = nn.Sequential(*(nn.Linear(size, size + 5) for size in range(1, 8)))
    with pytest.raises(DataError, match=r"does not fit this model.*It has 0\.weight"):
        load(network(), saved(unrelated.state_dict()))
    deeper = load(network(), saved(GOOD | {"body.4.weight": torch.ones(8, 8)}), whole=True)
    assert deeper.warned
    assert "no place for 1 tensor of the file: body.4.weight" in deeper.text
    with pytest.raises(DataError, match=r"head\.weight is \[3, 8\] in int8"):
        load(network(), saved(GOOD | {"head.weight": torch.ones(3, 8).char()}), whole=True)


def test_a_tied_tensor_that_the_file_holds_once(load, saved):
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    assert load(model, saved({"0.weight": torch.ones(4, 2)}), whole=True).tensors["1.weight"].all()


def test_a_file_that_is_not_weights_gets_its_true_cause(saved, tmp_path):
    good, old = saved(GOOD).read_bytes(), saved(GOOD, _use_new_zipfile_serialization=False)
    at = good.index(GOOD["head.weight"].numpy().tobytes())
    save_file(GOOD, tmp_path / "safe")
    with (
        zipfile.ZipFile(tmp_path / "zip", "w") as zipped,
        tarfile.open(tmp_path / "tar", "w") as tar,
    ):
        zipped.write(old)
        tar.add(old)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "script")
    cases = [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "is a web page"),
        (b"Entry not found", "is text.*Entry not found"),
        (good[:-200], "is truncated"),
        (good[:at] + b"rot" + good[at + 3 :], "damaged.*CRC"),
        (old.read_bytes()[:300], "is truncated"),
        (old.read_bytes()[:-9], "is truncated"),
        ((tmp_path / "safe").read_bytes()[:-9], "is truncated"),
        (gzip.compress(good), "Unpack it"),
        ((tmp_path / "zip").read_bytes(), "Unpack it"),
        ((tmp_path / "tar").read_bytes(), "is a tar archive"),
        ((tmp_path / "script").read_bytes(), "TorchScript.*torch.jit.load"),
        (pickle.dumps({"a": 1}), "plain pickle"),
        (saved(GOOD, pickle_protocol=4).read_bytes(), "pickle_protocol"),
        (saved({"epoch": 1}).read_bytes(), "holds no tensors"),
    ]
    for content, cause in cases:
        (tmp_path / "w.pt").write_bytes(content)
        with pytest.raises(DataError, match=cause):
            read_weights(tmp_path / "w.pt")
