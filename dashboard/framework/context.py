"""The context that every tab and action receives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nichelens.dashboard.access.accounts import User
from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.controls import Controls
from nichelens.dashboard.framework.result_service import ResultService
from nichelens.dashboard.framework.screen import Screen
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.data.core.dataset import Dataset
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError


@dataclass(frozen=True)
class RequestContext:
    """The inputs of one request, and the two services that last as long as it does.

    Attributes
    ----------
    settings
        The settings of the server.
    url_state
        The page and its query parameters.
    screen
        The browser window.
    fields
        The values of the page's form fields, by name. Only actions receive them.
    user
        The user who sent the request.
    """

    settings: ServerSettings
    url_state: UrlState
    screen: Screen = field(default_factory=Screen)
    fields: Mapping[str, Any] = field(default_factory=dict)
    user: User = field(default_factory=User)

    @cached_property
    def results(self) -> ResultService:
        """Computes task results, and records those that the request uses."""
        return ResultService(self.library, self.url_state, self.user)

    @cached_property
    def controls(self) -> Controls:
        """Reads control values from the URL, and collects the controls for the sidebar."""
        return Controls(self.url_state, self.results)

    @cached_property
    def probe(self) -> RequestContext:
        """A context for checks before the tab is rendered. The tab itself determines when its dataset is opened."""
        return self.derive_context()

    @property
    def library(self) -> Library:
        return self.settings.library

    @property
    def dataset(self) -> Dataset:
        """The dataset in the URL, with the results that the URL names and those that the request has used so far."""
        return self.results.dataset

    @property
    def selection(self) -> str | None:
        """The fingerprint of the selected cells, if there is a selection."""
        return self.url_state.get_text("selection")

    def derive_context(self, *, url_state: UrlState | None = None, screen: Screen | None = None) -> RequestContext:
        """Return a context for the same user that has no controls or used results yet."""
        return replace(self, url_state=url_state or self.url_state, screen=screen or self.screen)

    def require_editor(self) -> None:
        """Raise `NichelensError` if the user is a viewer."""
        if not self.user.can_edit:
            raise NichelensError(self.user.denial_message)
