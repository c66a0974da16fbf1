"""The action that describes the cell and the transcript under the pointer."""

from collections import Counter
from contextlib import suppress

from nichelens.dashboard.access.accounts import User
from nichelens.dashboard.components.zoom import ZOOM_PREFIX
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.maps.layers import TranscriptLayer
from nichelens.dashboard.maps.rasterization import POINTER_RADIUS_PX
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.transcript_raster import find_transcript_at
from nichelens.dashboard.shell.actions import PointerPosition, find_cell_at_pointer, get_map_spec
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.memory_cache import MemoryCache
from nichelens.data.store.filesystem import is_directory

MAX_CACHED_CELLS = 20_000_000  # a map references a few values of each of its cells
MAX_CACHED_MAPS = 40

_MAP_CACHE = MemoryCache[MapSpec](
    MAX_CACHED_CELLS, lambda spec: max(len(spec.facets.positions), MAX_CACHED_CELLS // MAX_CACHED_MAPS)
)
_RENDER_COUNTS = Counter[str]()


def invalidate_hovered_maps(user: User) -> None:
    """Call this when a page has been rendered for `user`, because only then can the user's maps change."""
    _RENDER_COUNTS[user.name] += 1


@register_action("hover", changes_library=False)
def describe_hovered_cell(context: RequestContext, pointer: PointerPosition) -> ActionResponse:
    """Respond with label-value pairs for what is under the pointer, or with no data if there is nothing."""
    spec = _get_hovered_map(context, pointer["name"])
    cell_index = find_cell_at_pointer(spec, pointer)
    entries = [] if cell_index is None else _describe_cell(spec, cell_index)
    with suppress(NichelensError):  # the map itself reports a damaged store
        entries += _describe_transcript(spec, pointer)
    return ActionResponse(data=entries or None)


def _get_hovered_map(context: RequestContext, name: str) -> MapSpec:
    """Render the tab only for the first hover after the page was rendered. A pan changes the URL, but no answer."""
    user, url_state = context.user, context.url_state
    url = str(url_state.with_changes({name: None for name in url_state.query if name.startswith(ZOOM_PREFIX)}))
    key = context.library.directory, user, _RENDER_COUNTS[user.name], url, context.screen, name
    spec = _MAP_CACHE.get_or_create(key, lambda: get_map_spec(context, name))
    is_deleted = spec.dataset is not None and not is_directory(spec.dataset.directory)
    return get_map_spec(context.derive_context(), name) if is_deleted else spec


def _describe_cell(spec: MapSpec, cell_index: int) -> list[tuple[str, str]]:
    values = {spec.encoding.title: spec.encoding.format_value(cell_index)} if spec.encoding else {}
    if (dataset := spec.dataset) is None:
        return list(values.items())
    for column_name in filter(None, (dataset.label_column, dataset.roles.section, dataset.roles.condition)):
        groups = dataset.get_column(column_name).groups
        code = groups.codes[cell_index]
        values.setdefault(column_name, groups.names[code] if code >= 0 else "none")
    return [*values.items(), ("cell", dataset.cell_ids[cell_index])]


def _describe_transcript(spec: MapSpec, pointer: PointerPosition) -> list[tuple[str, str]]:
    layer = next((layer for layer in spec.layers if isinstance(layer, TranscriptLayer)), None)
    x, y, units_per_px = pointer["x"], pointer["y"], pointer["max_distance"] / POINTER_RADIUS_PX
    has_valid_position = x < x + units_per_px < float("inf") and y < y + units_per_px
    if layer is None or spec.dataset is None or not has_valid_position:
        return []
    if (hit := find_transcript_at(spec.grid, layer, x, y, units_per_px)) is None:
        return []
    entries = [("transcript", str(spec.dataset.gene_display_names[hit.gene_index]))]
    return entries if hit.probability is None else [*entries, ("own-cell probability", f"{hit.probability:.2f}")]
