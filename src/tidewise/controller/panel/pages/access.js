import { api, get, path, session } from "../api.js";
import { ask, card, field, h, heading, patch, table, tell } from "../dom.js";
import { when } from "../format.js";

const ROLES = { agent: "reports, and receives its rules", viewer: "reads everything but tokens", operator: "does everything" };

function showSecret(name, token) {
  const secret = h("input", { readonly: true, value: token, onfocus: () => secret.select() });
  tell(`The token of ${name}`, field("Copy it now; it is not shown again", secret));
}

const create = () =>
  ask({
    title: "A new token",
    body: [
      field("Name, which signs its changes", h("input", { name: "name", required: true, maxlength: 200, autocomplete: "off" })),
      field("Role", h("select", { name: "role" }, Object.entries(ROLES).map(([value, rights]) => h("option", { value }, `${value}: ${rights}`)))),
    ],
    verb: "Make it",
    act: async ({ name, role }) => showSecret(name, (await api("POST", path`v1/tokens/${name}`, { body: { role } })).token),
  });

const rotate = ({ name, created, reported }) =>
  ask({
    title: `Rotate the token of ${name}?`,
    body: [
      reported && h("p", "Services report with it. Those that read it from the controller's data folder get the new one at once; give it to any others before the old one ends."),
      field("Minutes for which the old one still works", h("input", { name: "minutes", type: "number", min: 0, value: 60, required: true })),
    ],
    verb: "Rotate",
    act: async ({ minutes }) => {
      const own = name === session.status.name;
      const { token } = await api("POST", path`v1/tokens/${name}/rotate`, { body: { grace_s: 60 * minutes, created } });
      if (own && session.token) session.token = token;
      showSecret(name, token);
    },
  });

const revoke = ({ name }) =>
  ask({
    title: `Revoke the token of ${name}?`,
    body: h("p", "It stops working at once, and so do its older ones."),
    verb: "Revoke",
    danger: true,
    act: () => api("DELETE", path`v1/tokens/${name}`),
  });

const button = (verb, act, row) => h("button", { onclick: () => act(row), "aria-label": `${verb} ${row.name}` }, verb);
const COLUMNS = [
  ["Name", (row) => row.name],
  ["Role", (row) => [row.role, h("span.note", `: ${ROLES[row.role]}`)]],
  ["Made", (row) => when(row.created)],
  ["Expires", (row) => (row.expires ? when(row.expires) : "never")],
  ["Last used by a service", (row) => when(row.reported)],
  ["#", (row) => !row.expires && [button("Rotate", rotate, row), " ", button("Revoke", revoke, row)]],
];

export function access(element) {
  return async () => patch(element, heading("Access", h("button.primary", { onclick: create }, "New token")), card("Tokens", table(COLUMNS, await get("v1/tokens"))));
}
