// The frame of every page: signing in, finding the page, refreshing it, and saying when it is out of date.

import { api, get, session } from "./api.js";
import { ask, badge, closeQuestions, empty, field, h, link, patch, reasonField, route } from "./dom.js";
import { sentence, when } from "./format.js";
import { ignoreRepeats } from "./repeats.js";
import { access } from "./pages/access.js";
import { alerts } from "./pages/alerts.js";
import { editor } from "./pages/editor.js";
import { fleet } from "./pages/fleet.js";
import { module } from "./pages/module.js";
import { overview } from "./pages/overview.js";
import { policies } from "./pages/policies.js";
import { scenario, scenarios } from "./pages/scenarios.js";

// A page is (element, names from the address, signal of leaving) => a function that refreshes it.
const SECTIONS = {
  modules: { title: "Overview", list: overview, one: module },
  scenarios: { title: "Scenarios", list: scenarios, one: scenario },
  policies: { title: "Policies", list: policies, one: editor },
  fleet: { title: "Fleet", list: fleet },
  alerts: { title: "Alerts", list: alerts },
  access: { title: "Access", list: access, operators: true },
};
const REFRESH_MS = 1000;

const [main, nav, tools, banners] = ["main", "nav", "#tools", "#banners"].map((each) => document.querySelector(each));
const dark = matchMedia("(prefers-color-scheme: dark)");
let visit = null;

function open() {
  visit?.leaving.abort();
  closeQuestions();
  if (location.hash.startsWith("#token=")) {
    session.token = decoded(location.hash.slice("#token=".length));
    session.status = null;
    history.replaceState(null, "", "#/"); // out of the address bar and the history
  }
  if (!session.token) return signIn();
  const [first, ...names] = location.hash.slice(2).split("/").map(decoded);
  const section = Object.hasOwn(SECTIONS, first) ? SECTIONS[first] : SECTIONS.modules;
  const [element, missing] = [h("div.stack"), h("div")];
  main.replaceChildren(missing, element);
  if (visit) main.focus({ preventScroll: true }), scrollTo(0, 0);
  document.title = `${names.at(-1) ?? section.title} · Tidewise`;
  visit = { section, element, missing, names, leaving: new AbortController(), fresh: visit?.fresh };
  refresh(visit);
}

async function refresh(mine) {
  if (!mine || mine.leaving.signal.aborted) return;
  if (mine.busy) return void (mine.again = true);
  clearTimeout(mine.timer);
  [mine.busy, mine.again] = [true, false];
  let failure = null;
  const token = session.token;
  try {
    const status = await get("panel/status");
    if (mine.leaving.signal.aborted) return;
    session.status = status;
    session.claimDrafts(`${status.role} ${status.name}`);
    const page = (mine.names.length && mine.section.one) || mine.section.list;
    mine.page ??= page(mine.element, mine.names, mine.leaving.signal);
    await mine.page();
    mine.fresh = Date.now() / 1000;
  } catch (error) {
    if (error.status === undefined) reportError(error);
    failure = error;
  }
  mine.busy = false;
  if (mine.leaving.signal.aborted) return;
  if (failure?.status === 401 && token !== session.token) return refresh(mine); // it has just been rotated
  if (failure?.status === 401) return signIn("That token is wrong or has expired.");
  if (failure?.status === 403 && !session.status) return signIn("That is an agent's token. Use a viewer's or an operator's.");
  const absent = (mine.element.hidden = [403, 404, 422].includes(failure?.status));
  patch(mine.missing, absent && empty("Nothing here", h("p", sentence(failure.message) + "."), link("Back to the overview")));
  drawFrame(mine, absent ? null : failure);
  mine.timer = setTimeout(() => document.hidden || refresh(mine), mine.again ? 0 : REFRESH_MS);
}

function drawFrame({ section, fresh }, failure) {
  const { pin, firing, troubles = [], name, role, feedback } = session.status ?? {};
  const entry = ([key, each]) =>
    h("a", { href: route(key), "aria-current": each === section && "page" }, each.title, key === "alerts" && firing > 0 && badge(firing, "failing"));
  patch(nav, Object.entries(SECTIONS).filter(([, each]) => session.operator || !each.operators).map(entry));
  patch(
    tools,
    h(failure ? "span.pulse.lost" : "span.pulse", { title: `Feedback from ${feedback}` }, failure ? "Not live" : "Live"),
    session.operator && h(pin ? "button" : "button.caution", { onclick: () => setPin(!pin) }, pin ? "Release the pin" : "Pin to safe tiers"),
    h("button.quiet", { onclick: switchTheme }, isDark() ? "Light" : "Dark"),
    h("button.quiet", { onclick: signOut, title: name && `Signed in as ${name}, ${role}` }, "Sign out"),
  );
  const since = fresh ? ` What you see is from ${when(fresh)}.` : "";
  patch(
    banners,
    failure && h("p.banner.failing", `${sentence(failure.message)}.${since} Agents keep their last policy and their own feedback.`),
    pin && h("p.banner.reduced", `Everything is pinned to safe tiers, by ${pin.author} at ${when(pin.time)}`, pin.reason ? `: ${pin.reason}` : "."),
    troubles.map((trouble) => h("p.banner.reduced", trouble)),
  );
  main.classList.toggle("outdated", Boolean(failure));
}

function setPin(pinned) {
  const effect = pinned
    ? "Every knob of every module will serve its safe tier: the one that its policy names, or else its lowest. Rollouts and holdouts pause."
    : "Every module will follow its policies again.";
  ask({
    title: pinned ? "Pin everything to safe tiers?" : "Release the pin?",
    body: [h("p", effect), reasonField()],
    verb: pinned ? "Pin everything" : "Release",
    danger: pinned,
    act: (query) => api("PUT", "v1/pin", { body: { pinned }, query }),
  });
}

function signOut() {
  session.claimDrafts(null);
  signIn();
}

function signIn(problem) {
  visit?.leaving.abort();
  closeQuestions();
  session.token = session.status = null;
  [nav, tools, banners].forEach((part) => part.replaceChildren());
  main.classList.remove("outdated");
  const input = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    session.token = input.value.trim();
    open();
  };
  const hint = ["The first is ", h("code", "TIDEWISE_TOKEN"), ", or is in the file ", h("code", "token"), " in the controller's data folder."];
  main.replaceChildren(
    h("form.card.narrow", { onsubmit }, h("h1", "Sign in"), field("Token", input), h("p.note", hint), h("p.error", { role: "alert" }, problem), h("button.primary", "Sign in")),
  );
  input.focus();
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

const isDark = () => (localStorage.getItem("theme") ?? (dark.matches ? "dark" : "light")) === "dark";

function switchTheme() {
  localStorage.setItem("theme", isDark() ? "light" : "dark");
  applyTheme();
  refresh(visit);
}

function applyTheme() {
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
  dispatchEvent(new Event("theme"));
}

document.querySelector("#skip").onclick = () => main.focus();
dark.addEventListener("change", applyTheme);
addEventListener("hashchange", open);
addEventListener("changed", () => refresh(visit));
document.addEventListener("visibilitychange", () => refresh(visit));
ignoreRepeats();
applyTheme();
open();
