"""A history file that a spreadsheet has saved again."""

import shutil
from pathlib import Path

import pytest

from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.storage import records

pytestmark = pytest.mark.backend("torch")
RUN = Path(__file__).parent / "format1" / "runs" / "mnist-mlp-adam-seed0"


def resaved(tmp_path, prefix):
    run = shutil.copytree(RUN, tmp_path / "run")
    lines = (run / "history.csv").read_text("utf-8").splitlines()
    (run / "history.csv").write_bytes((prefix + "\r\n".join(lines)).encode())
    return records.read(run)


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    assert resaved(tmp_path, "\ufeff") == records.read(RUN)


def test_a_title_above_the_header_is_named(tmp_path):
    with pytest.raises(ExperimentError, match="must start with the line epoch,"):
        resaved(tmp_path, "My run\r\n")


def test_a_history_that_is_cut_short_anywhere_is_named(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    whole = (run / "history.csv").read_bytes().rstrip()
    for length in range(len(whole)):
        (run / "history.csv").write_bytes(whole[:length])
        with pytest.raises(ExperimentError, match=r"history\.csv"):
            records.read(run)


def test_a_column_of_notes_and_a_retyped_header_change_nothing(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    header, *rows = (run / "history.csv").read_text("utf-8").splitlines()
    lines = [header.title().replace(",", ", ") + ",Notes", *(f"{row},checked" for row in rows), " "]
    (run / "history.csv").write_text("\n".join(lines), "utf-8")
    assert records.read(run) == records.read(RUN)
