import { get, path } from "../api.js";
import { timeline } from "../charts.js";
import { card, empty, h, heading, link, meter, patch, route, table, tiles } from "../dom.js";
import { finePercent, ms, number, percent } from "../format.js";
import { against } from "./overview.js";
import { KINDS, create } from "./policies.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [200, 78, 64, 18];
const measure = ({ percentile }) => (percentile === "mean" ? "mean" : `p${percentile}`);

export function scenarios(element) {
  const columns = [
    ["Scenario", (row) => link(row.name, "scenarios", row.name)],
    ["#Latency", (row) => [h("span.note", `${measure(row)} `), against(row.latency_ms, row.target_ms)]],
    ["#On time", (row) => finePercent(row.on_time)],
    ["#Requests/s", (row) => number(row.rate)],
    ["#Weight", (row) => number(row.weight)],
    ["#Floor", (row) => percent(row.floor)],
    ["#Modules", (row) => row.modules.length],
  ];
  return async () => {
    const rows = await get("panel/scenarios");
    const none = empty("No scenario yet", h("p", "State one latency target for a chain of modules, and the controller works out a budget for each."), h("pre", KINDS.scenario.example));
    patch(element, heading("Scenarios", create("scenario")), rows.length ? card(null, table(columns, rows)) : none);
  };
}

export function scenario(element, [name], signal) {
  const top = h("div.stack");
  let now;
  const charts = () => [
    {
      title: "Latency",
      note: "at the entry",
      format: ms,
      lines: [
        { label: "p99", read: (point) => point.p99_ms },
        { label: "mean", read: (point) => point.mean_ms, color: "line2" },
        { label: "deadline", read: (point) => point.deadline_ms, color: "line1", dashed: true },
        { label: "target", read: (point) => point.target_ms, color: "soft", dashed: true },
      ],
    },
    { title: "Traffic", note: "requests a second", format: number, lines: [{ label: "all", read: (point) => point.rate }] },
    ...[["Budgets", "budget_ms"], ["Mean latency", "mean_ms"]].map(([title, key]) => ({
      title,
      note: "of each module, with those that it calls",
      format: ms,
      lines: now.modules.slice(0, 8).map((module) => ({ label: module.name, read: (point) => point.modules[module.name]?.[key] })),
    })),
  ];
  const history = timeline(path`v1/scenarios/${name}/history`, charts, signal);
  element.append(top, history.element);
  const columns = [
    ["Module", (row) => link(row.name, "modules", row.name)],
    ["#Budget", (row) => ms(row.budget_ms)],
    ["#p99", (row) => ms(row.p99_ms)],
    ["#Mean", (row) => ms(row.mean_ms)],
    ["#Without its calls", (row) => ms(row.own_ms)],
    ["#Requests/s", (row) => number(row.rate)],
    ["#Value served", (row) => finePercent(row.served)],
    ["Share of the module", (row) => meter(row.share, percent(row.share))],
  ];
  return async () => {
    now = await get(path`panel/scenarios/${name}`);
    const unheard = now.modules.filter((module) => !module.rate).map((module) => module.name);
    patch(
      top,
      heading(name, h("a.button", { href: route("policies", "scenario", name) }, `Policy, version ${now.version}`)),
      tiles(
        [`Latency, ${measure(now)}`, ms(now.latency_ms), `target ${ms(now.target_ms)}`],
        ["On time", finePercent(now.on_time), `${number(now.rate)} requests a second`],
        ["Deadline", ms(now.deadline_ms), "what requests start with"],
        ["Floor", percent(now.floor), now.floor == null ? "as each module's code says" : "of each module's spending"],
      ),
      card(
        `Budget against actual latency (${measure(now)})`,
        now.modules.length ? [graph(now), table(columns, now.modules)] : h("p.note", "Its policy has no calls, so it only sets a target and a share wherever its requests go."),
        unheard.length > 0 && h("p.note", `No request of this scenario is reaching ${unheard.join(", ")}. Budgets are planned once every module has seen some.`),
      ),
    );
    await history.refresh();
  };
}

/** Each module stands one column to the right of its deepest caller. They come callers first. */
function graph({ modules }) {
  const [places, heights] = [new Map(), []];
  for (const { name } of modules) {
    const callers = modules.filter((each) => each.calls.flat().includes(name)).map((each) => places.get(each.name));
    const column = Math.max(0, ...callers.map((caller) => caller.column + 1));
    heights[column] = (heights[column] ?? 0) + 1;
    places.set(name, { column, row: heights[column] - 1 });
  }
  const tallest = Math.max(...heights);
  for (const place of places.values()) {
    place.x = 2 + place.column * (WIDTH + ACROSS);
    place.y = 2 + (place.row + (tallest - heights[place.column]) / 2) * (HEIGHT + DOWN);
  }
  const edge = (caller) => (stage, order) =>
    stage.map((called) => {
      const [from, to] = [places.get(caller.name), places.get(called)];
      const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
      const curve = `M${x1} ${y1}C${x1 + ACROSS / 2} ${y1} ${x2 - ACROSS / 2} ${y2} ${x2} ${y2}m-6 -4l6 4l-6 4`;
      return [h("path", { d: curve }), caller.calls.length > 1 && h("text.soft", { x: x2 - 16, y: y2 - 8 }, order + 1)];
    });
  const node = ({ name, latency_ms, budget_ms }) => {
    const { x, y } = places.get(name);
    const used = latency_ms != null && budget_ms ? latency_ms / budget_ms : 0;
    const bar = { x: x + 12, y: y + 56, height: 8, rx: 4 };
    return h(
      "svg:a",
      { href: route("modules", name), "aria-label": `${name}: ${ms(latency_ms)} of a budget of ${ms(budget_ms)}` },
      h("rect.node", { x, y, width: WIDTH, height: HEIGHT, rx: 8 }),
      h("text.name", { x: x + 12, y: y + 23 }, name.length > 22 ? `${name.slice(0, 21)}…` : name),
      h("text.soft", { x: x + 12, y: y + 44 }, `${ms(latency_ms)} of ${ms(budget_ms)}`, used > 1 && ", over"),
      h("rect.track", { ...bar, width: WIDTH - 24 }),
      h(used > 1 ? "rect.used.over" : "rect.used", { ...bar, width: (WIDTH - 24) * Math.min(used, 1) }),
    );
  };
  const size = { width: heights.length * (WIDTH + ACROSS) - ACROSS + 4, height: tallest * (HEIGHT + DOWN) - DOWN + 4 };
  return h("div.scroll", h("svg.graph", size, h("g", modules.map((caller) => caller.calls.map(edge(caller)))), modules.map(node)));
}
