"""A history file that a spreadsheet has saved again."""

import shutil
from pathlib import Path

import pytest

from keras_lrr.experiments import records
from keras_lrr.experiments.errors import ExperimentError

pytestmark = pytest.mark.backend("torch")
RUN = min(Path(__file__).parent.rglob("history.csv")).parent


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
