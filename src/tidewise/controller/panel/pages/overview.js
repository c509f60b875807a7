import { get } from "../api.js";
import { badge, card, empty, h, heading, link, meter, patch, table, tiles } from "../dom.js";
import { finePercent, ms, number, percent, plural } from "../format.js";

const MEANINGS = {
  silent: "No replica is reporting.",
  failing: "Over 1% of requests are late, shed or failed.",
  reduced: "On time, but at tiers that cost over 3% of the value.",
  pinned: "Serving fixed tiers.",
  shadow: "Deciding, but serving its default tiers.",
  healthy: "On time, at about full value.",
  idle: "No requests.",
};

export const state = (name) => h(`span.badge.${name}`, { title: MEANINGS[name] }, name);
export const against = (actual, limit) => h("span", h(actual > limit ? "span.over" : "span", ms(actual)), h("span.note", ` of ${ms(limit)}`));

const sum = (rows, read) => rows.reduce((total, row) => total + (read(row) ?? 0), 0);

function depth(row) {
  const knobs = Object.values(row.knobs).filter((knob) => knob.depth != null);
  const mean = knobs.length ? sum(knobs, (knob) => knob.depth) / knobs.length : null;
  return meter(mean, percent(mean));
}

const COLUMNS = [
  ["Module", (row) => link(row.name, "modules", row.name)],
  ["State", (row) => [state(row.state), row.stale && badge("stale feedback", "idle"), row.rollout && badge(`rollout ${percent(row.rollout)}`, "pinned")]],
  ["#On time", (row) => finePercent(row.on_time)],
  ["#Value kept", (row) => finePercent(row.value)],
  ["Mean tier", depth],
  ["#p99", (row) => against(row.p99_ms, row.target_ms)],
  ["#Price", (row) => number(row.price)],
  ["#Requests/s", (row) => number(row.rate)],
  ["#Cores", (row) => number(row.cores)],
  ["#Replicas", (row) => number(row.replicas)],
  ["#Policy", (row) => link(row.version ? `v${row.version}` : "none", "policies", "module", row.name)],
];

export function overview(element) {
  const [top, list] = [h("div.stack"), h("div")];
  const filter = h("input", { type: "search", placeholder: "Filter by name", "aria-label": "Filter by name", oninput: draw });
  let modules = [];
  element.append(heading("Overview", filter), top, list);

  function draw() {
    filter.hidden = modules.length < 8 && !filter.value;
    if (!modules.length) return patch(top), patch(list, firstSteps());
    const rate = sum(modules, (row) => row.rate);
    const counts = ["silent", "failing", "reduced"].map((name) => [name, modules.filter((row) => row.state === name).length]);
    const degraded = counts.filter(([, count]) => count).map(([name, count]) => `${count} ${name}`);
    patch(
      top,
      tiles(
        ["Modules", number(modules.length), degraded.join(", ") || "none degraded"],
        ["On time", finePercent(rate ? sum(modules, (row) => row.rate * row.on_time) / rate : null), "of all requests"],
        ["Requests a second", number(rate), "over all modules"],
        ["Cores in use", number(sum(modules, (row) => row.cores)), `by ${plural(sum(modules, (row) => row.replicas), "replica")}`],
      ),
    );
    const shown = modules.filter((row) => row.name.toLowerCase().includes(filter.value.toLowerCase()));
    patch(list, card("Modules, the most degraded first", shown.length ? table(COLUMNS, shown) : h("p.note", "No module's name has that in it.")));
  }

  return async () => {
    modules = await get("v1/modules");
    draw();
  };
}

function firstSteps() {
  const url = (location.origin + location.pathname).replace(/\/$/, "");
  return empty(
    "No agent has reported yet",
    h("p", "Give a service this controller's address, and start it with an agent's token in ", h("code", "TIDEWISE_TOKEN"), "."),
    h("pre", `agent = Agent("ranker", target_ms=100, controller="${url}")`),
    h("p", "It shows here within a second. An operator makes tokens under ", link("Access", "access"), "."),
  );
}
