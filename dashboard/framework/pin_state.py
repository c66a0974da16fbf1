"""The URL that shows what a pin showed when it was made."""

from nichelens.dashboard.framework.url_state import UrlState
from nichelens.data.library import Library
from nichelens.data.stories import Pin
from nichelens.models.framework.registry import get_task_classes


def read_pin_url_state(library: Library, pin: Pin) -> UrlState:
    """Return the URL of `pin`, with the keys of its results that a newer version of their task would replace."""
    url_state, task_classes = UrlState.from_pin_url(pin.url), get_task_classes()
    url_keys = url_state.get_texts("results")
    earlier_keys = [
        result.key
        for result in filter(None, map(library.get_result, pin.result_keys))
        if result.key not in url_keys
        and (task_class := task_classes.get(result.task))
        and result.metadata.task_version in task_class.valid_earlier_versions
    ]
    # Of two results of one task, the later key wins.
    return url_state.with_changes({"results": [*earlier_keys, *url_keys]}) if earlier_keys else url_state
