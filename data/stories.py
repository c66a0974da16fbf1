"""Stories, which are ordered lists of pinned views, and their storage in the library."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import chain, count
from pathlib import Path

import msgspec

from nichelens.data.figure_layouts import MAX_TITLE_LENGTH, FigureLayout
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.hashing import generate_id, is_digest
from nichelens.data.store.atomic_io import read_json, translate_read_errors, write_json
from nichelens.data.store.filesystem import list_directory, make_directory, path_exists

MAX_NOTE_LENGTH = 5000  # characters
MAX_REMOVED_PINS = 20  # the number of removed pins that a story retains, so that they can be restored
DELETED_SUFFIX = ".deleted"
STORIES_LOCK = "stories"

log = logging.getLogger(__name__)


class Pin(msgspec.Struct):
    """A saved view of the dashboard. The stored keys of `url` and `result_keys` are "address" and "results".

    Attributes
    ----------
    url
        The page and its query parameters, relative to the dashboard's root.
    result_keys
        The results that the view shows or depends on. Clean-up does not remove them.
    """

    title: str = msgspec.field(name="title")
    url: str = msgspec.field(name="address")
    note: str = msgspec.field(name="note", default="")
    result_keys: list[str] = msgspec.field(name="results", default_factory=list)
    id: str = msgspec.field(name="id", default_factory=generate_id)


class RemovedPin(msgspec.Struct, frozen=True):
    """A pin that can be restored, and the index that it had in its story."""

    pin: Pin = msgspec.field(name="pin")
    index: int = msgspec.field(name="index")


class Story(msgspec.Struct):
    """An ordered list of pins.

    Attributes
    ----------
    modified_at
        The time of the last edit in ISO 8601, which also serves as the version.
    removed_pins
        The pins that can be restored, the most recently removed first.
    figures
        The figures that are composed of its pins.
    created_by
        The name of the account that created it, or "" without a login.
    """

    title: str = msgspec.field(name="title")
    pins: list[Pin] = msgspec.field(name="pins", default_factory=list)
    id: str = msgspec.field(name="id", default_factory=generate_id)
    modified_at: str = msgspec.field(name="changed", default="")
    removed_pins: list[RemovedPin] = msgspec.field(name="removed_pins", default_factory=list)
    figures: list[FigureLayout] = msgspec.field(name="figures", default_factory=list)
    created_by: str = msgspec.field(name="created_by", default="")

    def get_pin_index(self, pin_id: str) -> int:
        for index, pin in enumerate(self.pins):
            if pin.id == pin_id:
                return index
        raise NichelensError("That pin is no longer in the story. Someone may have removed it.")

    def get_pin(self, pin_id: str) -> Pin:
        return self.pins[self.get_pin_index(pin_id)]

    def remove_pin(self, pin_id: str) -> None:
        index = self.get_pin_index(pin_id)
        self.removed_pins = [RemovedPin(self.pins.pop(index), index), *self.removed_pins][:MAX_REMOVED_PINS]

    def find_removed_pin(self, pin_id: str) -> RemovedPin | None:
        return next((removed for removed in self.removed_pins if removed.pin.id == pin_id), None)

    def restore_pin(self, pin_id: str) -> None:
        if (removed := self.find_removed_pin(pin_id)) is None:
            raise NichelensError("That pin is not among the removed ones. Someone may have restored it.")
        self.removed_pins.remove(removed)
        self.pins.insert(removed.index, removed.pin)


class StoryStore:
    """The stories of a library, as one JSON file each."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.directory = library.paths.stories

    def list_files(self) -> list[Path]:
        """Return the paths of the stories that are not deleted."""
        return [path for path in list_directory(self.directory, "*.json") if is_digest(path.stem)]

    def list_stories(self) -> list[Story]:
        """Return the readable stories, the most recently modified first."""
        return _read_stories(self.list_files())

    def list_deleted_stories(self) -> list[Story]:
        """Return the stories that `restore_story` can restore."""
        paths = list_directory(self.directory, f"*{DELETED_SUFFIX}")
        return _read_stories([path for path in paths if not path_exists(path.with_suffix(".json"))])

    def find_story(self, story_id: str | None) -> Story | None:
        """Return a story, or None if there is none with this id. `story_id` may be any text from a URL."""
        if not story_id or not is_digest(story_id) or not path_exists(path := self._get_path(story_id)):
            return None
        return _read_story(path)

    def get_story(self, story_id: str | None) -> Story:
        if story := self.find_story(story_id):
            return story
        raise NichelensError("That story is not in the library. Someone may have deleted it.")

    def get_story_by_title(self, title: str) -> Story:
        """Return the story with this title or id."""
        stories = self.list_stories()
        matches = [story for story in stories if title in (story.title, story.id)]
        if not matches:
            titles = format_choices(story.title for story in stories)
            raise NichelensError(f"There is no story {title!r}. The library's stories are {titles}.")
        if len(matches) > 1:
            ids = format_choices(story.id for story in matches)
            raise NichelensError(f"Several stories have the title {title!r}. Rename them, or use an id: {ids}.")
        return matches[0]

    def create_story(self, title: str, pins: list[Pin], *, created_by: str = "") -> Story:
        """Store a new story. If its title is in use, it gets a number."""
        with self.library.get_lock(STORIES_LOCK):
            used_titles = {story.title for story in self.list_stories()}
            numbered_titles = (f"{title[: MAX_TITLE_LENGTH - 8]} ({number})" for number in count(2))
            title = next(candidate for candidate in chain([title], numbered_titles) if candidate not in used_titles)
            self._write_story(story := Story(title, pins, created_by=created_by))
        return story

    def save_story(self, story: Story) -> Story:
        with self.library.get_lock(STORIES_LOCK):
            self._write_story(story)
        return story

    @contextmanager
    def edit_story(self, story_id: str) -> Iterator[Story]:
        """Yield the latest version under a lock, and store the block's changes unless it raises."""
        with self.library.get_lock(STORIES_LOCK):
            story = self.get_story(story_id)
            original = msgspec.to_builtins(story)
            yield story
            if msgspec.to_builtins(story) != original:
                self._write_story(story)

    def update_story(self, story_id: str, modify: Callable[[Story], object]) -> Story:
        """Call `modify` on the latest version, store its changes, and return the story."""
        with self.edit_story(story_id) as story:
            modify(story)
        return story

    def delete_story(self, story_id: str, *, expected_version: str | None = None) -> None:
        """Rename the story's file, so that it is not listed but can be restored.

        With `expected_version`, raise `NichelensError` unless that is the story's `modified_at`.
        """
        with self.library.get_lock(STORIES_LOCK):
            story = self.get_story(story_id)
            if expected_version not in (None, story.modified_at):
                raise NichelensError(f"“{story.title}” has just been changed, so it was not deleted. Check it first.")
            path = self._get_path(story.id)
            path.replace(path.with_suffix(DELETED_SUFFIX))

    def restore_story(self, story_id: str) -> Story:
        with self.library.get_lock(STORIES_LOCK):
            story = next((story for story in self.list_deleted_stories() if story.id == story_id), None)
            if story is None:
                raise NichelensError("That story is not among the deleted ones. Someone may have restored it.")
            path = self._get_path(story.id)
            path.with_suffix(DELETED_SUFFIX).replace(path)
        return story

    def _get_path(self, story_id: str) -> Path:
        return self.directory / f"{story_id}.json"

    def _write_story(self, story: Story) -> None:
        _validate_texts(story)
        make_directory(self.directory)
        story.modified_at = datetime.now(UTC).isoformat()
        write_json(self._get_path(story.id), msgspec.to_builtins(story))


def _validate_texts(story: Story) -> None:
    for title in story.title, *(pin.title for pin in story.pins), *(figure.name for figure in story.figures):
        if not 0 < (length := len(title.strip())) <= MAX_TITLE_LENGTH:
            raise NichelensError(f"A title takes 1 to {MAX_TITLE_LENGTH} characters, not {length:,}.")
    for pin in story.pins:
        if len(pin.note) > MAX_NOTE_LENGTH:
            raise NichelensError(f"A note takes up to {MAX_NOTE_LENGTH:,} characters, not {len(pin.note):,}.")


def _read_stories(paths: list[Path]) -> list[Story]:
    stories = []
    for path in paths:
        try:
            stories.append(_read_story(path))
        except (NichelensError, OSError) as error:  # every page lists the stories, so one bad file must not be fatal
            log.warning("%s", error)
    return sorted(stories, key=lambda story: story.modified_at, reverse=True)


def _read_story(path: Path) -> Story:
    json_object = read_json(path)
    with translate_read_errors(path):
        return msgspec.convert(json_object, Story)
