"""Reports: one HTML file with its charts inline, and no script or link to anywhere."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

import pygal
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pygal.style import Style

from tidewise.contracts.durable import replacing

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#333333", "#56b4e9", "#a0a0a0")

LARGEST, MOST_DECIMALS = 1e15, 8  # past these, a figure has an exponent
LONGEST_LEGEND, LEGEND_ROW = 60, 104  # in characters

Points = Sequence[tuple[float, float | None]]


@dataclass(frozen=True)
class Grid:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    chart: Markup | None = None
    grid: Grid | None = None


class Provenance(NamedTuple):
    """What a report was made from, and what its command warned of."""

    inputs: Sequence[Path | str | None]
    warnings: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        """Without their folders, since reports get passed around."""
        return [each.name if isinstance(each, Path) else each for each in self.inputs if each]


class Figure(str):
    """A number's text that still knows the number, so that a table can write a whole column alike."""

    number: float

    @classmethod
    def of(cls, number: float, text: str) -> Self:
        figure = cls(text)
        figure.number = number
        return figure


def chart(
    lines: Mapping[str, Points],
    x_title: str,
    y_title: str,
    dots: Mapping[str, Sequence[tuple[float, float, str]]] | None = None,
    dashed: str = "",
    height: int = 300,
    **options: Any,
) -> Markup:
    """A line breaks where a point is None. A dot is (x, y, label). `dashed` names a line; `options` are pygal's."""
    style = Style(
        background="transparent",
        plot_background="transparent",
        foreground="#444",
        foreground_strong="#111",
        foreground_subtle="#ccc",
        colors=COLOURS,
        font_family="system-ui, sans-serif",
        label_font_size=12,
        major_label_font_size=12,
        value_label_font_size=12,
        legend_font_size=13,
        title_font_size=13,
        stroke_opacity=1,
        opacity=1,
        value_colors=("#111",) * len(COLOURS),
    )
    names = [*lines, *(dots or ())]
    longest = min(max(map(len, names), default=0), LONGEST_LEGEND)
    columns = min(4, len(names) or 1, LEGEND_ROW // (longest + 4))
    more_rows = max(len(names) - 1, 0) // columns
    defaults = {"width": 960, "max_scale": 8, "min_scale": 3, "include_x_axis": True}
    figure = pygal.XY(
        style=style,
        js=[],
        height=height + 20 * more_rows,
        x_title=x_title,
        y_title=y_title,
        legend_at_bottom=True,
        legend_at_bottom_columns=columns,
        margin_bottom=20 + 16 * bool(more_rows),  # pygal leaves a last, short row no room
        truncate_legend=LONGEST_LEGEND,
        print_labels=True,
        value_formatter=figure_text,
        x_value_formatter=figure_text,
        disable_xml_declaration=True,
        **{**defaults, **options},
    )
    for name, points in lines.items():
        stroke = {"width": 2, "dasharray": "3, 7"} if name == dashed else {"width": 2}
        figure.add(name, list(points), show_dots=False, allow_interruptions=True, stroke_style=stroke)
    for name, marks in (dots or {}).items():
        figure.add(name, [{"value": (x, y), "label": text} for x, y, text in marks], stroke=False, dots_size=5)
    tree = figure.render_tree()
    for parent in list(tree.iter()):
        for script in [child for child in parent if child.tag == "script"]:
            parent.remove(script)
    return Markup(pygal.etree.etree.tostring(tree, encoding="unicode"))


def log_chart(lines: Mapping[str, Points], x_title: str, y_title: str, **options: Any) -> Markup:
    """A logarithmic y axis, on which zero breaks a line. pygal's own would bend the x axis too."""
    logs = {name: [(x, math.log10(y) if y else None) for x, y in line] for name, line in lines.items()}
    powers = [y for line in logs.values() for _, y in line if y is not None] or [0.0]
    decades = range(math.floor(min(powers)), math.floor(max(powers) + 0.999) + 1 + (min(powers) == max(powers)))
    labels = [{"value": power, "label": f"{10.0**power:,g}"} for power in decades]
    span = (0, max(line[-1][0] for line in lines.values()))
    return chart(logs, x_title, y_title, y_labels=labels, include_x_axis=False, xrange=span, **options)


def figure_text(number: float) -> str:
    if 10**-MOST_DECIMALS <= abs(number) < 1e-4:
        return Figure.of(number, f"{number:.{2 - math.floor(math.log10(abs(number)))}f}")
    return Figure.of(number, f"{number:,.0f}" if 999.95 <= abs(number) < LARGEST else f"{number:.4g}")


def aligned(grid: Grid) -> list[tuple[str, ...]]:
    """Its rows, with the same decimals for all the figures of a column."""
    return list(zip(*map(_column, zip(*grid.rows, strict=True)), strict=True))


def _column(cells: Sequence[str]) -> list[str]:
    sizes = [abs(each.number) for each in cells if isinstance(each, Figure) and 0 < abs(each.number) < math.inf]
    if not sizes:
        return list(cells)
    # Four digits of the largest, and two of the smallest unless it is negligible beside that.
    largest, smallest = (math.floor(math.log10(each)) for each in (max(sizes), min(sizes)))
    decimals = 0 if all(each % 1 == 0 for each in sizes) else max(3 - largest, min(1 - smallest, 5 - largest), 0)
    form = ".3e" if decimals > MOST_DECIMALS or max(sizes) >= LARGEST else f",.{decimals}f"
    return [format(each.number, form) if isinstance(each, Figure) else each for each in cells]


def write_report(path: Path, title: str, summary: str, sections: Sequence[Section], source: Provenance) -> None:
    write_page(path, "report.html", title=title, summary=summary, sections=sections, source=source, aligned=aligned)


def write_page(path: Path, template: str, **values: object) -> None:
    """A file's name may hold bytes that are not UTF-8, which show as question marks."""
    templates = Environment(loader=PackageLoader("tidewise.lab", "."), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template(template).render(values, made=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}")
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
