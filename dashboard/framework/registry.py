"""The records that define pages, tabs and actions, and the registries in which the server finds them."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from typing import Any

from dash import Dash

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Node
from nichelens.dashboard.framework.url_state import QueryValue, UrlState, encode_changes

PAGES_PACKAGE = "nichelens.dashboard.pages"


@dataclass(frozen=True)
class Tab:
    """One tab of a page.

    Attributes
    ----------
    name
        Value of the `tab` query parameter. Pins and links store it, so it must not change.
    title
        Label in the tab bar.
    render
        Adds the tab's controls to `context.controls`, and returns the elements of its body.
    shared_parameters
        Query parameters that keep their value between the tabs that list them. Others belong to one tab.
    requires_expression
        Whether a dataset without genes is refused before `render` can ask for a fit or a resource that cannot help.
    uses_dataset
        Whether the tab shows the dataset that is selected in the header, even if its page does not.
    """

    name: str
    title: str
    render: Callable[[RequestContext], Node]
    shared_parameters: Sequence[str] = ()
    requires_expression: bool = False
    uses_dataset: bool = False


@dataclass(frozen=True)
class Page:
    """One page. Each subpackage of `pages` defines one, as `PAGE` in its module `page`.

    Attributes
    ----------
    name
        The last segment of the page's URL path.
    title
        Label in the header.
    icon
        Name of a Bootstrap icon.
    order
        Sort key in the header.
    tabs
        The tabs, of which the first is the default. A page without tabs is not served.
    uses_dataset
        Whether the page shows the dataset that is selected in the header.
    register_routes
        Adds the page's own Flask routes and Dash callbacks to the app.
    """

    name: str
    title: str
    icon: str
    order: int
    tabs: Sequence[Tab]
    uses_dataset: bool = True
    register_routes: Callable[[Dash, ServerSettings], None] | None = None


@dataclass(frozen=True)
class ActionResponse:
    """Instructions for the browser after an action. It then renders the page again.

    Attributes
    ----------
    message
        Text of a toast.
    changes
        Query parameters to change.
    redirect
        A URL to open.
    download
        Name and content of a text file to save.
    props
        Properties to set, by component id.
    cleared_fields
        Names of the text fields to clear.
    data
        Any JSON value, for the script that sent the request.
    confirm
        A question. If the user accepts, the browser repeats the request with this text in `fields["confirmed"]`.
    undo
        Action name and argument of an Undo button in the toast.
    """

    message: str | None = None
    changes: Mapping[str, QueryValue] = field(default_factory=dict)
    _: KW_ONLY
    redirect: UrlState | None = None
    download: tuple[str, str] | None = None
    props: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    cleared_fields: Sequence[str] = ()
    data: Any = None
    confirm: str | None = None
    undo: tuple[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the object that `handleActionResponse` in assets/actions.js reads."""
        return vars(self) | {"changes": encode_changes(self.changes), "redirect": self.redirect and str(self.redirect)}


type ActionHandler = Callable[[RequestContext, Any], ActionResponse | None]


@dataclass(frozen=True)
class Action:
    handler: ActionHandler
    changes_library: bool  # if so, a viewer's request is refused


ACTIONS: dict[str, Action] = {}


def register_action(name: str, *, changes_library: bool = True) -> Callable[[ActionHandler], ActionHandler]:
    """Return a decorator that registers `handler(context, argument)` for `Button(action=name, argument=...)`."""

    def register_handler(handler: ActionHandler) -> ActionHandler:
        ACTIONS[name] = Action(handler, changes_library)
        return handler

    return register_handler


@cache
def load_pages() -> dict[str, Page]:
    """Import every page, which also registers its actions. Return the pages by name, in the order of the header."""
    subpackages = pkgutil.iter_modules(importlib.import_module(PAGES_PACKAGE).__path__)
    pages = [importlib.import_module(f"{PAGES_PACKAGE}.{subpackage.name}.page").PAGE for subpackage in subpackages]
    return {page.name: page for page in sorted(pages, key=lambda page: page.order) if page.tabs}
