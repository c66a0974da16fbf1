"""The public Python API."""

import inspect
import json
import subprocess
import sys
from annotationlib import Format
from importlib.resources import files

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.models import api
from nichelens.models.api import Atlas, Markers, NichelensError, Niches, Workspace
from nichelens.models.framework.registry import get_task_class, get_task_classes
from tests.builders import simulate_striped_tissue


@pytest.fixture
def workspace(library):
    return Workspace(library.directory, quiet=True)


def build_anndata():
    """Return an AnnData with irregular metadata, some of which anndata itself cannot write."""
    tissue = simulate_striped_tissue(300)
    obs = tissue.columns.astype(object).set_axis(tissue.cell_ids)
    obs = obs.assign(**{"mixed": [1, "a", None] * 100, "CD4/CD8": 0.5, "day": pd.Timestamp("2020-01-02")})
    adata = ad.AnnData(sparse.csr_matrix(tissue.values, dtype=np.float32), obs)
    adata.obs.index.name, adata.var_names = "sample", tissue.genes["name"].to_numpy()
    adata.obsm["spatial"], adata.uns["model"] = tissue.positions, {"fitted": object()}
    return adata


def get_keyword_defaults(function):
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def test_add_does_not_modify_the_anndata(workspace):
    adata, original = build_anndata(), build_anndata()
    tissue = workspace.add(adata, "Tissue", section="sample", label="cell_type")
    tissue.analyze("markers")
    exported = tissue.to_anndata()
    assert (exported.X != adata.X).nnz == 0
    exported.X.data[:] = 0
    pd.testing.assert_frame_equal(adata.obs, original.obs)
    assert (adata.X != original.X).nnz == (tissue.to_anndata().X != original.X).nnz == 0
    assert (list(adata.uns), list(adata.obsm)) == (["model"], ["spatial"])
    assert {"mixed", "CD4_CD8", "day"} <= set(tissue.cells())
    assert not list(workspace.library.directory.glob(".*"))


@pytest.mark.parametrize("variant", ["view", "dense", "backed", "counts in a layer", "counts in raw"])
def test_add_reads_counts_from_every_anndata_variant(workspace, tmp_path, variant):
    adata = build_anndata()
    counts = adata.X.toarray()
    if variant == "view":
        adata, counts = adata[::2], counts[::2]
    elif variant == "dense":
        adata.X = counts
    elif variant == "backed":
        ad.AnnData(adata.X).write_h5ad(tmp_path / "data.h5ad")
        adata = ad.read_h5ad(tmp_path / "data.h5ad", backed="r")
    elif variant == "counts in raw":
        adata.raw, adata.X = adata.copy(), adata.X.log1p()
    else:
        adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    assert np.array_equal(workspace.add(adata, "Tissue").to_anndata().X.toarray(), counts)
    assert adata.is_view == (variant == "view")


def test_add_is_idempotent(workspace):
    adata = build_anndata()
    assert workspace.add(adata, "Tissue") == workspace.add(adata, "Tissue") == workspace["Tissue"]


@pytest.mark.parametrize(
    "modify",
    [lambda adata: adata.X.data.put(0, 99), lambda adata: adata.obs.replace({"Type 0": "Neuron"}, inplace=True)],
)
def test_add_refuses_modified_data_under_an_existing_name(workspace, modify):
    workspace.add(build_anndata(), "Tissue")
    modify(modified := build_anndata())
    with pytest.raises(NichelensError, match="already has a dataset named 'Tissue'"):
        workspace.add(modified, "Tissue")


def test_add_refuses_other_types(workspace):
    with pytest.raises(NichelensError, match="not a ndarray"):
        workspace.add(np.ones((3, 3)), "Array")


def test_select_aligns_a_series_by_cell_id(workspace):
    adata = build_anndata()
    tissue, mask = workspace.add(adata, "Tissue"), adata.obs["cell_type"] == "Type 1"
    assert tissue.select(mask.iloc[::-1]) == tissue.select(mask[mask]) == tissue.select(mask.to_numpy())
    assert np.array_equal(tissue.dataset.get_selection(tissue.select(mask)).mask, mask)


def test_task_instance_and_task_name_give_one_result(workspace):
    tissue = workspace.add(build_anndata(), "Tissue")
    assert tissue.run(Niches(factors=3)).key == tissue.run("niches", factors=3).key != tissue.run(Niches(factors=2)).key


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tissue: tissue.analyze("nonsense"), "There is no task 'nonsense'"),
        (lambda tissue: tissue.analyze("markers", lable="x"), "markers has no option 'lable'. It has label"),
        (lambda tissue: tissue.analyze("markers", table="x"), "no table 'x'"),
        (lambda tissue: tissue.analyze("markers", selection=[1, 2]), "True or False for each of 300 cells"),
        (lambda tissue: tissue.analyze(Markers(), layer="raw"), "a task that holds all its options"),
        (lambda tissue: tissue.analyze(Markers), "a task that holds all its options"),
        (lambda tissue: tissue.locate(build_anndata()), "Add that AnnData to the workspace first"),
    ],
)
def test_invalid_call_raises_an_error_that_names_the_cause(workspace, call, message):
    with pytest.raises(NichelensError, match=message):
        call(workspace.add(build_anndata(), "Tissue"))


def test_progress_and_notes_go_to_standard_error(library, capsys):
    Workspace(library.directory).add(build_anndata(), "Tissue")
    captured = capsys.readouterr()
    assert captured.out == ""
    assert "Storing: 75%" in captured.err
    assert "Expression is read from X.\n" in captured.err


def test_keywords_of_add_equal_the_import_options():
    expected = {name: getattr(ImportOptions(), name) for name in ImportOptions.__struct_fields__}
    assert get_keyword_defaults(Workspace.add) == expected | {"description": "", "skip": (), "link": False}


@pytest.mark.parametrize("task_name", ["denoise", "locate", "annotate"])
def test_keywords_of_a_model_equal_its_options_and_are_forwarded(workspace, monkeypatch, task_name):
    options = get_task_class(task_name).list_options()
    defaults = {option.name: option.default for option in options if not option.required}
    assert get_keyword_defaults(getattr(Atlas, task_name)) == defaults
    monkeypatch.setattr(Atlas, "run", lambda self, kind, **options: (kind, options))
    arguments = {option.name: object() for option in options}
    assert getattr(Atlas(workspace.library, "id"), task_name)(**arguments) == (task_name, arguments)


@pytest.mark.parametrize(
    "function", [Workspace.add, Atlas.denoise, Atlas.locate, Atlas.annotate, Atlas.analyze, Atlas.to_anndata]
)
def test_docstring_describes_every_parameter(function):
    lines = inspect.getdoc(function).splitlines()
    documented_names = {name for line in lines if not line.startswith(" ") for name in line.split(", ")}
    assert set(function.__code__.co_varnames[1 : function.__code__.co_argcount]) <= documented_names
    assert set(function.__kwdefaults__) <= documented_names


def test_every_task_with_a_command_is_exported():
    exported = [getattr(api, name) for name in api.__all__]
    assert [name for name, task in get_task_classes().items() if task.command and task not in exported] == []


@pytest.mark.parametrize("package", ["data", "models", "dashboard"])
def test_package_is_marked_as_typed(package):
    assert files(f"nichelens.{package}").joinpath("py.typed").is_file()


def test_import_loads_neither_the_dashboard_nor_slow_libraries():
    script = "import sys, nichelens.models.api; print(*sys.modules)"
    module_names = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "nichelens.models.api.atlas" in module_names
    assert not module_names & {"dash", "flask", "nichelens.dashboard", "anndata", "h5py", "scanpy", "torch"}


def test_add_accepts_integers_and_numpy_scalars(workspace):
    options = {"y_down": 1, "registered": np.False_, "label": np.str_("cell_type"), "um_per_unit": np.float32(0.5)}
    manifest = workspace.add(build_anndata(), "Tissue", **options).dataset.manifest
    assert (manifest.y_down, manifest.is_registered, manifest.roles.label) == (True, False, "cell_type")


def test_manifest_with_integer_flags_opens(workspace):
    """Version 0.2.0 stored `add(..., y_down=1, registered=0)` in this form."""
    path = workspace.add(build_anndata(), "Tissue").dataset.paths.manifest
    path.write_text(json.dumps(json.loads(path.read_text()) | {"y_down": 1, "registered": 0}))
    manifest = workspace["Tissue"].dataset.manifest
    assert (manifest.y_down, manifest.is_registered) == (True, False)
