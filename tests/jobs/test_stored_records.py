"""The stored JSON keys of jobs, Slurm settings, uploads and accounts do not change."""

import json
import time

import numpy as np
import pytest
from msgspec import to_builtins
from msgspec.structs import astuple

from nichelens.dashboard.access.accounts import AccountRecord, SessionRecord
from nichelens.data.maintenance.uploads import UploadRecord
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.json_records import read_record, write_record
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.launchers.local import LocalProcess
from nichelens.models.jobs.launchers.slurm import SlurmProcess, SlurmSettings
from nichelens.models.jobs.records import ImportArguments, JobRequest, JobStatus, TaskArguments

# The keys are in the order of each record's fields.
STORED_JSON = {
    JobRequest: """{"kind": "task", "title": "resolVI: Cortex", "lane": "fit", "arguments": {"task": "denoise"},
        "submitted": 1790000000.5, "user": "ada"}""",
    JobStatus: """{"state": "done", "stage": "Training", "fraction": 1.0, "started": 1790000001.0,
        "ended": 1790000002.0, "losses": {"Training": [2.5]}, "error": null, "outcome": "0123456789abcdef0123",
        "resumed_at": 0.25}""",
    LocalProcess: """{"host": "node1", "pid": 4321, "launched": 1790000000.75}""",
    SlurmProcess: """{"slurm_id": "77", "launched": 1790000000.75, "entry_point": "module:function"}""",
    TaskArguments: """{"task": "denoise", "parameters": {"seed": 1}, "dataset": "id", "results": {"umap": "key"},
        "replace_current": false, "filter": "mask", "regions": {"Nests": "table"}}""",
    ImportArguments: """{"paths": ["a.h5ad"], "corrections": {"label": "type"}, "name": "Cortex", "description": "Text",
        "permitted": ["/data"], "attach": {"skip": [], "link": false, "sections": [], "name": null, "matrix": null,
        "matrix_rows": null, "landmarks": null, "pixel_size": null}}""",
    UploadRecord: """{"user": "ada"}""",
    SlurmSettings: """{"partition": "gpu", "account": "lab", "gpus": 1, "cpus": 8, "memory_gb": 48, "hours": 2.5,
        "side_by_side": 3, "all_jobs": true, "qos": "long", "constraint": "a100", "sbatch_options": ["exclusive"]}""",
    AccountRecord: """{"role": "editor", "password": "scrypt:32768:8:1$salt$hash"}""",
    SessionRecord: """{"name": "ada", "password": "digest", "began": 1790000000.0}""",
}


@pytest.mark.parametrize("record_type", STORED_JSON)
def test_record_reads_and_writes_its_stored_keys(tmp_path, record_type):
    path = tmp_path / "record.json"
    path.write_text(STORED_JSON[record_type])
    expected = json.loads(STORED_JSON[record_type])
    record = read_record(path, record_type)
    assert json.loads(json.dumps(to_builtins(astuple(record)))) == list(expected.values())
    write_record(path, record)
    assert json.loads(path.read_text()) == expected


def test_keys_missing_in_older_files_get_defaults(tmp_path):
    (tmp_path / "request.json").write_text('{"kind": "task", "title": "Old", "lane": "fit", "arguments": {}}')
    (tmp_path / "status.json").write_text('{"state": "done"}')
    (tmp_path / "process.json").write_text('{"slurm_id": "77", "launched": 1790000000.75}')
    job = Job(tmp_path)
    assert job.process == SlurmProcess("77", 1790000000.75, entry_point=None)
    assert job.request.user == ""
    assert job.request.submitted_at <= time.time()
    assert job.get_status() == JobStatus("done")


def test_numpy_scalars_are_stored_as_numbers(tmp_path):
    write_record(tmp_path / "status.json", JobStatus(fraction=np.float32(0.5), losses={"Training": [np.float64(2)]}))
    assert to_builtins(Job(tmp_path).read_status())["losses"] == {"Training": [2.0]}


def test_wrong_value_type_is_reported_with_file_and_key(tmp_path):
    (tmp_path / "status.json").write_text('{"fraction": "half"}')
    with pytest.raises(NichelensError, match=r"status\.json.*\$\.fraction"):
        Job(tmp_path).read_status()
