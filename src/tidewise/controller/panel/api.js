// The controller's API. The token lasts as long as the tab.

export const session = {
  status: null,
  get token() {
    return sessionStorage.getItem("token");
  },
  set token(secret) {
    secret ? sessionStorage.setItem("token", secret) : sessionStorage.removeItem("token");
  },
  /** Unsaved drafts outlast a reload and an expired token, but only for the one who wrote them. */
  claimDrafts(owner) {
    if (owner !== null && owner === sessionStorage.getItem("drafts' owner")) return;
    Object.keys(sessionStorage).forEach((key) => key.startsWith("draft") && sessionStorage.removeItem(key));
    if (owner !== null) sessionStorage.setItem("drafts' owner", owner);
  },
  get operator() {
    return this.status?.role === "operator";
  },
};

/** As a tag, path`v1/policies/${name}`, so that a name is always one segment. */
export const path = (parts, ...names) => String.raw(parts, ...names.map(encodeURIComponent));

export async function api(method, where, { body, query = {}, version } = {}) {
  const headers = { authorization: `Bearer ${session.token}` };
  if (version != null) headers["if-match"] = `"${version}"`;
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const options = { method, headers, body: body && JSON.stringify(body), signal: AbortSignal.timeout(10_000) };
  const response = await fetch(`api/${where}?${given}`, options).catch(() => {
    throw Object.assign(new Error("the controller does not answer"), { status: 0 });
  });
  const answer = await response.json().catch(() => null);
  if (response.ok) return answer;
  throw Object.assign(new Error(answer?.detail ?? `the answer was ${response.status}`), { status: response.status });
}

export const get = (where, query) => api("GET", where, { query });
