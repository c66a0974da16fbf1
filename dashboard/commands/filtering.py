"""The command `nichelens filter`."""

from collections.abc import Callable
from typing import Any

import click

from nichelens.dashboard.commands.edit import echo_outcome
from nichelens.dashboard.commands.terminal import pass_library
from nichelens.data.core.cell_metrics import get_cell_metrics
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.filtering import THRESHOLDS, FilterChange, change_filter, parse_exclusion
from nichelens.data.editing.transactions import Edit
from nichelens.data.library import Library
from nichelens.models.analysis.quality.thresholds import suggest_thresholds


def _add_threshold_options(function: Callable[..., None]) -> Callable[..., None]:
    for name, threshold in reversed(THRESHOLDS.items()):
        function = click.option(f"--{name}", type=float, metavar="N", help=threshold.help)(function)
    return function


@click.command("filter")
@click.argument("dataset")
@_add_threshold_options
@click.option("--suggested", is_flag=True, help="Apply the suggested thresholds. An explicit one takes precedence.")
@click.option(
    "--exclude",
    multiple=True,
    metavar="COLUMN=VALUE",
    help="Exclude the cells with this value, such as a section or a replicate. May be repeated.",
)
@click.option("--exclude-selection", metavar="SELECTION", help="Exclude the cells of a selection made in Explore.")
@click.option("--reason", default="", help="Why these cells are excluded, for the methods text.")
@click.option("--remove", multiple=True, metavar="RULE", help="Remove a rule, such as min-counts. May be repeated.")
@click.option("--clear", is_flag=True, help="Remove all earlier rules.")
@pass_library
def filter_cells(
    library: Library,
    dataset: str,
    suggested: bool,
    exclude: tuple[str, ...],
    exclude_selection: str | None,
    reason: str,
    remove: tuple[str, ...],
    clear: bool,
    **thresholds: Any,
) -> None:
    """Exclude cells from all fits, analyses and pages, reversibly, and print the dataset's filter.

    Rules add up over calls, and a new threshold replaces the one of the same name. Without options, nothing changes.
    """
    latest = library.dataset(dataset)
    change = FilterChange(
        thresholds=(suggest_thresholds(get_cell_metrics(latest)) if suggested else {})
        | {name.replace("_", "-"): value for name, value in thresholds.items() if value is not None},
        excluded_values=[parse_exclusion(latest, text) for text in exclude],
        selection=exclude_selection,
        reason=reason,
        removed_rules=remove,
        is_cleared=clear,
    )
    edits: list[Edit] = []
    _echo_filter(change_filter(latest, change, edits.append))
    echo_outcome(edits[0])


def _echo_filter(dataset: Dataset) -> None:
    if dataset.cell_filter is None:
        click.echo(f"{dataset.name} has no filter, so all its {dataset.manifest.observation_type} are used.")
        return
    click.echo(f"{dataset.name}: {dataset.describe_cell_count()} pass the filter.")
    name_width = max(map(len, dataset.cell_filter.rules))
    for name, rule in dataset.cell_filter.rules.items():
        click.echo(f"  {name:<{name_width}}  {rule.n_cells:>9,} {rule.description}")
