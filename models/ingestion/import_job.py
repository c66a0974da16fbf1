"""Import files into the library as a job."""

from pathlib import Path

from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.filtering import restore_exported_filter
from nichelens.data.imaging.parts import list_parts
from nichelens.data.library import Library
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.pipeline.importer import READ_PROGRESS_FRACTION, read_dataset
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import to_json_value
from nichelens.models.ingestion.attach_job import submit_attachment
from nichelens.models.ingestion.attaching import attach_imported_sources, find_imported_imaging
from nichelens.models.jobs.attach_options import AttachArguments, AttachOptions
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.queue import submit_job
from nichelens.models.jobs.records import ImportArguments, JobRequest
from nichelens.models.maintenance.retention import release_uploads


def submit_import(
    library: Library,
    paths: list[str],
    options: ImportOptions,
    name: str,
    description: str,
    permitted_directories: list[Path],
    attach_options: AttachOptions | None = None,
) -> Job:
    """Queue an import as a job.

    Parameters
    ----------
    library
        The library that receives the dataset.
    paths, options
        The files or directories to read, and the user's overrides of what the readers detect.
    name, description
        The name and description of the new dataset.
    permitted_directories
        The job refuses to read a file outside these directories.
    attach_options
        The options for the images, outlines and transcripts, which the job hands to a second one.

    Returns
    -------
    The new job, or the active job that has the same arguments.
    """
    arguments = ImportArguments(
        paths=paths,
        options=options.to_dict(),
        dataset_name=library.validate_name(name),
        description=description,
        permitted_directories=[str(directory) for directory in permitted_directories],
        attach_options=attach_options or AttachOptions(),
    )
    title = f"Importing {arguments.dataset_name}"
    request = JobRequest("import", title, "analysis", to_json_value(arguments), user=ACTING_USER.get())
    return submit_job(library, compute_digest(request.arguments), request)


def run_import(library: Library, arguments: ImportArguments, progress: Progress) -> Dataset:
    """Read the files, store them as a new dataset, and queue the rest or else remove the uploads that held them."""
    library.validate_name(arguments.dataset_name)
    options = ImportOptions.from_dict(arguments.options)
    permitted_directories = [Path(directory) for directory in arguments.permitted_directories]
    read_progress = progress.start_stage("Reading", 0, READ_PROGRESS_FRACTION)
    imported = read_dataset(arguments.paths, options, read_progress, permitted_directories, library.scratch_directory)
    for note in imported.notes:
        progress.log_message(note)
    progress.start_stage("Storing", READ_PROGRESS_FRACTION, 1)
    dataset = restore_exported_filter(library.add_dataset(imported, arguments.dataset_name, arguments.description))
    has_other_parts = options.part not in (None, "all")  # the user may import those next, from the same upload
    attach_options = arguments.attach_options
    found, _ = find_imported_imaging(imported.sources if dataset.is_spatial else (), permitted_directories)
    if any(list_parts(source, skip=attach_options.skip) for _, source in found):
        attach_arguments = AttachArguments(
            dataset_id=dataset.id,
            imported_sources=imported.sources,
            options=attach_options,
            permitted_directories=tuple(arguments.permitted_directories),
            retains_uploads=has_other_parts,
        )
        del imported  # frees the matrix
        try:
            submit_attachment(dataset, attach_arguments)
        except NichelensError as error:  # the user's queue is full, or a compute node cannot submit to Slurm
            progress.log_message(f"The tissue data is attached by this job. {error}")
            _, failures = attach_imported_sources(
                dataset, attach_arguments.imported_sources, attach_options, progress, permitted_directories
            )
            for failure in failures:
                progress.log_message(failure)
    release_uploads(dataset, [*arguments.paths, *options.table_paths], retain=has_other_parts)
    return dataset
