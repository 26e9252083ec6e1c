import gzip
import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "dlrm"
HEADER = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


@pytest.fixture
def clicks(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module("clicks")


def make_rows(count=200):
    """The label follows C1, and I1 numbers the rows."""
    random = np.random.default_rng(0)
    rows = []
    for number in range(count):
        categories = [f"{value:07x}e" if value else "" for value in random.integers(0, 9, 26)]
        counts = [str(value) if value < 50 else "" for value in random.integers(-2, 60, 12)]
        rows.append([str(int(categories[0] > "0000004")), str(number), *counts, *categories])
    return rows


def text(rows, separator="\t", end="\n"):
    return "".join(separator.join(row) + end for row in rows).encode()


def everything(data):
    return data.rows, [vars(data.training), vars(data.held_out)]


def test_a_criteo_file_is_read_cell_for_cell(clicks, tmp_path):
    rows = make_rows()
    (tmp_path / "day").write_bytes(text(rows))
    data = clicks.read_criteo(tmp_path / "day")
    assert (len(data.training), len(data.held_out), data.rows) == (180, 20, [8] * 26)
    keys = {}
    for part in (data.training, data.held_out):
        for label, dense, row_keys in zip(part.labels, part.dense, part.keys.tolist(), strict=True):
            row = rows[round(dense[0].expm1().item())]
            assert label == int(row[0])
            assert dense.tolist() == pytest.approx([np.log1p(max(0, int(cell or 0))) for cell in row[1:14]])
            for slot, (cell, key) in enumerate(zip(row[14:], row_keys, strict=True)):
                assert keys.setdefault((slot, key), cell) == cell and (key == -1) == (cell == "")


ROWS = make_rows()
FORMS = {
    "commas.csv": text(ROWS, ","),
    "header.tsv": text([HEADER, *ROWS]),
    "windows.csv": b"\xef\xbb\xbf" + text([HEADER, *ROWS, [""] * 40], ",", "\r\n"),
    "bom.tsv": b"\xef\xbb\xbf" + text(ROWS),
    "packed.csv.gz": gzip.compress(text([HEADER, *ROWS], ",")),
    "blank-lines.tsv": text([*ROWS[:5], [""], ["  "], *ROWS[5:]]),
    "packed.gz": gzip.compress(text(ROWS)),
    "spaced.csv": text([HEADER, *ROWS], ", "),
    "quoted.csv": text([[f'"{cell}"' for cell in row] for row in [HEADER, *ROWS]], ","),
    "floats.csv": text([[*(cell and f"{cell}.0" for cell in row[:14]), *row[14:]] for row in ROWS], ","),
    "label-last.csv": text([[*row[1:], row[0]] for row in [HEADER, *ROWS]], ","),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_usual_form_of_the_file_gives_the_same_data(name, clicks, tmp_path):
    (tmp_path / "clean").write_bytes(text(ROWS))
    (tmp_path / name).write_bytes(FORMS[name])
    torch.testing.assert_close(*(everything(clicks.read_criteo(tmp_path / each)) for each in (name, "clean")))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (text([*ROWS[:5], ROWS[5][1:], *ROWS[6:]]), "Row #6: Expected 40 columns, got 39"),
        (text(ROWS, ";"), "between tabs or commas"),
        (text([*ROWS[:5], ["2", *ROWS[5][1:]], *ROWS[6:]]), "row 6 has the label '2'"),
        (text([*ROWS, ["1", "many", *ROWS[0][2:]]]), "column I1 must hold numbers.*many"),
        (text([*ROWS, ["1", "inf", *ROWS[0][2:]]]), "column I1 must hold numbers.*inf"),
        (text([["n/a", *ROWS[0][1:]], *ROWS]), "column label must hold numbers"),
        (text([HEADER]), "0 rows"),
        (b"", "Empty"),
    ],
    ids=range(8),
)
def test_a_bad_file_gets_a_message_that_names_the_cause(content, words, clicks, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(clicks.DataError, match=words):
        clicks.read_criteo(tmp_path / "bad")


def test_the_example_learns_from_a_file(tmp_path):
    (tmp_path / "day.gz").write_bytes(gzip.compress(text(make_rows(3000))))
    script = ["python", EXAMPLE / "train.py", "--data", "day.gz", "--batch-size", "63", "--steps", "100"]
    command = [Path(sys.executable).with_name("roundel"), "run", "--processes", "2", "--", *script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"AUC ([\d.]+) on 300 held-out rows", done.stdout)[1]) > 0.95
    assert (Path(re.search(r"checkpoint: (.*)", done.stdout)[1]) / "manifest.json").exists()
    assert re.search(r"succeeded at step 100, [\d,]+ samples/s", done.stderr)
