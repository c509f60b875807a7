import { get, session } from "../api.js";
import { ask, card, field, h, heading, link, patch, route, table } from "../dom.js";

export const KINDS = {
  module: {
    path: "policies",
    title: "Modules",
    none: "No module has a policy, so each does as its code says.",
    example: `target_ms = 100
# priced, grouped, uniform, pinned or shadow
strategy = "priced"
keep = 0.97  # of the value, for the least compute
max_cpu = 0.8  # cores per replica
holdout = { share = 0.05 }

[knobs.depth]
min = 50
max = 400
safe = 100  # when everything is pinned

[[schedules]]
days = ["sat", "sun"]
start = "18:00"
end = "23:00"
timezone = "Europe/Paris"
target_ms = 120`,
  },
  scenario: {
    path: "scenarios",
    title: "Scenarios",
    none: "A scenario holds one latency target across a chain of modules. There is none yet.",
    example: `target_ms = 150
percentile = 99  # or "mean"
weight = 2
floor = 0.3  # of each shared module

[calls]
# in order; an inner list is in parallel
gateway = [["recall", "ads"], "ranker"]`,
  },
  unit: {
    path: "units",
    title: "Control units",
    none: "A control unit is a labelled set of replicas, such as a zone, with settings of its own. There is none yet.",
    example: `# replicas take theirs from TIDEWISE_LABELS
labels = { zone = "a" }
modules = ["ranker"]  # else all
strategy = "uniform"

[knobs.depth]
max = 200`,
  },
};

export function create(kind) {
  const open = () =>
    ask({
      title: `A new ${kind} policy`,
      body: field(`The ${kind}'s name`, h("input", { name: "name", required: true, maxlength: 200, autocomplete: "off" })),
      verb: "Open the editor",
      act: ({ name }) => (location.hash = route("policies", kind, name)),
    });
  return session.operator && h("button", { onclick: open }, `New ${kind} policy`);
}

const brief = (policy) => JSON.stringify(policy, null, 1).replace(/\s*\n\s*/g, " ").replaceAll('"', "").slice(1, -1).trim();

export function policies(element) {
  return async () => {
    const lists = await Promise.all(Object.values(KINDS).map((kind) => get(`v1/${kind.path}`)));
    const section = ([kind, { title, none }], place) => {
      const columns = [
        ["Name", (row) => link(row.name, "policies", kind, row.name)],
        ["Settings", (row) => h("code.clip", brief(row.policy))],
        ["#Version", (row) => row.version],
      ];
      return card(null, h("div.heading", h("h2", title), create(kind)), lists[place].length ? table(columns, lists[place]) : h("p.note", none));
    };
    patch(element, heading("Policies"), Object.entries(KINDS).map(section));
  };
}
