"""A model's graph as a picture, by Graphviz."""

from collections.abc import Mapping
from typing import Any

from ..core.inventory import Frame

_STYLES = {
    "sample": {},
    "observed": {"style": "filled", "fillcolor": "gray85"},
    "deterministic": {"style": "dashed"},
    "factor": {"shape": "box", "style": "filled", "fillcolor": "gray85"},
}


def digraph(
    sites: Mapping[str, Any],
    parents: Mapping[str, set[str]],
    frames: Mapping[str, tuple[Frame, ...]],
) -> Any:
    """Returns a `graphviz.Digraph` of the sites, with a box for each of their loops and maps."""
    try:
        import graphviz
    except ImportError as error:
        raise ImportError(
            "Drawing a graph needs the Graphviz program and the Python package graphviz, which is "
            "in probprim's extra `plot`."
        ) from error

    def text(name: str) -> str:
        """Escapes a name, in which Graphviz would read backslashes, entities and `<` as markup."""
        printable = "".join(x if x.isprintable() else repr(x)[1:-1] for x in name)
        return graphviz.escape(printable.replace("&", "&amp;"))

    ids = {name: f"site{i}" for i, name in enumerate(sites)}

    def fill(box: Any, path: tuple[Frame, ...], number: str) -> None:
        """Adds the sites whose frames are `path` to `box`, and a box for each deeper frame."""
        inside = [name for name in sites if frames.get(name, ())[: len(path)] == path]
        for name in (name for name in inside if frames.get(name, ()) == path):
            kind = "observed" if sites[name].observed else sites[name].kind
            box.node(ids[name], text(name), **_STYLES[kind])
        deeper = (x for name in inside for x in frames.get(name, ())[len(path) :][:1])
        for i, frame in enumerate(dict.fromkeys(deeper)):
            with box.subgraph(name=f"cluster{number}_{i}") as plate:
                title = frame.name if frame.kind == "plate" else frame.kind
                plate.attr(
                    label=text(f"{title} ({frame.size:,})"),
                    labeljust="r",
                    labelloc="b",
                    style="rounded",
                )
                fill(plate, (*path, frame), f"{number}_{i}")

    font = {"fontname": "Helvetica", "fontsize": "12"}
    picture = graphviz.Digraph("model", graph_attr=font, node_attr=font)
    fill(picture, (), "")
    picture.edges(
        (ids[parent], ids[name]) for name in sites for parent in sites if parent in parents[name]
    )
    return picture
