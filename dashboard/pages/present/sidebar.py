"""The sidebar of the Present page: the show and export buttons, the list of pins, and renaming and restoring."""

from typing import Any

from dash import html

from nichelens.dashboard.components.blocks import build_icon
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import (
    Button,
    Container,
    EmptyState,
    FormGroup,
    Inline,
    TextField,
    get_link_attributes,
)
from nichelens.dashboard.shell.slides import Slide
from nichelens.data.stories import Pin, Story, StoryStore

NO_STORIES_STATE = EmptyState(
    "No stories yet",
    "On any page, click Pin to save a view with a title and a note. Pins make a story to show, or a journal figure.",
    Button("Go to Explore", page="explore"),
    icon="easel",
)


def add_story_select(context: RequestContext) -> Story | None:
    """Add the choice of a story. Return None if the library has none."""
    stories = {story.id: story for story in StoryStore(context.library).list_stories()}
    titles = {story.id: story.title for story in stories.values()}
    return stories[context.controls.add_select("story", "Story", titles)] if stories else None


def add_story_controls(context: RequestContext, story: Story, selected_pin: Pin | None) -> None:
    controls = context.controls
    if story.pins:
        controls.add_element(_render_output_buttons(context, story))
    items = [
        html.Li(
            html.Button(pin.title, **get_link_attributes(changes={"story": story.id, "pin": pin.id})),
            className="active" if pin is selected_pin else "",
        )
        for pin in story.pins
    ]
    controls.add_element(html.Ol(items, className="pin-list", id="pins"))
    with controls.use_advanced_section():
        controls.add_element(_render_story_form(story))
        add_restore_buttons(context, story)


def add_restore_buttons(context: RequestContext, story: Story | None) -> None:
    """List the removed pins of `story` and the deleted stories, each with a Restore button."""
    if story and story.removed_pins:
        context.controls.add_heading("Removed pins")
        for removed in story.removed_pins:
            context.controls.add_element(
                _render_restore_row(removed.pin.title, "restore-pin", [story.id, removed.pin.id])
            )
    if deleted_stories := StoryStore(context.library).list_deleted_stories():
        context.controls.add_heading("Deleted stories")
        for deleted in deleted_stories:
            context.controls.add_element(_render_restore_row(deleted.title, "restore-story", deleted.id))


def _render_output_buttons(context: RequestContext, story: Story) -> Inline:
    """Return the buttons whose data attributes assets/stories.js handles."""
    first_url = str(Slide(context.library, story, 0).url_state)
    show_attributes: dict[str, Any] = {"data-full-screen": ""} | get_link_attributes(url=first_url)
    export_attributes: dict[str, Any] = {"className": "btn btn-sm btn-quiet", "data-story": story.id}
    return Inline(
        [
            html.Button([build_icon("play-fill"), "Show"], className="btn btn-sm btn-primary", **show_attributes),
            html.Button("HTML", value="html", title="Download as one self-contained file", **export_attributes),
            html.Button("PDF", value="pdf", title="Download as a PDF file", **export_attributes),
        ]
    )


def _render_story_form(story: Story) -> FormGroup:
    displayed = {"story": story.id, "title": story.title, "version": story.modified_at}
    question = f"Delete “{story.title}”?"
    buttons = [
        Button("Rename", action="rename-story", argument=displayed),
        Button("Delete story", variant="danger", action="delete-story", argument=displayed, confirm=question),
    ]
    return FormGroup([TextField(f"title-{story.id}", "Title of the story", story.title), Inline(buttons)])


def _render_restore_row(title: str, action: str, argument: object) -> Container:
    button = Button("Restore", variant="link", tooltip=f"Restore “{title}”", action=action, argument=argument)
    return Container([html.Span(title, title=title), button], css_class="restorable")
