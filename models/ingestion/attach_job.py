"""Attach images, outlines and transcripts as a job, in a queue of their own, so that analyses need not wait."""

from pathlib import Path

from nichelens.data.core.dataset import Dataset
from nichelens.data.library import Library
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import to_json_value
from nichelens.models.ingestion.attaching import attach_imported_sources, attach_path
from nichelens.models.jobs.attach_options import AttachArguments
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.queue import submit_job
from nichelens.models.jobs.records import JobRequest
from nichelens.models.maintenance.retention import release_uploads


def submit_attachment(dataset: Dataset, arguments: AttachArguments) -> Job:
    """Queue a job that attaches files to `dataset`, or return the active job that has the same arguments."""
    subject = Path(arguments.path).name if arguments.path else "tissue data"
    title = f"Attaching {subject} to {dataset.name}"
    request = JobRequest("attach", title, "attachment", to_json_value(arguments), user=ACTING_USER.get())
    return submit_job(Library.from_dataset(dataset), compute_digest(request.arguments), request)


def run_attachment(library: Library, arguments: AttachArguments, progress: Progress) -> Dataset:
    """Attach the files, and remove the uploads that held them. Raise NichelensError if a part failed."""
    dataset, options = library.dataset(arguments.dataset_id), arguments.options
    directories = [Path(directory) for directory in arguments.permitted_directories]
    if arguments.path:
        dataset, failures = attach_path(dataset, Path(arguments.path), options, progress, directories)
    else:
        dataset, failures = attach_imported_sources(dataset, arguments.imported_sources, options, progress, directories)
    # After a failure, the user may try again from the same upload.
    release_uploads(dataset, arguments.paths, retain=arguments.retains_uploads or bool(failures), reader=arguments)
    if failures:
        raise NichelensError(" ".join(failures))
    return dataset
