"""What all tasks have in common: dependencies, the cache, option validation and the generated commands."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.data.core.outputs import info_field
from nichelens.data.core.standard_outputs import LayoutOutput
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.framework.registry import get_task_classes
from nichelens.models.running import get_cached_result, run
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.colocalization import Colocalization
from nichelens.models.tasks.niches import Niches
from tests.builders import simulate_striped_tissue, store_current_result

TASKS_WITH_COMMANDS = [task_class for task_class in get_task_classes().values() if task_class.command]


def test_unlabelled_cells_are_clustered_first_and_named_by_their_markers(library):
    dataset = library.add_dataset(simulate_striped_tissue(labelled=False), "tissue")
    pairs = run(Colocalization(), dataset).table()
    dataset = library.dataset("tissue")
    clusters, true_codes = dataset.get_labels(), dataset.get_labels("cell_type").codes
    assert set(pairs["a"]) == set(clusters.names)
    for cluster_name, cell_indices in zip(clusters.names, clusters.iter_members(), strict=True):
        (true_code,) = set(true_codes[cell_indices])
        first_marker_index = int(cluster_name.partition("/")[0].removeprefix("Gene"))
        assert first_marker_index // 5 == true_code


def test_equal_request_is_read_from_the_cache(library, monkeypatch):
    dataset = library.add_dataset(simulate_striped_tissue(300), "tissue")
    result = run(Clusters(resolution=1), dataset)
    monkeypatch.setattr(Clusters, "run", None)
    assert run(Clusters(resolution=1.0), dataset).key == result.key


def test_other_dataset_option_or_selection_misses_the_cache(library):
    dataset, other = (library.add_dataset(simulate_striped_tissue(300, seed=seed), f"tissue {seed}") for seed in (0, 1))
    run(Clusters(), dataset)
    selection = dataset.create_selection(np.arange(300) < 150).fingerprint
    requests = [(Clusters(), other), (Clusters(seed=1), dataset), (Clusters(selection=selection), dataset)]
    assert [get_cached_result(*request) for request in requests] == [None] * 3


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"resolution": 0}, "Resolution must be at least 0.01, not 0"),
        ({"resolution": float("nan")}, "must be a number"),
        ({"seed": 1.5}, "Seed must be a whole number"),
        ({"source": "umap"}, "must be one of 'expression', .*'resolvi'"),
    ],
)
def test_constructor_validates_options(parameters, message):
    with pytest.raises(NichelensError, match=message):
        Clusters(**parameters)


def test_scalar_is_accepted_for_a_tuple_option():
    assert Niches(radii=40) == Niches(radii=[40.0])


def test_command_writes_the_table_of_the_python_result(library, tmp_path):
    dataset, output_path = library.add_dataset(simulate_striped_tissue(400), "tissue"), tmp_path / "niches.csv"
    arguments = ["analyze", "niches", "tissue", "--factors", "3", "--out", output_path, "--library", library.directory]
    invocation = CliRunner().invoke(main, arguments)
    assert invocation.exit_code == 0, invocation.output
    expected = get_cached_result(Niches(factors=3), dataset).table()["weight"]
    np.testing.assert_allclose(pd.read_csv(output_path)["weight"], expected, rtol=1e-6)


def test_command_warns_when_its_input_is_outdated(library):
    @dataclass(frozen=True, kw_only=True)
    class StitchedOutput(LayoutOutput):
        pairings: list[dict] = info_field("panels")

    dataset = library.add_dataset(simulate_striped_tissue(300), "tissue")
    codes, names = dataset.sections.codes, dataset.sections.names
    output = StitchedOutput(
        positions=dataset.layout().positions,
        coordinate_system_codes=codes,
        coordinate_system_names=names,
        facet_codes=codes,
        facet_names=names,
        unit="µm",
        y_down=False,
        pairings=[{"frames": ["stitched"], "captures": 2}],
    )
    store_current_result(dataset, "locate", output, task_version=1, package_versions={"nichelens": "0.2.0"})
    for layout, expects_warning in ("measured", False), ("predicted", True):
        arguments = ["--library", library.directory, "analyze", "colocalization", "tissue", "--layout", layout]
        assert ("an outdated result of locate" in CliRunner().invoke(main, arguments).stderr) == expects_warning


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["denoise", "tisue"], "no dataset 'tisue'. It has 'tissue'"),
        (["analyze", "markers", "tissue", "--label", "kind"], "no column 'kind'"),
        (["analyze", "markers", "tissue", "--out", "missing/markers.csv"], "there is no directory missing"),
        (["analyze", "colocalization", "tissue", "--layout", "predicted"], "Map it onto a spatial reference"),
    ],
)
def test_invalid_argument_prints_one_line_without_traceback(library, arguments, message):
    library.add_dataset(simulate_striped_tissue(50), "tissue")
    invocation = CliRunner().invoke(main, ["--library", library.directory, *arguments])
    assert (invocation.exit_code, type(invocation.exception)) == (1, SystemExit)
    assert message in invocation.output
    assert len(invocation.output.splitlines()) == 1


@pytest.mark.parametrize("task_class", TASKS_WITH_COMMANDS, ids=lambda task_class: task_class.name)
def test_help_lists_every_option(task_class):
    group = ["analyze"] if task_class.command == "analyze" else []
    invocation = CliRunner().invoke(main, [*group, task_class.name, "--help"])
    assert invocation.exit_code == 0
    assert all(f"--{option.name.replace('_', '-')}" in invocation.output for option in task_class.list_options())
