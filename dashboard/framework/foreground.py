"""A request context for commands and Python, which computes missing results in its own process instead of in jobs."""

from dataclasses import dataclass, field
from functools import cached_property

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.result_service import ResultNotReadyError, ResultService
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.results import Result
from nichelens.data.runtime.progress import Progress
from nichelens.models.framework.task import Task
from nichelens.models.running import run


class ForegroundResultService(ResultService):
    """Runs every task at once, and reports to `progress`."""

    def __init__(self, context: ForegroundContext) -> None:
        super().__init__(context.library, context.url_state, context.user)
        self._progress = context.progress

    def get_or_compute(
        self, task: Task, dataset: Dataset | None = None, *, require_confirmation: bool = False
    ) -> Result:
        try:
            return super().get_or_compute(task, dataset, require_confirmation=True)  # so that no job is submitted
        except ResultNotReadyError as error:
            run(error.task, error.dataset, self._progress, replace_current=False)
            return self._run_task(error.task, self._reload_dataset(error.dataset))


@dataclass(frozen=True)
class ForegroundContext(RequestContext):
    """A context whose tabs wait for no job."""

    progress: Progress = field(default_factory=Progress)

    @cached_property
    def results(self) -> ResultService:
        return ForegroundResultService(self)
