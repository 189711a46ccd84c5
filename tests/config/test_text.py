"""Text files in each encoding, however short."""

import random

import pytest

from robusttrain import DataError, load_config
from robusttrain.config.text import read_text

# Accented Latin, Greek and Cyrillic letters take two bytes, which are often valid GBK too.
ALPHABETS = [(1, 0x7F), (0xA0, 0x17F), (0x180, 0x7FF), (0x4E00, 0x9FFF), (0x10000, 0x10FFFF)]


@pytest.fixture(autouse=True)
def nothing_announced_yet(monkeypatch):
    monkeypatch.setattr("robusttrain.config.text._announced", [])


def read(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    return read_text(tmp_path / "file", 2**20)


def test_accented_letters_are_not_taken_for_chinese(tmp_path):
    (tmp_path / "my.yaml").write_text("options:\n  classes: [é, è]\n", "utf-8")
    assert load_config(tmp_path / "my.yaml").options.classes == ["é", "è"]


@pytest.mark.parametrize("seed", range(3))
def test_valid_utf_8_is_always_read_as_such(tmp_path, seed):
    draw = random.Random(seed)
    starts = ["", "", "classes: [", "MZ", "%PDF-", '<?xml version="1.0" encoding="GBK"?>']
    for _ in range(500):
        alphabets = draw.choices(draw.sample(ALPHABETS, 2), k=draw.randint(1, 8))
        text = draw.choice(starts) + "".join(chr(draw.randint(*each)) for each in alphabets)
        text = text.replace("\r", "\n")
        assert read(tmp_path, text.encode()) == text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(("gbk", text) for text in ("狗", "0 细胞\n1 背景\n", "甲·乙—丙", "丂", "鸟\n" * 20)),
        *(("cp1252", text) for text in ("é", "Straße\n", "vélo, piéton", "“œuf” €")),
        *((encoding, "猫é\n") for encoding in ("utf-8-sig", "utf-16", "utf-32")),
        *((encoding, "\ufeffa") for encoding in ("utf-16-be", "utf-32-be")),
        *((encoding, "") for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
    ],
)
def test_short_files_in_other_encodings(tmp_path, caplog, encoding, text):
    assert read(tmp_path, text.encode(encoding)) == text.lstrip("\ufeff")
    assert len(caplog.records) == (encoding == "cp1252")


def test_gbk_that_is_taken_for_windows_1252_is_announced_once(tmp_path, caplog):
    for _ in range(2):
        read(tmp_path, "細胞\n".encode("gbk"))
    (record,) = caplog.records
    assert "read as Windows-1252" in record.message


@pytest.mark.parametrize(
    "content",
    [b"\x89PNG\r\n\x1a\n\0\0", b"\x81\xff", b"a\0b\0", "vélo ".encode("utf-8-sig") + b"\xe9"],
)
def test_what_is_not_text_is_refused(tmp_path, caplog, content):
    with pytest.raises(DataError, match=r"is not text .* Save it as UTF-8"):
        read(tmp_path, content)
    assert not caplog.records
