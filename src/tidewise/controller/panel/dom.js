// Building pages. Text only ever becomes a text node, so no name or reason can become markup.

const SVG = new Set(["svg", "g", "path", "rect", "text", "line", "title", "svg:a"]);

/** h("td.number", {title: "..."}, children...). Handlers go in as `onclick`, and CSS variables as `--name`. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", ""))
    : document.createElement(tag);
  const given = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [key, value] of Object.entries(given)) {
    if (key.startsWith("on")) element[key] = value;
    else if (key.startsWith("--")) element.style.setProperty(key, value);
    else if (value != null && value !== false) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...rest.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  return element;
}

/** Bring `parent` up to date in place, so that focus, selection and scrolling outlive a refresh. */
export function patch(parent, ...children) {
  const href = parent.contains(document.activeElement) && document.activeElement.getAttribute("href");
  morphChildren(parent, h("div", ...children));
  if (href && document.activeElement.getAttribute("href") !== href) {
    [...parent.querySelectorAll("a")].find((link) => link.getAttribute("href") === href)?.focus(); // its row moved
  }
}

function morphChildren(old, fresh) {
  const wanted = [...fresh.childNodes];
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
  wanted.forEach((node, place) => (place < old.childNodes.length ? morph(old.childNodes[place], node) : old.append(node)));
}

function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) return void (old.data === fresh.data || (old.data = fresh.data));
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText; // the content policy forbids the attribute
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  morphChildren(old, fresh);
}

export const route = (...parts) => "#/" + parts.map(encodeURIComponent).join("/");
export const link = (text, ...parts) => h("a", { href: route(...parts) }, text);
export const badge = (text, tone = text) => h(`span.badge.${tone}`, text);
export const card = (title, ...children) => h("section.card", title && h("h2", title), children);
export const empty = (title, ...children) => h("div.empty", h("h2", title), children);
export const field = (label, input) => h("label.field", h("span", label), input);
export const heading = (title, ...tools) => h("div.heading", h("h1", title), tools);

export function tiles(...entries) {
  const tile = ([label, value, note]) => h("div", h("dt", label), h("dd", value), note && h("dd.note", note));
  return h("dl.tiles", entries.map(tile));
}

export function meter(share, text) {
  return h("span.meter", share != null && h("span.track", h("span", { "--share": Math.min(share, 1) })), h("span", text));
}

/** Columns are [heading, row => cell]. A heading that starts with "#" is over numbers. */
export function table(columns, rows) {
  const kind = (title) => (title.startsWith("#") ? ".number" : "");
  const head = columns.map(([title]) => h("th" + kind(title), { scope: "col" }, title.replace("#", "")));
  const line = (row) => h("tr", columns.map(([title, cell]) => h("td" + kind(title), [cell(row)])));
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", rows.map(line))));
}

function showDialog(title, content, more = {}) {
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove(), ...more }, content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** A dialog that runs `act(form's values)`, once. It stays open, with the error, if that fails. */
export function ask({ title, body, verb, danger, act }) {
  if (document.querySelector("dialog[open]")) return;
  const problem = h("p.error", { role: "alert" });
  const confirm = h(danger ? "button.danger" : "button.primary", verb);
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const onsubmit = async (event) => {
    event.preventDefault();
    if (confirm.disabled) return;
    confirm.disabled = cancel.disabled = true;
    try {
      await act(Object.fromEntries(new FormData(event.target)));
      dialog.close();
      dispatchEvent(new Event("changed"));
    } catch (error) {
      problem.textContent = error.message;
      confirm.disabled = cancel.disabled = false;
    }
  };
  const form = h("form", { onsubmit }, h("h2", title), body, problem, h("div.actions", confirm, cancel));
  const dialog = showDialog(title, form, { oncancel: () => !confirm.disabled });
}

/** A dialog for what cannot be shown again. Only its button closes it: Enter and Escape come too easily. */
export function tell(title, body) {
  closeQuestions();
  const done = h("button.primary", { onclick: () => dialog.close() }, "Done");
  const dialog = showDialog(title, h("div.stack", h("h2", title), body, h("div.actions", done)), { closedby: "none", oncancel: () => false });
}

export const closeQuestions = () => document.querySelectorAll("dialog:has(form)").forEach((dialog) => dialog.close());

export const reasonField = () => field("Reason", h("input", { name: "reason", maxlength: 1000, autocomplete: "off" }));
