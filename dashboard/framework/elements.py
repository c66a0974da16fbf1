"""Records that describe the content of a page.

A tab returns a tree of these records. Actions and exports read the tree as it is; only a response to the browser
converts it to Dash components (`components/builder.py`). A Dash component may appear in the tree as an opaque leaf,
for static markup. It cannot contain records: use `Container` for that.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from dash.development.base_component import Component

from nichelens.dashboard.framework.url_state import QueryValue, encode_changes

type Node = Element | Component | str | Sequence[Node] | None
type Choices = Sequence[str] | Mapping[str, str]  # values, or labels by value
type BadgeVariant = Literal["neutral", "model", "good", "warning", "bad"]
type NoticeVariant = Literal["info", "good", "warning", "bad"]
type ButtonVariant = Literal["primary", "quiet", "danger", "link", "plain"]


class Element:
    """Base class of the records."""

    def get_children(self) -> Node:
        """Return the nodes that this element contains, in reading order."""
        return None


def iter_elements(node: Node) -> Iterator[Element]:
    """Yield the elements of a tree in reading order."""
    if isinstance(node, Element):
        yield node
        yield from iter_elements(node.get_children())
    elif isinstance(node, list | tuple):
        for child in node:
            yield from iter_elements(child)


@dataclass(frozen=True)
class ParentElement(Element):
    """Base class of elements that only arrange or decorate their `children`."""

    children: Node

    def get_children(self) -> Node:
        return self.children


@dataclass(frozen=True, kw_only=True)
class Container(ParentElement):
    """An HTML element. `tag` names a class of `dash.html`. One with an `id` is updated in place in the browser."""

    tag: str = "Div"
    id: str | None = None
    css_class: str | None = None
    tooltip: str | None = None
    hidden: bool | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Row(ParentElement):
    """Columns side by side, in proportion to `widths`, or equally wide."""

    children: Sequence[Node] = field(kw_only=False)
    widths: Sequence[float] | None = None


class Stack(ParentElement):
    """Nodes below one another."""


class Inline(ParentElement):
    """Small nodes, such as buttons, in a line that wraps."""


@dataclass(frozen=True, kw_only=True)
class FormGroup(ParentElement):
    """Fields and buttons. Enter in a one-line field clicks the first button.

    With `autosave_key`, which must be unique to the form, leaving an edited field also runs that button's action.
    """

    autosave_key: str | None = None


@dataclass(frozen=True, kw_only=True)
class FileUpload(ParentElement):
    """A drop zone whose file a callback reads from the `dcc.Upload` with this `id`. Disabled for a viewer."""

    id: str


@dataclass(frozen=True, kw_only=True)
class Notice(ParentElement):
    """A message in a coloured box."""

    variant: NoticeVariant = "info"


@dataclass(frozen=True)
class Notes(Element):
    """The notes of a result, as one notice each. A tab has at most one of these."""

    texts: Sequence[str]


@dataclass(frozen=True)
class Badge(Element):
    """A short label. The variant "model" marks predicted or denoised data."""

    text: str
    variant: BadgeVariant = "neutral"


@dataclass(frozen=True)
class Statistic(Element):
    """One formatted number with its label. `goal` says which direction is good, as in "Higher is better"."""

    label: str
    value: str
    detail: str = ""
    goal: str = ""


@dataclass(frozen=True)
class EmptyState(Element):
    """Explains why there is nothing to show, with `buttons` for the next step."""

    title: str
    text: str | None
    buttons: Node = None
    _: KW_ONLY
    icon: str = "info-circle"

    def get_children(self) -> Node:
        return self.buttons


@dataclass(frozen=True)
class Button(Element):
    """A button that runs an action or changes the URL.

    Attributes
    ----------
    label
        The text. If it is empty, the button needs an `icon` and a `tooltip`.
    icon
        Name of a Bootstrap icon.
    swatch_colour
        The CSS variable `--swatch`, which colours the dot of a legend entry.
    disabled_reason
        Replaces `tooltip` while the button is disabled.
    shortcut_key
        A key that clicks the button.
    action, argument
        The name of a registered action, and the JSON value that its handler receives.
    changes
        Query parameters to change. None removes a parameter.
    page
        Another page to open, with `changes` and the persistent parameters.
    url
        A complete URL to open, relative to the dashboard's root.
    confirm
        A question that the user must accept first.
    """

    label: str
    _: KW_ONLY
    icon: str | None = None
    swatch_colour: str | None = None
    variant: ButtonVariant = "quiet"
    tooltip: str | None = None
    disabled: bool = False
    disabled_reason: str | None = None
    shortcut_key: str | None = None
    id: str | None = None
    css_class: str | None = None
    action: str | None = None
    argument: Any = None
    changes: Mapping[str, QueryValue] | None = None
    page: str | None = None
    url: str | None = None
    confirm: str | None = None

    @property
    def accessible_name(self) -> str | None:
        return self.label or self.tooltip

    @property
    def current_tooltip(self) -> str | None:
        return (self.disabled_reason if self.disabled else None) or self.tooltip

    def encode_click(self) -> str:
        """Return the JSON that `handleButtonClick` in assets/forms.js reads."""
        click = {
            "action": self.action,
            "argument": self.argument,
            "changes": encode_changes(self.changes or {}),
            "page": self.page,
            "url": self.url,
            "confirm": self.confirm,
        }
        return json.dumps({key: value for key, value in click.items() if value not in (None, {})})


def get_link_attributes(
    *, changes: Mapping[str, QueryValue] | None = None, page: str | None = None, url: str | None = None
) -> dict[str, Any]:
    """Return the attributes with which any HTML element changes the URL when clicked, as a `Button` does."""
    return {"data-click": Button("", changes=changes, page=page, url=url).encode_click()}


@dataclass(frozen=True)
class Field(Element):
    """Base class of inputs whose value is not stored in the URL. Actions read it from `context.fields[name]`."""

    name: str
    label: str
    value: str = ""


@dataclass(frozen=True, kw_only=True)
class TextField(Field):
    placeholder: str = ""
    line_count: int = 1


@dataclass(frozen=True, kw_only=True)
class SelectField(Field):
    choices: Choices
    tooltip: str | None = None


class AutoRefresh(Element):
    """Makes the browser render the page again shortly, because a job is under way. Invisible."""


@dataclass(frozen=True)
class ProgressBar(AutoRefresh):
    """The progress of a job. `is_pending` animates the bar of a job that has not started."""

    name: str
    fraction: float
    text: str
    is_pending: bool = False


@dataclass(frozen=True)
class UrlUpdate(Element):
    """Changes query parameters in the address bar and in pins, without a new history entry. Invisible."""

    changes: Mapping[str, QueryValue]
