"""A slide whose fit is unfinished says so, and refreshes."""

from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.shell import slides
from nichelens.dashboard.shell.layout import render_page
from nichelens.data.store.json_records import write_record
from nichelens.data.stories import Pin, Story, StoryStore
from nichelens.models.jobs import queue
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.records import JobStatus
from nichelens.models.tasks.denoise import Denoise
from tests.builders import simulate_striped_tissue
from tests.forms.helpers import create_context


def test_slide_names_the_unfinished_fit_that_it_needs(library, monkeypatch):
    dataset = library.add_dataset(simulate_striped_tissue(300), "tissue")
    pins = [
        Pin(title, str(UrlState("explore", {}).with_changes({"beside": "none"} | query)), "The note")
        for title, query in {"Complete": {}, "Incomplete": {"colour": "resolvi_true"}}.items()
    ]
    story = StoryStore(library).save_story(Story("Story", pins))

    def render_slide(index):
        url_state = slides.Slide(library, story, index).url_state
        output = render_page(create_context(library, url_state.page, **url_state.query))
        return output.needs_polling, str(output.root.children[0])

    is_polling, header = render_slide(1)
    assert not is_polling
    assert "which is not there now" in header

    monkeypatch.setattr(queue, "_launch_job", lambda job, request, settings: write_record(job.request_path, request))
    queue.submit_task(Denoise(), dataset)
    monkeypatch.setattr(Job, "get_status", lambda job: JobStatus("running"))
    (is_first_polling, first_header), (is_second_polling, second_header) = map(render_slide, range(2))
    assert (is_first_polling, is_second_polling) == (False, True)
    assert "The note" in first_header
    assert "Still running: resolVI." in second_header
