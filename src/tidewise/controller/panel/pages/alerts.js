import { get } from "../api.js";
import { badge, card, h, heading, link, patch, table } from "../dom.js";
import { span, when } from "../format.js";

const CAUSES = { traffic: "More traffic", cost: "Dearer requests", capacity: "Lost capacity", dependency: "Failing dependency", unknown: "Tiers fell" };
const NAMES = {
  TidewiseRolledBack: "Rolled back",
  TidewiseModuleSilent: "Silent module",
  TidewiseFeedbackStale: "Stale feedback",
  TidewiseStorageFailing: "Storage failing",
};
const COLUMNS = [
  ["Alert", (row) => badge(CAUSES[row.cause] ?? NAMES[row.name] ?? row.name, row.ended ? "idle" : row.severity === "critical" ? "failing" : "reduced")],
  ["Module", (row) => row.module && link(row.module, "modules", row.module)],
  ["What happened", (row) => h("span.prose", row.summary)],
  ["#Began", (row) => when(row.began)],
  ["#For", (row) => span((row.ended ?? Date.now() / 1000) - row.began)],
];
const SHOWN = 200;

export function alerts(element) {
  return async () => {
    const all = await get("v1/alerts");
    const [firing, ended] = [all.filter((row) => !row.ended), all.filter((row) => row.ended).slice(0, SHOWN)];
    const calm = "Nothing is firing. An alert comes when a module's tiers fall faster than its daily tide, and says what that looks like: more traffic, dearer requests, lost capacity or a failing dependency.";
    patch(
      element,
      heading("Alerts"),
      card("Firing", firing.length ? table(COLUMNS, firing) : h("p.note", calm)),
      ended.length > 0 && card("Resolved", table(COLUMNS, ended)),
    );
  };
}
