"""Click data in Criteo's shape: a label, 13 counts and 26 categories a row. It is read from a file, or generated."""

import functools
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import torch

DENSE_FEATURES, SLOTS = 13, 26
COLUMNS = ["label", *(f"I{n + 1}" for n in range(DENSE_FEATURES)), *(f"C{n + 1}" for n in range(SLOTS))]


class DataError(ValueError):
    pass


@dataclass(frozen=True)
class Clicks:
    labels: torch.Tensor  # [rows]
    dense: torch.Tensor  # [rows, 13]
    keys: torch.Tensor  # [rows, 26]; -1 where there is none

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | torch.Tensor) -> "Clicks":
        return Clicks(self.labels[rows], self.dense[rows], self.keys[rows])


@dataclass(frozen=True)
class Data:
    rows: list[int]  # Of each slot's table.
    training: Clicks
    held_out: Clicks

    def batch(self, step: int, share: range, batch_size: int) -> Clicks:
        """The rows at `share` of a step's global batch."""
        return self.training[(step * batch_size + torch.tensor(share)) % len(self.training)]

    def state_dict(self) -> dict[str, int]:
        """Keys are numbered as the file brings them, so a checkpoint means nothing with another file."""
        return {"crc32": zlib.crc32(self.held_out.keys.numpy().tobytes())}

    def load_state_dict(self, saved: dict[str, int]) -> None:
        if saved != self.state_dict():
            raise DataError("it was trained on other data")


def generate(count: int = 900_000) -> Data:
    """A hidden model gives each key a weight and a taste. Clicks follow the weights, matching tastes and the counts."""
    random = np.random.default_rng(0)
    rows = [int(size) for size in np.geomspace(20, 100_000, SLOTS)]
    dense = random.standard_normal((count, DENSE_FEATURES), dtype=np.float32)
    logits = dense @ random.normal(0, 0.2, DENSE_FEATURES).astype(np.float32) - 1.5
    keys = np.empty((SLOTS, count), dtype=np.int32)
    tastes = np.zeros((2, count), dtype=np.float32)
    for slot, size in enumerate(rows):
        keys[slot] = np.exp(random.random(count, dtype=np.float32) * np.float32(np.log(size))) - 1  # Few keys are hot.
        weight, taste = random.normal(0, 0.3, (2, size)).astype(np.float32)
        logits += weight[keys[slot]]
        tastes[slot % 2] += taste[keys[slot]]
    labels = random.logistic(size=count) < logits + 0.5 * tastes[0] * tastes[1]
    clicks = Clicks(torch.from_numpy(labels).float(), torch.from_numpy(dense), torch.from_numpy(keys).T.contiguous())
    return Data(rows, clicks[50_000:], clicks[:50_000])


def read_criteo(path: Path) -> Data:
    """Tabs or commas, with a header or without, compressed or not. Each rank holds the whole file's rows."""
    table = _read_table(path)
    if len(table) < 10:
        raise DataError(f"it has {len(table)} rows, which is too few to hold a tenth out")
    labels = _numbers(table, "label")
    if bad := np.flatnonzero((labels != 0) & (labels != 1))[:1].tolist():
        raise DataError(f"data row {bad[0] + 1} has the label {table['label'][bad[0]].as_py()!r}, and not 0 or 1")
    counts = np.stack([_numbers(table, name) for name in COLUMNS[1 : 1 + DENSE_FEATURES]], axis=1)
    dense = np.log1p(np.nan_to_num(counts).clip(min=0))
    categories = [pc.dictionary_encode(table[name].combine_chunks()) for name in COLUMNS[-SLOTS:]]
    keys = np.stack([each.indices.fill_null(-1).to_numpy() for each in categories], axis=1)
    clicks = Clicks(torch.tensor(labels), torch.from_numpy(dense), torch.from_numpy(keys))
    # Shuffled, since a file may be sorted by its label.
    order = torch.randperm(len(clicks), generator=torch.Generator().manual_seed(0))
    held_out, training = clicks[order[: len(order) // 10]], clicks[order[len(order) // 10 :]]
    if len(held_out.labels.unique()) < 2:
        raise DataError(f"its {len(held_out)} held-out rows all have one label, so there would be no AUC")
    return Data([max(1, len(each.dictionary)) for each in categories], training, held_out)


def _skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
    return "error" if row.text.strip() else "skip"


def _read_table(path: Path) -> pa.Table:
    with pa.input_stream(path) as stream:
        first_line = next(iter(stream.read(1 << 16).strip(b"\r\n").splitlines()), b"")
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=COLUMNS, use_threads=False),  # With threads, errors name no row.
            pyarrow.csv.ParseOptions(
                delimiter="\t" if b"\t" in first_line else ",", invalid_row_handler=_skip_if_blank
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(COLUMNS, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise DataError(f"expected UTF-8 with 40 columns, between tabs or commas: {str(error)[:200]!r}") from error
    cells = [pc.utf8_trim_whitespace(column) for column in table.columns]
    table = pa.table([pc.if_else(pc.equal(column, ""), None, column) for column in cells], names=COLUMNS)
    table = table.filter(functools.reduce(pc.or_, map(pc.is_valid, table.columns)))  # Spreadsheets leave empty rows.
    first_row = [column[0].as_py() or "" for column in table.columns] if len(table) else []
    if not first_row or not all(cell[:1].isalpha() for cell in first_row[: 1 + DENSE_FEATURES]):
        return table
    names = [name.lower() for name in first_row]
    if set(names) == {name.lower() for name in COLUMNS}:  # The usual names may come in any order.
        table = table.select([names.index(name.lower()) for name in COLUMNS]).rename_columns(COLUMNS)
    return table.slice(1)


def _numbers(table: pa.Table, name: str) -> np.ndarray:
    """NaN for an empty cell."""
    try:
        numbers: np.ndarray = table[name].cast(pa.float32()).to_numpy()
    except pa.ArrowInvalid as error:
        raise DataError(f"column {name} must hold numbers: {str(error)[:200]!r}") from error
    if np.isinf(numbers).any():
        raise DataError(f"column {name} must hold numbers, and not infinity")
    return numbers
