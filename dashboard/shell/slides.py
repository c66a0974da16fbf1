"""What stories add to every page: the Pin form, and the header of a pin that is shown as a slide."""

from dataclasses import dataclass, replace

from dash import html

from nichelens.dashboard.components.blocks import build_icon
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import (
    AutoRefresh,
    Badge,
    Button,
    Container,
    EmptyState,
    FormGroup,
    Inline,
    SelectField,
    TextField,
)
from nichelens.dashboard.framework.pin_state import read_pin_url_state
from nichelens.dashboard.framework.render_output import RenderOutput
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.shell.routing import has_dataset, is_simulated
from nichelens.data.library import Library
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.stories import Story, StoryStore
from nichelens.models.jobs.queue import list_jobs

NEW_STORY = "new"  # the value of the story field that creates a story
SLIDE_PARAMETERS = ("showing", "slide", "controls")


def get_default_pin_title(tab_output: RenderOutput) -> str:
    """Return the title of the tab's first figure."""
    return next(iter(tab_output.figures.values())).title


def compute_tour_id(dataset_id: str | None) -> str:
    """Return the id of the story that presents a demo dataset."""
    return compute_digest("tour", dataset_id)


def _is_tour(story: Story) -> bool:
    return any(story.id == compute_tour_id(UrlState.from_url(pin.url).get_text("dataset")) for pin in story.pins)


def render_pin_form(tab_output: RenderOutput) -> Container:
    """Return the Pin button and its form, which offers the user's latest story."""
    stories = StoryStore(tab_output.context.library).list_stories()
    story_titles = {story.id: story.title for story in stories} | {NEW_STORY: "A new story"}
    own_stories = (story for story in stories if story.created_by == tab_output.context.user.name)
    default_story_id = next((story.id for story in own_stories if not _is_tour(story)), NEW_STORY)
    form = FormGroup(
        [
            TextField("pin-title", "Title", placeholder=get_default_pin_title(tab_output)),
            TextField("pin-note", "Note", line_count=3),
            SelectField("pin-story", "Story", default_story_id, choices=story_titles),
            Button("Pin this view", variant="primary", action="pin-view"),
        ]
    )
    summary = html.Summary([build_icon("pin-angle"), "Pin"], className="btn btn-sm btn-quiet")
    return Container([summary, form], tag="Details", id="pin-form", css_class="popup")


def describe_unmatched_values(context: RequestContext) -> str | None:
    """Return a warning if a rendered pin names something that no longer exists, such as a deleted cell type."""
    if values := context.controls.unmatched_values.values():
        return f"This pin names {format_choices(values)}, which is not there now, so it shows something else."
    return None


def _describe_pending_fits(tab_output: RenderOutput) -> str | None:
    """Name the unfinished jobs whose results the dataset will adopt, if the tab lacks something that it should show."""
    context = tab_output.context
    if not has_dataset(context) or not (context.controls.unmatched_values or tab_output.find_elements(EmptyState)):
        return None
    titles = [
        job.request.title.removesuffix(f": {context.dataset.name}")
        for job, status in list_jobs(context.library)
        if status.is_active
        and (arguments := job.request.task_arguments)
        and arguments.replace_current
        and arguments.dataset_id == context.dataset.id
    ]
    return f"Still running: {', '.join(titles)}. This slide will update." if titles else None


@dataclass(frozen=True)
class Slide:
    """A pin that is being presented: its interactive page, with the story and the slide number in the URL."""

    library: Library
    story: Story
    index: int

    @classmethod
    def from_context(cls, context: RequestContext) -> Slide | None:
        """Return the slide that the URL names, if it exists."""
        story = StoryStore(context.library).find_story(context.url_state.get_text("showing"))
        number = context.url_state.get_number("slide")
        if story and number and 1 <= number <= len(story.pins):
            return cls(context.library, story, int(number) - 1)
        return None

    @property
    def url_state(self) -> UrlState:
        pin_url_state = read_pin_url_state(self.library, self.story.pins[self.index])
        return pin_url_state.with_changes({"showing": self.story.id, "slide": self.index + 1})

    def render_header(self, tab_output: RenderOutput) -> Container:
        """Return the pin's title and note, and the navigation buttons."""
        context, pin = tab_output.context, self.story.pins[self.index]
        exit_url = str(UrlState("present", {}).with_changes({"story": self.story.id, "pin": pin.id}))
        toggled_controls = None if context.url_state.get_flag("controls") else True
        buttons = [
            Badge("Simulated data", "warning") if is_simulated(context) else None,
            self._render_step_button(-1, "chevron-left", "Previous (←)", "ArrowLeft"),
            html.Span(f"{self.index + 1} / {len(self.story.pins)}", className="muted"),
            self._render_step_button(1, "chevron-right", "Next (→)", "ArrowRight"),
            Button("", icon="sliders", tooltip="Show or hide the controls", changes={"controls": toggled_controls}),
            Button("", icon="x-lg", tooltip="Leave the story (Esc)", shortcut_key="Escape", url=exit_url),
        ]
        pending_text = _describe_pending_fits(tab_output)
        text = html.Div([html.H1(pin.title), html.P(pending_text or describe_unmatched_values(context) or pin.note)])
        return Container(
            [text, Inline(buttons), AutoRefresh() if pending_text else None], tag="Header", css_class="slide-bar"
        )

    def _render_step_button(self, offset: int, icon: str, tooltip: str, shortcut_key: str) -> Button:
        index = self.index + offset
        url = str(replace(self, index=index).url_state) if 0 <= index < len(self.story.pins) else None
        return Button(
            "",
            icon=icon,
            tooltip=tooltip,
            shortcut_key=shortcut_key,
            disabled=url is None,
            disabled_reason=f"This is the {'first' if offset < 0 else 'last'} slide.",
            url=url,
        )
