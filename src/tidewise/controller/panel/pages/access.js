import { api, get, path } from "../api.js";
import { ask, card, field, h, heading, patch, table } from "../dom.js";
import { when } from "../format.js";

const ROLES = { agent: "reports, and receives its rules", viewer: "reads everything but tokens", operator: "does everything" };

async function issue(name, body) {
  const { token } = await api("POST", path`v1/tokens/${name}`, { body });
  const secret = h("input", { readonly: true, value: token, onfocus: () => secret.select() });
  setTimeout(() => ask({ title: `The token of ${name}`, body: [field("Copy it now; it is not shown again", secret)], verb: "Done" }));
}

const create = () =>
  ask({
    title: "A new token",
    body: [
      field("Name, which signs its changes", h("input", { name: "name", required: true, maxlength: 200, autocomplete: "off" })),
      field("Role", h("select", { name: "role" }, Object.entries(ROLES).map(([value, rights]) => h("option", { value }, `${value}: ${rights}`)))),
    ],
    verb: "Make it",
    act: async ({ name, role }) => {
      if ((await get("v1/tokens")).some((token) => token.name === name)) throw new Error("That name has a token; rotate it instead.");
      await issue(name, { role });
    },
  });

const rotate = ({ name, role }) =>
  ask({
    title: `Rotate the token of ${name}?`,
    body: field("Minutes for which the old one still works", h("input", { name: "minutes", type: "number", min: 0, value: 60, required: true })),
    verb: "Rotate",
    act: ({ minutes }) => issue(name, { role, grace_s: 60 * minutes }),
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
  ["#", (row) => !row.expires && [button("Rotate", rotate, row), " ", button("Revoke", revoke, row)]],
];

export function access(element) {
  return async () => patch(element, heading("Access", h("button.primary", { onclick: create }, "New token")), card("Tokens", table(COLUMNS, await get("v1/tokens"))));
}
