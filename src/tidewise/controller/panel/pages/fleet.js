// Batch work: the pools and jobs of each fleet, and the commands that run under a harvest of their own.

import { get } from "../api.js";
import { recentCharts } from "../charts.js";
import { badge, card, empty, h, heading, link, meter, patch, table, tiles } from "../dom.js";
import { number, percent, sentence, span, when } from "../format.js";

const KINDS = ["dedicated", "tidal", "preemptible", "idle"];
const TONES = { running: "healthy", leaving: "reduced", failed: "failing", done: "pinned" };
const STANCES = { run: ["running", "healthy"], throttle: ["throttled", "reduced"], pause: ["paused", "reduced"], migrate: ["leaving", "failing"], evict: ["evicted", "failing"] };

const sum = (rows, key) => rows.reduce((total, row) => total + row[key], 0);
const ratio = (part, whole) => (whole ? part / whole : null);

function stance(row) {
  if (row.status != null) return row.status ? badge(`ended with ${row.status}`, "failing") : badge("done", "pinned");
  return row.silent ? badge("silent", "idle") : badge(...STANCES[row.stance]);
}

const HARVESTS = [
  ["Command", (row) => row.command],
  ["State", stance],
  ["Why", (row) => h("span.prose", row.status == null && !row.silent && sentence(row.reason))],
  ["Beside", (row) => row.module && link(row.module, "modules", row.module)],
  ["Process", (row) => row.source],
  ["#Cores", (row) => number(row.status == null && !row.silent ? row.cores : null)],
  ["#CPU time", (row) => span(row.cpu_s)],
];
const POOLS = [
  ["Pool", (row) => row.name],
  ["Kind", (row) => row.kind],
  ["Place", (row) => row.place],
  ["#Price", (row) => number(row.price)],
  ["#Nodes", (row) => number(row.nodes)],
  ["Cores held", (row) => meter(ratio(row.held, row.cores), `${number(row.held)} of ${number(row.cores)}`)],
  ["#Expected life", (row) => (row.kind === "preemptible" ? span(row.life_s) : "–")],
];
const late = (row) => row.deadline && (row.ended ?? Date.now() / 1000) > row.deadline;
const JOBS = [
  ["Job", (row) => h("span", { title: row.name }, `${row.id} ${row.name.length > 32 ? `${row.name.slice(0, 31)}…` : row.name}`)],
  ["State", (row) => badge(row.state, TONES[row.state] ?? "idle")],
  ["Where, or why", (row) => h("span.prose", sentence(row.reason) || row.nodes.join(", "))],
  ["Done", (row) => meter(row.done, percent(row.done))],
  ["#Deadline", (row) => h(late(row) ? "span.over" : "span", when(row.deadline))],
  ["#Cost", (row) => h("span", { title: "Of its useful time on dedicated capacity" }, percent(ratio(row.cost, row.dedicated_cost)))],
  ["#Useful", (row) => percent(row.useful)],
  ["#Recoveries", ({ recoveries }) => h("span", { title: "Hot migrations, task restarts, job restarts" }, [recoveries.migration, recoveries.task, recoveries.job].join(" / "))],
  ["#CO₂", (row) => `${number(1000 * row.carbon_kg)} g`],
];

const harvestChart = (row) => ({
  key: row.source,
  points: row.points,
  title: `Harvest: ${row.command}`,
  note: "cores that it used",
  lines: [{ label: "cores", color: "line2", read: (point) => point.harvest }],
});

const fleetChart = (each) => ({
  key: each.source,
  points: each.points,
  title: "Cores held by jobs",
  note: each.source,
  lines: KINDS.filter((kind) => each.pools.some((pool) => pool.kind === kind)).map((label) => ({ label, read: (point) => point[label] })),
});

function fleetCards(each) {
  const kwh = sum(each.jobs, "kwh");
  return [
    each.silent && h("p.banner.reduced", `The scheduler at ${each.source} was last heard at ${when(each.heard)}. It stops when it has no jobs.`),
    !each.silent && each.troubles.map((trouble) => h("p.banner.reduced", `${sentence(trouble)}.`)),
    tiles(
      ["Jobs running", number(each.running), `${number(each.waiting)} waiting`],
      ["Cores held", number(sum(each.pools, "held")), `of ${number(sum(each.pools, "cores"))} on offer`],
      ["Cost", percent(ratio(sum(each.jobs, "cost"), sum(each.jobs, "dedicated_cost"))), "of dedicated, for the jobs below"],
      ["Energy, estimated", kwh < 1 ? `${number(1000 * kwh)} Wh` : `${number(kwh)} kWh`, `${number(1000 * sum(each.jobs, "carbon_kg"))} g of CO₂`],
    ),
    card(`Pools of ${each.source}`, table(POOLS, each.pools)),
    card("Jobs", each.jobs.length ? table(JOBS, each.jobs) : h("p.note", "None has been submitted.")),
  ];
}

/** The harvests beside one module, or else all batch work. `refresh` says whether there is any. */
export function batchWork(signal, module) {
  const [top, bottom, charts] = [h("div.stack"), h("div.stack"), recentCharts(signal)];
  const element = h("div.stack", { hidden: true }, top, charts.element, bottom);
  async function refresh() {
    const { fleets, harvests, start, end } = await get("panel/fleet", { module });
    element.hidden = !fleets.length && !harvests.length;
    [top.hidden, bottom.hidden] = [!harvests.length, !fleets.length];
    patch(top, harvests.length > 0 && card(module ? "Batch work on its idle cores" : "Harvests", table(HARVESTS, harvests)));
    patch(bottom, fleets.map(fleetCards));
    charts.draw([...harvests.map(harvestChart), ...fleets.map(fleetChart)].filter((chart) => chart.points.length), number, start, end);
    return !element.hidden;
  }
  return { element, refresh };
}

export function fleet(element, _, signal) {
  const [work, none] = [batchWork(signal), h("div")];
  element.append(heading("Fleet"), work.element, none);
  return async () => patch(none, !(await work.refresh()) && firstSteps());
}

function firstSteps() {
  const url = (location.origin + location.pathname).replace(/\/$/, "");
  return empty(
    "No batch work has reported yet",
    h("p", "Give a job this controller's address, and an agent's token in ", h("code", "TIDEWISE_TOKEN"), "."),
    h("pre", `export TIDEWISE_CONTROLLER=${url}\ntidewise fleet submit -- COMMAND\ntidewise harvest --protect PID -- COMMAND`),
  );
}
