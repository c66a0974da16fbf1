"""The controls of a tab, whose values are stored in the URL."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

from nichelens.dashboard.framework.control_records import (
    ColourControl,
    Control,
    GeneControl,
    GeneScope,
    MultiselectControl,
    NumberControl,
    SelectControl,
    SliderControl,
    SwitchControl,
    TextControl,
)
from nichelens.dashboard.framework.elements import Choices, Container, Node
from nichelens.dashboard.framework.renamed_groups import find_renamed_value
from nichelens.dashboard.framework.result_service import ResultService
from nichelens.dashboard.framework.unknown_genes import check_gene_text
from nichelens.dashboard.framework.url_state import QueryValue, UrlState
from nichelens.dashboard.maps.tissue_layers import TissueStyle
from nichelens.data.core.columns import ColumnKind
from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.layers import LayerName
from nichelens.data.core.palette import is_hex_colour
from nichelens.data.runtime.errors import NichelensError

LAYER_HELP = (
    "Raw: the measured counts. Corrected: raw counts minus the transcripts that resolVI assigns to other cells or to "
    "background. Generated: the expression that resolVI's decoder predicts."
)


class Controls:
    """Collects the controls of one request. Each `add_` method adds a control and returns its value from the URL.

    In all of them, `name` is the query parameter, `label` is the text above the control, `default` is the value if the
    URL has no valid one, and `help` is a tooltip. Pins and links store `name`, so it must not change.

    Attributes
    ----------
    main_elements
        The content of the sidebar.
    advanced_elements
        The content of its collapsed section "More options".
    tissue_elements
        The content of its collapsed section for images, outlines and transcripts.
    tissue_styles
        The values of that section, by dataset id, so that all maps of a page read them once.
    values, labels
        The value and the label of each control, by name.
    unmatched_values
        The values in the URL that are not among their control's choices, by name.
    """

    def __init__(self, url_state: UrlState, results: ResultService) -> None:
        self.main_elements: list[Node] = []
        self.advanced_elements: list[Node] = []
        self.tissue_elements: list[Node] = []
        self.tissue_styles: dict[str, TissueStyle] = {}
        self.values: dict[str, Any] = {}
        self.labels: dict[str, str] = {}
        self.unmatched_values: dict[str, str] = {}
        self._url_state, self._results = url_state, results
        self._target = self.main_elements

    def add_element(self, element: Node) -> None:
        """Add any content to the sidebar."""
        self._target.append(element)

    def add_heading(self, text: str) -> None:
        self.add_element(Container(text, tag="H2", css_class="control-heading"))

    @contextmanager
    def use_advanced_section(self, is_advanced: bool = True) -> Iterator[None]:
        """Put the block's controls under "More options", if `is_advanced`."""
        with self.collect_into(self.advanced_elements if is_advanced else self._target):
            yield

    @contextmanager
    def collect_into(self, elements: list[Node]) -> Iterator[list[Node]]:
        """Append the block's controls to `elements`, for use outside the sidebar."""
        previous_target, self._target = self._target, elements
        try:
            yield elements
        finally:
            self._target = previous_target

    @contextmanager
    def suppress_elements(self) -> Iterator[None]:
        """Read the values of the block's controls without displaying the controls."""
        advanced_elements, self.advanced_elements = self.advanced_elements, []
        try:
            with self.collect_into([]):
                yield
        finally:
            self.advanced_elements = advanced_elements

    @contextmanager
    def use_initial_values(self, values: Mapping[str, QueryValue]) -> Iterator[None]:
        """Give the block's controls these values, for the parameters that the URL lacks."""
        url_state = self._url_state
        initial_values = {name: value for name, value in values.items() if name not in url_state}
        self._url_state = url_state.with_changes(initial_values)
        try:
            yield
        finally:
            self._url_state = url_state
            for name in initial_values:
                self.unmatched_values.pop(name, None)

    def resolve_name(self, value: str | None, choices: Collection[str]) -> str | None:
        """Return `value` if it is among `choices`, else the choice to which it was renamed, else None."""
        if not value or value in choices:
            return value or None
        try:
            return find_renamed_value(self._results.dataset, value, choices)
        except NichelensError:  # the page has no dataset
            return None

    def add_select(
        self,
        name: str,
        label: str,
        choices: Choices,
        default: str | None = None,
        *,
        help: str = "",
        allow_radio: bool = True,
    ) -> str:
        """Add a choice of one value, where "" can stand for none. Without `default`, the first choice is the default.

        With `allow_radio`, two or three short choices are displayed as buttons.
        """
        is_in_url = name in self._url_state
        requested = (self._url_state.get_text(name) or "") if is_in_url else default
        requested = self.resolve_name(requested, choices) or requested
        value = next((value for value in (requested, default, *choices) if value in choices), "") or ""
        if is_in_url and requested and requested != value:
            self.unmatched_values[name] = requested
        return self._add_control(SelectControl(name, label, value, help=help, choices=choices, allow_radio=allow_radio))

    def add_multiselect(
        self,
        name: str,
        label: str,
        choices: Choices,
        default: Sequence[str] = (),
        *,
        help: str = "",
        placeholder: str = "None",
    ) -> list[str]:
        """Add a choice of any number of values."""
        requested = dict.fromkeys(self.resolve_name(text, choices) or text for text in self._url_state.get_texts(name))
        values = [value for value in requested if value in choices]
        if len(values) < len(requested):
            self.unmatched_values[name] = ", ".join(value for value in requested if value not in choices)
        if name not in self._url_state or (requested and not values):
            values = list(default)
        control = MultiselectControl(name, label, values, help=help, placeholder=placeholder, choices=choices)
        return self._add_control(control)

    def add_number_input[T](
        self,
        name: str,
        label: str,
        default: float | T,
        *,
        help: str = "",
        is_integer: bool = False,
        placeholder: str = "",
    ) -> float | T:
        """Add a number input. A whole number is returned as `int`."""
        number = self._url_state.get_number(name)
        value = default if number is None else int(number) if number.is_integer() else number
        placeholder = placeholder or ("" if default is None else str(default))
        self._add_control(NumberControl(name, label, value, help=help, placeholder=placeholder, is_integer=is_integer))
        return value

    def add_text_input(self, name: str, label: str, default: str = "", *, help: str = "", placeholder: str = "") -> str:
        value = (self._url_state.get_text(name) or "") if name in self._url_state else default
        return self._add_control(TextControl(name, label, value, help=help, placeholder=placeholder))

    def add_switch(self, name: str, label: str, default: bool = False, *, help: str = "") -> bool:
        return self._add_control(SwitchControl(name, label, self._url_state.get_flag(name, default), help=help))

    def add_colour_input(self, name: str, label: str, default: str) -> str:
        """Add a colour picker. Colours are in hexadecimal, such as "#2a7fc1"."""
        text = (self._url_state.get_text(name) or "").lower()
        return self._add_control(ColourControl(name, label, text if is_hex_colour(text) else default))

    def add_slider(self, name: str, label: str, default: float, bounds: tuple[float, float], *, step: float) -> float:
        """Add a slider. A value outside `bounds` is clipped."""
        number = self._url_state.get_number(name)
        value = default if number is None else min(max(number, bounds[0]), bounds[1])
        self._add_control(SliderControl(name, label, value, bounds=bounds, step=step))
        return value

    def add_range_slider(
        self, name: str, label: str, value: tuple[float, float], bounds: tuple[float, float], *, step: float
    ) -> None:
        """Add a slider with two handles. `UrlState.get_range` reads its value, from which `bounds` may follow."""
        self._add_control(SliderControl(name, label, list(value), bounds=bounds, step=step))

    def add_gene_input(
        self,
        name: str,
        label: str,
        default: str = "",
        *,
        help: str = "",
        scope: GeneScope = "measured",
        is_single: bool = False,
        dataset: Dataset | None = None,
    ) -> str:
        """Add a text input that suggests genes after each comma. `Dataset.get_gene_index` resolves a typed gene.

        With the scope "measured", a typed gene that `dataset` lacks gets a notice and is left out of the returned
        text, which is `default` if no gene remains. `dataset` defaults to that of the request. `is_single` says that
        the text is one gene and no list.
        """
        typed_text = self._url_state.get_text(name) or ""
        control = GeneControl(name, label, typed_text or default, help=help, placeholder="Symbol or id", scope=scope)
        text = self._add_control(control).strip()
        if scope != "measured" or not typed_text.strip():
            return text
        genes = check_gene_text(dataset or self._results.dataset, name, text, is_single=is_single)
        if not genes.unknown:
            return text
        self.unmatched_values[name] = ", ".join(genes.unknown)
        self.add_element(Container(genes.notices, css_class="stack mb-2"))
        return ", ".join(genes.known) or default

    def add_column_select(
        self,
        name: str,
        label: str,
        default: str | None = None,
        *,
        kind: ColumnKind = "category",
        none_label: str = "",
        help: str = "",
    ) -> str | None:
        """Add a choice among the dataset's columns of one `kind`. With `none_label`, no column is also a choice."""
        columns = self._results.dataset.columns
        choices = {"": none_label} if none_label else {}
        choices |= {column_name: column_name for column_name, column in columns.items() if column.kind == kind}
        value = self.add_select(name, label, choices, default, help=help, allow_radio=False) if choices else ""
        if value and (source_task := columns[value].source_task):
            self._results.pinned_tasks.add(source_task)
        return value or None

    def add_layout_select(self) -> LayoutKind | None:
        """Add a choice between measured and predicted positions, if the dataset has both. None means its default."""
        kinds = self._results.dataset.layout_kinds
        if len(kinds) < 2:
            return None
        value = self.add_select("layout", "Positions", {kind: kind.capitalize() for kind in kinds})
        return "predicted" if value == "predicted" else None

    def add_layer_select(
        self,
        allowed: Sequence[str] = ("raw", "corrected", "generated"),
        default: str | None = None,
        *,
        name: str = "layer",
    ) -> LayerName:
        """Add a choice among the `allowed` expression layers, if the dataset has more than one of them.

        Without `default`, it starts with the corrected layer if `ResultService.prefers_denoised`.
        """
        layer_names = [layer for layer in self._results.dataset.layer_names if layer in allowed]
        if len(layer_names) < 2:
            return "raw"
        choices: dict[str, str] = {layer: layer.capitalize() for layer in layer_names}
        default = default or ("corrected" if self._results.prefers_denoised else "raw")
        return cast(LayerName, self.add_select(name, "Expression", choices, default, help=LAYER_HELP))

    def _add_control[T](self, control: Control[T]) -> T:
        self.values[control.name], self.labels[control.name] = control.value, control.label
        self.add_element(control)
        return control.value
