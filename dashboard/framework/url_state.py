"""The state of a page, parsed from its URL. A link, a reload and the back button all restore it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import parse_qs, urlencode, urlsplit

type QueryValue = str | float | bool | Sequence[str] | None

# "denoised" or "raw": the values that controls start with. See `ResultService.prefers_denoised`.
DEFAULTS_PARAMETER = "defaults"
# Whether and by which column batches are integrated. See `integration_state`.
INTEGRATION_PARAMETER, BATCH_PARAMETER = "integration", "integrate-by"
# The fingerprint of the cell filter, `NO_FILTER` or `CURRENT_FILTER`. See `filter_state`.
FILTER_PARAMETER, NO_FILTER, CURRENT_FILTER = "cell-filter", "none", "current"
# The changes after which a page shows the dataset's current results and filter, instead of those that its URL names.
UNPIN_RESULTS: dict[str, QueryValue] = {"results": None, FILTER_PARAMETER: None}
# Makes the Agreement tab open its first reference, even an unrelated one, as in pins of versions up to 0.6.0.
FIRST_REFERENCE_PARAMETER = "with-first"
# Makes maps start without attachments, as in a pin that was made before its dataset had any.
PLAIN_TISSUE_PARAMETER = "plain-tissue"
# The choices whose defaults depend on what is attached. A pin stores their values.
ATTACHMENT_DEPENDENT_PARAMETERS = ("image", "cell-style")
CHANNEL_PARAMETER_PREFIX = "channel-"  # of each image channel's colour and contrast, which are persistent too
# These are kept when the user moves to another page.
PERSISTENT_PARAMETERS = (
    "dataset",
    "layout",
    "layer",
    "selection",
    DEFAULTS_PARAMETER,
    INTEGRATION_PARAMETER,
    BATCH_PARAMETER,
    *ATTACHMENT_DEPENDENT_PARAMETERS,
    *("channels", "image-opacity", "cell-opacity", "plain-outlines"),
    *("transcripts", "all-transcripts", "transcript-colour", "transcript-size"),
)


@dataclass(frozen=True)
class UrlState:
    """A page name and its query parameters. A user can type any URL, so getters treat an invalid value as absent."""

    page: str
    query: Mapping[str, Sequence[str]]

    @classmethod
    def from_url(cls, url: str) -> UrlState:
        parts = urlsplit(url)
        return cls(parts.path.rpartition("/")[2], parse_qs(parts.query, keep_blank_values=True))

    @classmethod
    def from_pin_url(cls, url: str) -> UrlState:
        """Parse the URL of a pin. It has raw defaults, no integration and no cell filter, unless it names others."""
        url_state = cls.from_url(url)
        implied_values = {DEFAULTS_PARAMETER: "raw", INTEGRATION_PARAMETER: "off", FILTER_PARAMETER: NO_FILTER}
        if url_state.get_text("tab") == "agreement" and "with" not in url_state:
            implied_values[FIRST_REFERENCE_PARAMETER] = "true"
        if "cell-style" not in url_state:
            implied_values[PLAIN_TISSUE_PARAMETER] = "true"
        return url_state.with_changes({name: value for name, value in implied_values.items() if name not in url_state})

    def __str__(self) -> str:
        """Return the URL relative to the dashboard's root."""
        return f"{self.page}?{urlencode(self.query, doseq=True, safe=',:')}".removesuffix("?")

    def __contains__(self, name: str) -> bool:
        return name in self.query

    def get_text(self, name: str) -> str | None:
        """Return the last value of a parameter, or None if that is absent or empty."""
        return self.query.get(name, [""])[-1] or None

    def get_texts(self, name: str) -> list[str]:
        """Return the non-empty values of a repeated parameter."""
        return [value for value in self.query.get(name, []) if value]

    def get_number(self, name: str) -> float | None:
        numbers = self.get_numbers(name)
        return numbers[0] if len(numbers) == 1 else None

    def get_numbers(self, name: str) -> list[float]:
        """Parse a comma-separated list. Return an empty list unless every item is a finite number."""
        try:
            numbers = [float(item) for item in (self.get_text(name) or "").split(",")]
        except ValueError:
            return []
        return numbers if all(map(math.isfinite, numbers)) else []

    def get_range(self, name: str) -> tuple[float, float] | None:
        """Parse a parameter that occurs twice as a lower limit and a larger upper one."""
        numbers = UrlState("", {name: [",".join(self.get_texts(name))]}).get_numbers(name)
        return (numbers[0], numbers[1]) if len(numbers) == 2 and numbers[0] < numbers[1] else None

    def list_persistent_parameters(self) -> list[str]:
        """Return the names of the parameters that are kept when the user moves to another page."""
        return [*PERSISTENT_PARAMETERS, *(name for name in self.query if name.startswith(CHANNEL_PARAMETER_PREFIX))]

    def get_flag(self, name: str, default: bool = False) -> bool:
        return {"true": True, "false": False}.get(self.get_text(name) or "", default)

    def with_changes(self, changes: Mapping[str, QueryValue]) -> UrlState:
        """Return a copy with parameters replaced. A value of None removes its parameter."""
        query = dict(self.query) | encode_changes(changes)
        return UrlState(self.page, {name: values for name, values in query.items() if values})

    def with_page(self, page: str) -> UrlState:
        """Return the state of another page, with only the persistent parameters of this one."""
        return UrlState(page, {name: self.query[name] for name in self.list_persistent_parameters() if name in self})


def to_query_strings(value: QueryValue) -> list[str]:
    """Encode one parameter. An empty sequence becomes one empty string, to distinguish it from an absent parameter."""
    if value is None:
        return []
    if isinstance(value, bool):
        return [str(value).lower()]
    return [str(value)] if isinstance(value, str | int | float) else list(value) or [""]


def encode_changes(changes: Mapping[str, QueryValue]) -> dict[str, list[str]]:
    return {name: to_query_strings(value) for name, value in changes.items()}
