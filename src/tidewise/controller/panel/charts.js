// A set of charts over one range of history, live or past, with changes of policy marked.

import { get } from "./api.js";
import { h, link, patch, table } from "./dom.js";
import { span, when } from "./format.js";

const RANGES = [60, 300, 900, 3600, 10800, 86400, 7 * 86400, 30 * 86400];
const HEIGHT = 170;
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** `describe(points)` gives the charts: {title, note, format, top, log, lines: [{label, read(point), color, dashed}]}. */
export function timeline(where, describe, signal) {
  const [controls, grid, changes] = [h("div.heading"), h("div.charts"), h("div")];
  const charts = new Map();
  let seconds = Number(sessionStorage.getItem("range") ?? 300);
  let end = null;
  let due = 0;

  function show(length, until = null) {
    [seconds, end, due] = [length, until, 0];
    if (until === null) sessionStorage.setItem("range", length);
    dispatchEvent(new Event("changed"));
  }

  async function refresh() {
    if (performance.now() < due) return;
    const asked = [seconds, end].join();
    const history = await get(where, { seconds, end });
    if (asked !== [seconds, end].join()) return;
    due = end ? Infinity : performance.now() + Math.min(history.step_s * 300, 10_000);
    const button = (length) =>
      h("button", { "aria-pressed": String(!end && length === seconds), onclick: () => show(length) }, span(length));
    patch(
      controls,
      h("h2", "History"),
      h("span.note", end ? `${when(history.start)} to ${when(end)}` : `Live, a point every ${span(history.step_s)}. Drag to zoom.`),
      h("div.segments", { role: "group", "aria-label": "Range" }, RANGES.map(button)),
    );
    const rows = withGaps(history);
    const wanted = new Map(describe(history.points).map((chart) => [chart.title, chart]));
    for (const [title, chart] of charts) if (!wanted.has(title)) chart.remove(), charts.delete(title);
    for (const [title, spec] of wanted) {
      if (!charts.has(title)) charts.set(title, new Chart(grid, show));
      charts.get(title).draw(spec, rows, history);
    }
    patch(changes, history.changes.length > 0 && h("section.card", h("h2", "Changes in this range"), changeTable(history.changes)));
  }

  follow(charts, signal);
  return { element: h("div.stack", controls, grid, changes), refresh };
}

/** Charts of the last minutes, each with a key and points of its own, a second apart. */
export function recentCharts(signal) {
  const [element, charts] = [h("div.charts"), new Map()];
  function draw(specs, format, start, end) {
    for (const [key, chart] of charts) if (!specs.some((spec) => spec.key === key)) chart.remove(), charts.delete(key);
    for (const { key } of specs) if (!charts.has(key)) charts.set(key, new Chart(element, () => {}));
    const history = { start, end, step_s: 2, changes: [] };
    for (const spec of specs) charts.get(spec.key).draw({ ...spec, format }, withGaps({ ...history, points: spec.points }), history);
  }
  follow(charts, signal);
  return { element, draw };
}

function follow(charts, signal) {
  const redraw = () => charts.forEach((chart) => chart.rebuild());
  addEventListener("theme", redraw, { signal });
  addEventListener("resize", redraw, { signal });
  signal.addEventListener("abort", () => charts.forEach((chart) => chart.remove()));
}

function changeTable(changes) {
  const what = ({ kind, name, version }) => (kind === "pin" ? "The pin" : link(`${kind} ${name}, version ${version}`, "policies", kind, name));
  return table([["When", (row) => when(row.time)], ["What", what], ["By", (row) => row.author], ["Reason", (row) => row.reason]], changes);
}

/** A line must break where nothing was heard, and not bridge it. */
function withGaps({ points, step_s }) {
  return points.flatMap((point, place) =>
    place && point.time - points[place - 1].time > 2 * step_s ? [{ time: point.time - step_s, gap: true }, point] : [point],
  );
}

class Chart {
  constructor(grid, zoom) {
    this.zoom = zoom;
    this.figure = h("figure.card", (this.caption = h("figcaption")), (this.box = h("div.plot")), (this.legend = h("ul.legend")));
    grid.append(this.figure);
  }

  draw(spec, rows, history) {
    const labels = JSON.stringify(spec.lines.map((line) => line.label));
    const columns = spec.lines.map((line) => rows.map((row) => (row.gap ? null : (line.read(row) ?? null))));
    const drawn = spec.log ? columns.map((column) => column.map((value) => value || null)) : columns;
    // A young module's line fills the chart, and is not a sliver at the right of an empty one.
    const start = Math.max(history.start, Math.min(rows[0]?.time ?? 0, history.end - 30 * history.step_s));
    Object.assign(this, { spec, history, columns, start, data: [rows.map((row) => row.time), ...drawn] });
    patch(this.caption, h("h3", spec.title), h("span.note", rows.length ? spec.note : "nothing was heard in this range"));
    if (labels === this.labels && this.plot.width === this.box.clientWidth) this.plot.setData(this.data);
    else this.rebuild();
    this.labels = labels;
    this.read();
  }

  rebuild() {
    this.plot?.destroy();
    const axis = { stroke: color("soft"), font: "11px system-ui", grid: { stroke: color("faint"), width: 1 }, ticks: { show: false } };
    const line = (each, place) => ({
      stroke: color(this.tone(place)),
      width: each.dashed ? 1.25 : 1.75,
      dash: each.dashed ? [5, 4] : undefined,
      points: { show: (plot) => plot.data[0].length < 12, size: 4 },
    });
    const options = {
      width: this.box.clientWidth,
      height: HEIGHT,
      padding: [14, 18, 0, 0],
      legend: { show: false },
      cursor: { y: false, sync: { key: "history" }, drag: { setScale: false } },
      scales: {
        x: { range: () => [this.start, this.history.end] },
        y: this.spec.log ? { distr: 3, range: decades } : { range: (_, low, high) => [0, this.spec.top ?? (1.1 * high || 1)] },
      },
      axes: [
        { ...axis, size: 28, space: 80, values: (_, ticks, __, ___, step) => ticks.map((tick) => tickLabel(tick, step)) },
        { ...axis, size: 62, space: 32, values: (_, ticks) => ticks.map(this.spec.format), ...(this.spec.log && { splits: powers, filter: (_, ticks) => ticks }) },
      ],
      series: [{}, ...this.spec.lines.map(line)],
      hooks: { draw: [(plot) => this.mark(plot)], setCursor: [() => this.read()], setSelect: [(plot) => this.select(plot)] },
    };
    this.plot = new uPlot(options, this.data, this.box);
  }

  tone(place) {
    return this.spec.lines[place].color ?? `line${place % 8}`;
  }

  /** The legend has the values under the cursor, or else the latest. */
  read() {
    const pointed = this.plot?.cursor.left >= 0 ? this.plot.cursor.idx : null;
    const at = pointed ?? this.data[0].length - 1;
    const entry = (line, place) =>
      h("li", h(line.dashed ? "i.dashed" : "i", { "--tone": `var(--${this.tone(place)})` }), line.label, h("b", this.spec.format(this.columns[place][at])));
    patch(this.legend, this.spec.lines.map(entry), h("li.note", at >= 0 && `at ${when(this.data[0][at])}`));
  }

  mark(plot) {
    const [{ ctx, bbox }, scale] = [plot, devicePixelRatio];
    let labelled = Infinity;
    ctx.save();
    Object.assign(ctx, { strokeStyle: color("mark"), fillStyle: color("mark"), lineWidth: scale, textAlign: "center", textBaseline: "bottom" });
    ctx.font = `${10 * scale}px system-ui`;
    ctx.setLineDash([2 * scale, 3 * scale]);
    for (const change of this.history.changes) {
      const x = Math.round(plot.valToPos(change.time, "x", true));
      if (x >= bbox.left) ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
      if (x < bbox.left || labelled - x < 26 * scale) continue;
      ctx.fillText(change.kind === "pin" ? "pin" : `v${change.version}`, (labelled = x), bbox.top - scale);
    }
    ctx.restore();
  }

  select(plot) {
    const { left, width } = plot.select;
    const [start, end] = [left, left + width].map((position) => plot.posToVal(position, "x"));
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width > 5) this.zoom(Math.max(end - start, 10), end);
  }

  remove() {
    this.plot?.destroy();
    this.figure.remove();
  }
}

function decades(_, low, high) {
  const top = high > 0 ? Math.floor(Math.log10(high)) + 1 : 0;
  return [10 ** Math.max(Math.min(low > 0 ? Math.floor(Math.log10(low)) : 0, top - 2), top - 5), 10 ** top];
}

const powers = (_, __, low, high) => Array.from({ length: Math.round(Math.log10(high / low)) + 1 }, (_, place) => low * 10 ** place);

function tickLabel(seconds, step) {
  const date = new Date(1000 * seconds);
  if (step >= 86400) return date.toLocaleDateString(undefined, { month: "short", day: "numeric" });
  const parts = { weekday: step >= 6 * 3600 ? "short" : undefined, second: step < 60 ? "2-digit" : undefined };
  return date.toLocaleTimeString(undefined, { hour: "2-digit", minute: "2-digit", hourCycle: "h23", ...parts });
}
