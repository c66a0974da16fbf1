"""Project a 3D scatter plot onto the page."""

from itertools import product

import numpy as np

from nichelens.dashboard.printing.axes import Properties
from nichelens.dashboard.style import MUTED_COLOUR
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_number

DEFAULT_CAMERA = {"eye": {"x": 1.25, "y": 1.25, "z": 1.25}, "up": {"x": 0, "y": 0, "z": 1}}


def project_scene(
    traces: list[Properties], layout: Properties, camera: Properties | None
) -> tuple[list[Properties], Properties]:
    """Return a 2D figure with the orthographic view from `camera`, in a box whose edges name the axes' ranges."""
    scene = layout["scene"]
    basis = _compute_view_basis(DEFAULT_CAMERA | (camera or {}))
    ranges = np.array([scene[f"{key}axis"]["range"] for key in "xyz"], float)
    scaling = np.array([scene["aspectratio"][key] for key in "xyz"]) / np.ptp(ranges, axis=1)

    def project_points(points: np.ndarray) -> np.ndarray:
        return (points - ranges.mean(axis=1)) * scaling @ basis.T

    projected_traces, annotations = [], []
    for axis_index, key in enumerate("xyz"):
        sides = [ranges[index][:, None] if index != axis_index else ranges[index][None] for index in range(3)]
        edges = [project_points(np.column_stack(np.broadcast_arrays(*side))) for side in product(*sides)]
        line = {"color": MUTED_COLOUR, "width": 0.6}
        projected_traces += [{"x": edge[:, 0], "y": edge[:, 1], "mode": "lines", "line": line} for edge in edges]
        direction = edges[0][1, :2] - edges[0][0, :2]
        outward = np.array([direction[1], -direction[0]]) * (1 if direction[0] > 1e-9 else -1)
        outward = outward if abs(direction[0]) > 1e-9 else np.array([-1.0, 0])
        x, y = max((edge[:, :2].mean(axis=0) for edge in edges), key=lambda centre: centre @ outward)
        limits = " to ".join(format_number(limit).replace("-", "−") for limit in ranges[axis_index])
        text = f"{scene[f'{key}axis']['title']['text']}<br>{limits}"
        anchors = {"xanchor": "left" if outward[0] > 0 else "right", "yanchor": "top" if outward[1] < 0 else "middle"}
        annotations.append({"x": x, "y": y, "text": text} | anchors)
    for trace in sorted(traces, key=lambda trace: trace.get("opacity", 1)):  # faded cells lie below opaque ones
        if trace["type"] == "scatter3d":
            points = project_points(np.column_stack([trace[key] for key in "xyz"]))
            order = points[:, 2].argsort()
            marker = trace["marker"] | {"color": np.asarray(trace["marker"]["color"])[order]}
            trace = trace | {"type": "scatter", "x": points[order, 0], "y": points[order, 1], "marker": marker}
        projected_traces.append(trace)
    axes = {"xaxis": {"visible": False}, "yaxis": {"visible": False, "scaleanchor": "x"}}
    return projected_traces, axes | {"annotations": annotations, "showlegend": layout.get("showlegend")}


def _compute_view_basis(camera: Properties) -> np.ndarray:
    """Return the unit vectors that point to the right, upwards and towards the camera."""
    eye, up = (np.array([camera[name][key] for key in "xyz"], float) for name in ("eye", "up"))
    eye -= [camera.get("center", {}).get(key, 0) for key in "xyz"]
    right = np.cross(up, eye)
    basis = np.array([right, np.cross(eye, right), eye])
    if not (lengths := np.linalg.norm(basis, axis=1, keepdims=True)).all():
        raise NichelensError("The camera of the 3D view has no direction. Rotate the view slightly.")
    return basis / lengths
