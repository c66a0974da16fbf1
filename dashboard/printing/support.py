"""The plotly properties that the export handles. Any other one is reported, so that nothing is dropped silently."""

import re
from collections.abc import Iterator

from nichelens.dashboard.printing.axes import Properties

# Each pattern matches dotted paths, and everything below them. They include properties that have no meaning on paper
# (interaction) or that the layout replaces (margins, font sizes and the positions of keys).
_COLOUR_SCALE = r"colorscale|reversescale|showscale|autocolorscale|coloraxis|[cz](min|max|mid|auto)|colorbar"
TRACE_PATTERN = re.compile(
    r"(type|uid|meta|ids|name|visible|showlegend|legend|legendgroup|legendrank|[xy]axis|[xyz]|opacity|mode|customdata"
    r"|hover\w*|[xyz]hoverformat|cliponaxis|connectgaps|stackgroup|orientation|base|width|[xy]gap|(un)?selected"
    r"|fill(color)?|line\.(color|width|dash|simplify)|line\.shape=(linear|hv|vh|hvh)"
    r"|text(template|position|font)?|textangle=0|insidetextanchor|constraintext"
    r"|error_[xy]\.(array|arrayminus|color|thickness|width|visible|symmetric|type=data)"
    r"|marker\.(color|size|symbol|opacity|angleref|line\.(color|width))"
    rf"|(marker\.)?({_COLOUR_SCALE}))\b"
)
LAYOUT_PATTERN = re.compile(
    r"(template|meta|height|width|autosize|margin|font|showlegend|legend\d*|colorway|coloraxis\d*|scene|uirevision"
    r"|hover\w*|dragmode|clickmode|selectdirection|newshape|spikedistance|bar(mode|gap)|uniformtext"
    r"|[xy]axis\d*\.(title|visible|range|rangemode|autorange|domain|anchor|overlaying|side|matches|scaleanchor"
    r"|constrain\w*|type=(linear|log|category|multicategory)|categoryarray|categoryorder=(array|trace)|fixedrange"
    r"|automargin|show(grid|line|ticklabels|spikes)|mirror|(grid|line|zeroline|divider)color|zeroline|nticks|dtick"
    r"|tick(s|vals|text|font|format|angle|mode|prefix|suffix|len|label\w+)|spike\w+|hoverformat)"
    r"|shapes\.([xy][01]|[xy]ref|type=(line|rect|circle)|line|fillcolor|opacity|layer|visible|name|editable)"
    r"|annotations\.([xy](ref|anchor|shift)?|text|textangle|font|align|borderpad|bgcolor|visible|name|hovertext"
    r"|captureevents|showarrow=False))\b"
)


def list_unsupported_properties(traces: list[Properties], layout: Properties) -> list[str]:
    """Return the paths of the properties that the export would ignore, such as "marker.gradient.type"."""
    paths = [
        path.partition("=")[0]
        for pattern, elements in ((TRACE_PATTERN, traces), (LAYOUT_PATTERN, [layout]))
        for element in elements
        for path in _iter_paths(element)
        if not pattern.match(path) and path != "marker.pattern.shape="
    ]
    return list(dict.fromkeys(paths))


def _iter_paths(properties: Properties, prefix: str = "") -> Iterator[str]:
    """Yield "path=value" for each scalar, and "path=" for each array."""
    for name, value in properties.items():
        if isinstance(value, dict):
            yield from _iter_paths(value, f"{prefix}{name}.")
        elif name in ("shapes", "annotations"):
            for element in value:
                yield from _iter_paths(element, f"{name}.")
        else:
            yield f"{prefix}{name}={value if isinstance(value, str | float | int) else ''}"
