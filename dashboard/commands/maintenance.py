"""The `nichelens check`, `nichelens clean` and `nichelens slurm` commands."""

from typing import Any

import click
import msgspec

from nichelens.dashboard.commands.terminal import pass_library
from nichelens.data.library import Library
from nichelens.data.maintenance.attachment_reports import find_unused_directories, remove_unused_attachments
from nichelens.data.maintenance.housekeeping import remove_orphaned_files
from nichelens.data.maintenance.integrity import find_corrupt_entries, quarantine_entry
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.memory import format_bytes
from nichelens.data.store.filesystem import get_directory_size
from nichelens.data.store.permissions import require_writable
from nichelens.models.jobs.launchers.slurm import SlurmSettings
from nichelens.models.maintenance.retention import StorageInventory, remove_old_selections

POSITIVE_FLOAT = click.FloatRange(0, 10**6, min_open=True)
SLURM_DEFAULTS = SlurmSettings()


@click.command("check")
@click.option("--repair", is_flag=True, help="Move corrupt entries to the library's 'damaged' directory.")
@click.option("--full", is_flag=True, help="Also verify the checksums of attachments above 100 MB, and not only sizes.")
@pass_library
def check_library(library: Library, repair: bool, full: bool) -> None:
    """Verify the checksum of every file of the datasets and results, and that linked images are unchanged."""
    corrupt_entries = list(find_corrupt_entries(library, verify_checksums=True, verify_attachments=full))
    for entry in corrupt_entries:
        sentences = [entry.message, entry.link_problem]
        if repair:
            require_writable(library.directory)
            new_path = quarantine_entry(library, entry)
            sentences += [f"Moved to {new_path}." if new_path else "It was removed from the dataset."]
        click.echo(" ".join(filter(None, sentences)))
    if corrupt_entries and not repair:
        raise NichelensError("Restore the entries above, or quarantine them with `nichelens check --repair`.")
    click.echo("The rest of the library is intact." if corrupt_entries else "The library is intact.")


@click.command("clean")
@click.option(
    "--older-than",
    "min_age_days",
    metavar="DAYS",
    type=click.FloatRange(0),
    default=30,
    show_default=True,
    help="The minimum age of what is removed.",
)
@click.option("--dry-run", is_flag=True, help="Only print what would be removed.")
@pass_library
def clean_library(library: Library, min_age_days: float, dry_run: bool) -> None:
    """Remove old results, checkpoints, unused selections and attachments, and expired exports and uploads.

    Nothing is removed that a current result, a pin, an undo or an unfinished job needs. Exports expire after one day
    and uploads after two, or sooner with --older-than.
    """
    if not dry_run:
        require_writable(library.directory)
    inventory = StorageInventory(library)
    results, exports = inventory.find_old_results(min_age_days), inventory.find_old_exports(min_age_days)
    upload_sizes = {upload: upload.get_size() for upload in inventory.find_old_uploads(min_age_days)}
    if dry_run:
        selections = inventory.find_old_selections(min_age_days)
        directories = (path for dataset in library.list_live_and_deleted() for path in find_unused_directories(dataset))
        attachment_sizes = list(map(get_directory_size, directories))
    else:
        selections = remove_old_selections(library, min_age_days)
        results = inventory.remove_results(result.key for result in results)
        exports = inventory.remove_results(export.key for export in exports)
        for upload in upload_sizes:
            upload.remove()
        attachment_sizes = remove_unused_attachments(library)
        remove_orphaned_files(library, max_checkpoint_age_days=min_age_days)
    sizes_by_noun = {
        "result": [result.n_bytes for result in results],
        "export": [export.n_bytes for export in exports],
        "upload": list(upload_sizes.values()),
        "selection": [selection.n_bytes for selection in selections],
        "attachment": attachment_sizes,
    }
    totals = [
        f"{format_count(len(sizes), noun)} ({format_bytes(sum(sizes))})"
        for noun, sizes in sizes_by_noun.items()
        if sizes or noun == "result"
    ]
    click.echo(
        f"{'Would remove' if dry_run else 'Removed'} {', '.join(totals)}. "
        f"The library takes {format_bytes(get_directory_size(library.directory))}."
    )


@click.command("slurm")
@click.option(
    "--on/--off", "is_enabled", default=None, help="Run fits on Slurm, or locally. Any other option implies --on."
)
@click.option("--partition", help="The partition to submit to. [default: the cluster's default]")
@click.option("--account", help="The Slurm account to charge. [default: your default account]")
@click.option("--qos", help="The quality of service. [default: your default one]")
@click.option("--constraint", help='The features that a node must have, such as "a100|h100".')
@click.option(
    "--sbatch-option",
    "sbatch_options",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="Any other long option of sbatch, such as reservation=lab. May be repeated. Replaces the earlier ones.",
)
@click.option(
    "--gpus",
    "n_gpus",
    type=click.IntRange(0, 1),
    help=f"GPUs per job. A fit uses at most one. [default: {SLURM_DEFAULTS.n_gpus}]",
)
@click.option("--cpus", "n_cpus", type=click.IntRange(1), help=f"CPUs per job. [default: {SLURM_DEFAULTS.n_cpus}]")
@click.option(
    "--memory",
    "memory_gb",
    metavar="GB",
    type=POSITIVE_FLOAT,
    help=f"Memory per job. [default: {SLURM_DEFAULTS.memory_gb}]",
)
@click.option(
    "--hours",
    "time_limit_hours",
    type=POSITIVE_FLOAT,
    help=f"The time limit. A longer fit is requeued and resumes. [default: {SLURM_DEFAULTS.time_limit_hours}]",
)
@click.option(
    "--side-by-side",
    "max_parallel_jobs",
    type=click.IntRange(1),
    help=f"The maximum number of jobs that train one fit's sections. [default: {SLURM_DEFAULTS.max_parallel_jobs}]",
)
@click.option(
    "--all-jobs/--fits-only", default=None, help="Whether imports and analyses run on Slurm too. [default: fits only]"
)
@pass_library
def configure_slurm(
    library: Library, is_enabled: bool | None, sbatch_options: tuple[str, ...], **option_values: Any
) -> None:
    """Show or set where the dashboard's jobs run. The settings are stored in the library and apply to later jobs.

    An empty value, as in --qos "", removes a setting.
    """
    changes = {name: None if value == "" else value for name, value in option_values.items() if value is not None}
    if sbatch_options:
        changes["sbatch_options"] = tuple(option.removeprefix("--") for option in sbatch_options if option)
    if is_enabled is False:
        require_writable(library.directory)
        library.paths.slurm_settings.unlink(missing_ok=True)
    elif is_enabled or changes:
        msgspec.structs.replace(SlurmSettings.from_library(library) or SLURM_DEFAULTS, **changes).save(library)
    settings = SlurmSettings.from_library(library)
    click.echo("Jobs run on this machine." if settings is None else _describe_slurm_settings(settings))


def _describe_slurm_settings(settings: SlurmSettings) -> str:
    values = [
        f"{key.replace('_', ' ')} {value}"
        for key, value in msgspec.to_builtins(settings).items()
        if value is not None and key not in ("all_jobs", "sbatch_options")
    ]
    if settings.sbatch_options:
        values.append(" --".join(["sbatch options", *settings.sbatch_options]))
    return f"{'All jobs' if settings.all_jobs else 'Fits'} go to Slurm: {', '.join(values)}."
