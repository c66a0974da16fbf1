"""The records that describe each kind of control. `components/inputs.py` converts them to Dash components."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from nichelens.dashboard.framework.elements import Choices, Element

type GeneScope = Literal["measured", "imputed", "all"]  # the genes that an input suggests


@dataclass(frozen=True)
class Control[T](Element):
    """Base class of the records for controls. `name` is the query parameter, and `help` is shown as a tooltip."""

    name: str
    label: str
    value: T
    _: KW_ONLY
    help: str = ""
    placeholder: str = ""


@dataclass(frozen=True, kw_only=True)
class SelectControl(Control[str]):
    choices: Choices
    allow_radio: bool = True


@dataclass(frozen=True, kw_only=True)
class MultiselectControl(Control[list[str]]):
    choices: Choices


@dataclass(frozen=True, kw_only=True)
class NumberControl(Control[Any]):
    is_integer: bool = False


class TextControl(Control[str]):
    pass


@dataclass(frozen=True, kw_only=True)
class GeneControl(Control[str]):
    scope: GeneScope = "measured"


class SwitchControl(Control[bool]):
    pass


class ColourControl(Control[str]):
    pass


@dataclass(frozen=True, kw_only=True)
class SliderControl(Control[float | list[float]]):
    """A slider with one handle, or with two if the value is a list."""

    bounds: tuple[float, float]
    step: float
