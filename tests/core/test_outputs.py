"""Typed outputs are written and read back under their stored keys."""

import json
from dataclasses import dataclass

import msgspec
import numpy as np
import pandas as pd
import pytest

from nichelens.data.core.migrations import PROVIDES_UP_TO_0_3
from nichelens.data.core.outputs import Output, array_field, array_group_field, info_field, table_field, write_result
from nichelens.data.core.provides import Provides
from nichelens.data.core.results import Provenance, Result
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.framework.registry import get_task_classes


class Summary(msgspec.Struct):
    cell_count: int = msgspec.field(name="n")


@dataclass(frozen=True, kw_only=True)
class ExampleOutput(Output):
    cell_table: pd.DataFrame = table_field("cells")
    gene_table: pd.DataFrame = table_field("genes", is_main=True)
    scores: np.ndarray = array_field("s")
    samples: np.ndarray | None = array_field("draws", default=None)
    weights: dict[str, np.ndarray] = array_group_field("network.")
    summaries: tuple[Summary, ...] = info_field("about")


@pytest.fixture
def result(tmp_path):
    output = ExampleOutput(
        cell_table=pd.DataFrame({"depth": [0.5, 1.5]}),
        gene_table=pd.DataFrame({"gene": ["Gfap"]}),
        scores=np.arange(3),
        weights={"bias": np.ones(2)},
        summaries=(Summary(np.int64(2)),),
    )
    write_result(tmp_path / "result", output, Provenance(task="example", dataset_id="id"))
    return Result(tmp_path / "result")


def test_fields_are_stored_under_their_keys(result):
    record = json.loads((result.directory / "result.json").read_text())
    assert (record["tables"], record["arrays"]) == (["genes", "cells"], ["s", "network.bias"])
    assert record["info"] == {"notes": [], "about": [{"n": 2}]}
    assert set(record) == {
        *("task", "task_version", "dataset", "user", "parameters", "reads", "methods", "versions", "seconds"),
        *("provides", "finished", "arrays", "tables", "cell_columns", "info", "filters", "filter_methods"),
        "device",
    }


def test_fields_are_read_back_with_their_types(result):
    output = ExampleOutput.from_result(result)
    assert output.cell_table["depth"].tolist() == [0.5, 1.5]
    assert output.scores.tolist() == [0, 1, 2]
    assert output.samples is None
    assert {name: values.tolist() for name, values in output.weights.items()} == {"bias": [1, 1]}
    assert output.summaries == (Summary(2),)


def test_missing_field_reads_as_default_or_raises(result):
    @dataclass(frozen=True, kw_only=True)
    class LaterOutput(Output):
        threshold: float = info_field("threshold", default=0.05)
        loadings: np.ndarray = array_field("loadings")

    output = LaterOutput.from_result(result)
    assert output.threshold == 0.05
    with pytest.raises(KeyError, match="no array 'loadings'"):
        _ = output.loadings


@pytest.mark.parametrize("method", [Result.table, Result.array])
def test_unknown_key_error_lists_stored_keys(result, method):
    with pytest.raises(NichelensError, match=r"has no \w+ '\.\./other'\. It has .*(genes|network\.bias)"):
        method(result, "../other")


def test_key_that_is_not_a_file_name_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not a valid file name"):
        write_result(tmp_path / "result", Output(files={"../x": print}), Provenance(task="example", dataset_id="id"))


def test_tasks_still_provide_what_their_migrated_results_do():
    for name, migrated in PROVIDES_UP_TO_0_3.items():
        provides, current = msgspec.convert(migrated, Provides), get_task_classes()[name].provides
        assert provides.embeddings.items() <= current.embeddings.items(), name
        assert provides == msgspec.structs.replace(current, embeddings=provides.embeddings), name
