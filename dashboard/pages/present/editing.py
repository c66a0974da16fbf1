"""Actions that create and edit stories.

Each request includes what its page displayed, so that an edit by another user is never overwritten unnoticed.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.region_versions import add_region_versions
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.pages.present.rendered_pin import RenderedPin
from nichelens.dashboard.shell.slides import NEW_STORY, SLIDE_PARAMETERS, get_default_pin_title
from nichelens.data.figure_layouts import MAX_TITLE_LENGTH
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.stories import Pin, Story, StoryStore

PIN_TEXT_ATTRIBUTES = ("title", "note")  # each has a form field named "<attribute>-<pin id>"


@register_action("pin-view")
def create_pin(context: RequestContext, _: None) -> ActionResponse:
    """Append the current view to the story in the field `pin-story`, or to a new story."""
    rendered, store = RenderedPin.from_url_state(context, context.url_state), StoryStore(context.library)
    if not rendered.output.figures:
        raise NichelensError("There is no figure to pin yet.")
    unused_parameters = {*rendered.context.controls.unmatched_values, *SLIDE_PARAMETERS, "export"}
    url_state = rendered.output.get_pinned_url_state().with_changes(dict.fromkeys(unused_parameters))
    pin = Pin(
        title=_read_field(context, "pin-title") or get_default_pin_title(rendered.output)[:MAX_TITLE_LENGTH],
        url=str(add_region_versions(url_state, rendered.context.dataset)),
        note=_read_field(context, "pin-note"),
        result_keys=sorted({*url_state.get_texts("results"), *(result.key for result in rendered.results)}),
    )
    story_id = _read_field(context, "pin-story")
    if story_id in (NEW_STORY, ""):
        title = f"Findings in {context.dataset.name}"
        story = store.create_story(title[:MAX_TITLE_LENGTH], [pin], created_by=context.user.name)
    else:
        story = store.update_story(story_id, lambda story: story.pins.append(pin))
    message = f"Pinned as number {len(story.pins)} of “{story.title}”. It is on the Present page."
    return ActionResponse(message, cleared_fields=("pin-title", "pin-note"))


@register_action("edit-pin")
def edit_pin(context: RequestContext, displayed: dict[str, str]) -> ActionResponse:
    """Store the texts that differ from those in `displayed`. Replacing another user's edit needs a confirmation."""
    pin_id = displayed["pin"]
    with StoryStore(context.library).edit_story(displayed["story"]) as story:
        removed = story.find_removed_pin(pin_id)
        pin = removed.pin if removed else story.get_pin(pin_id)
        stored = {attribute: getattr(pin, attribute) for attribute in PIN_TEXT_ATTRIBUTES}
        edits, conflicts = compare_fields(context, pin.id, displayed, stored)
        questions = [
            f"Someone changed this pin's {attribute} to “{stored[attribute]}”. Replace that with your text?"
            for attribute in conflicts
        ]
        if removed:
            questions.append("Someone removed this pin. Restore it with your text?")
        if questions and context.fields.get("confirmed") != (question := " ".join(questions)):
            return ActionResponse(confirm=question)
        if removed:
            story.restore_pin(pin_id)
        story.pins[story.get_pin_index(pin_id)] = msgspec.structs.replace(pin, **edits)
    return ActionResponse("Saved.")


def compare_fields(
    context: RequestContext, suffix: str, displayed: Mapping[str, str], stored: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Compare the form fields named "<attribute>-<suffix>" with their `displayed` and `stored` texts, by attribute.

    Returns
    -------
    The edited texts, and those of their attributes that another user has changed in the meantime.
    """
    # A form keeps its `displayed` texts until it is rendered again, so this browser tab's last save is no conflict.
    saved_fields = context.fields.get("saved") or {}
    edits, conflicts = {}, []
    for attribute, stored_text in stored.items():
        field_name, displayed_text = f"{attribute}-{suffix}", displayed[attribute]
        new_text, saved_text = _read_field(context, field_name), saved_fields.get(field_name, displayed_text).strip()
        is_reverted = new_text != saved_text == stored_text
        if field_name in context.fields and (new_text != displayed_text or is_reverted):
            edits[attribute] = new_text
            if stored_text not in (displayed_text, saved_text, new_text):
                conflicts.append(attribute)
    return edits, conflicts


@register_action("move-pin")
def move_pin(context: RequestContext, request: dict[str, Any]) -> None:
    """Move a pin by the offset `request["by"]`.

    `request["others"]` is the displayed order of the other pins. A move does not change it, so moves accumulate.
    """
    with StoryStore(context.library).edit_story(request["story"]) as story:
        index = story.get_pin_index(request["pin"])
        pin = story.pins.pop(index)
        if [other.id for other in story.pins] != request["others"]:
            raise NichelensError("Someone changed this story's pins, so nothing was moved. Check the new order.")
        story.pins.insert(max(index + request["by"], 0), pin)


@register_action("remove-pin")
def remove_pin(context: RequestContext, ids: tuple[str, str]) -> ActionResponse:
    story_id, pin_id = ids
    with StoryStore(context.library).edit_story(story_id) as story:
        pin = story.get_pin(pin_id)
        question = f"The stored pin differs from the one shown. It reads “{pin.title}: {pin.note}”. Remove it?"
        is_unchanged = all(
            _read_field(context, f"{name}-{pin_id}") == getattr(pin, name) for name in PIN_TEXT_ATTRIBUTES
        )
        if not is_unchanged and context.fields.get("confirmed") != question:
            return ActionResponse(confirm=question)
        story.remove_pin(pin_id)
    return ActionResponse("Removed the pin.", {"pin": None}, undo=("restore-pin", ids))


@register_action("restore-pin")
def restore_pin(context: RequestContext, ids: tuple[str, str]) -> ActionResponse:
    story_id, pin_id = ids
    with StoryStore(context.library).edit_story(story_id) as story:
        story.restore_pin(pin_id)
    return _build_restore_response(context, "Restored the pin.", story, [story.get_pin(pin_id)])


@register_action("rename-story")
def rename_story(context: RequestContext, displayed: dict[str, str]) -> ActionResponse:
    with StoryStore(context.library).edit_story(displayed["story"]) as story:
        title = _read_field(context, f"title-{story.id}")
        question = f"Someone renamed this story to “{story.title}”. Rename it to “{title}”?"
        if story.title not in (displayed["title"], title) and context.fields.get("confirmed") != question:
            return ActionResponse(confirm=question)
        story.title = title
    return ActionResponse("Renamed the story.")


@register_action("delete-story")
def delete_story(context: RequestContext, displayed: dict[str, str]) -> ActionResponse:
    story_id = displayed["story"]
    StoryStore(context.library).delete_story(story_id, expected_version=displayed["version"])
    return ActionResponse("Deleted the story.", {"story": None, "pin": None}, undo=("restore-story", story_id))


@register_action("restore-story")
def restore_story(context: RequestContext, story_id: str) -> ActionResponse:
    story = StoryStore(context.library).restore_story(story_id)
    return _build_restore_response(context, "Restored the story.", story, story.pins)


def _build_restore_response(context: RequestContext, message: str, story: Story, pins: list[Pin]) -> ActionResponse:
    """Warn if results of the restored `pins` have been deleted and, on the Present page, open the first pin."""
    if any(context.library.get_result(key) is None for pin in pins for key in pin.result_keys):
        message += " Some of its results were cleaned up in the meantime, so check what it shows now."
    changes = {"story": story.id, "pin": pins[0].id if pins else None}
    return ActionResponse(message, changes if context.url_state.page == "present" else {})


def _read_field(context: RequestContext, name: str) -> str:
    return (context.fields.get(name) or "").strip()
