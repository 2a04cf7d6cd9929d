// Calls to the HTTP API. Paths are relative, so the console works under any prefix.

const TOKEN_KEY = `orchestrator token ${location.pathname}`;

export const session = { access: null, namespace: "", clockOffset: 0 };
export const canWrite = () => session.access === "write";
export const token = () => sessionStorage.getItem(TOKEN_KEY) ?? localStorage.getItem(TOKEN_KEY);

export function setToken(value, remember) {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(TOKEN_KEY);
  if (value) (remember ? localStorage : sessionStorage).setItem(TOKEN_KEY, value);
  session.access = null;
}

/** A template tag that escapes what it is given: path`runs/${id}`. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

export function withQuery(base, query = {}) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return text ? `${base}?${text}` : base;
}

async function request(address, options = {}) {
  const headers = { "Content-Type": "application/json", ...(token() && { Authorization: `Bearer ${token()}` }) };
  const response = await fetch(`api/${address}`, { ...options, headers }).catch(() => {
    throw new Error("The console's server does not answer.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw Object.assign(new Error(body.error ?? `The server answered ${response.status}.`), { status: response.status });
}

/** Whole numbers too large for a float keep their digits, in browsers that can do that. */
export function parseJson(text) {
  return JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value,
  );
}

const read = async (response) => parseJson(await response.text());

export const get = (base, query) => request(withQuery(base, query), { signal: AbortSignal.timeout(15000) }).then(read);
export const post = (address, body = {}) => request(address, { method: "POST", body: JSON.stringify(body) }).then(read);

export async function openSession() {
  const { now, ...rest } = await get("session");
  Object.assign(session, rest, { clockOffset: Date.parse(now) - Date.now() });
}

/** Reads server-sent events with fetch, because EventSource cannot send the token. */
export async function follow(address, signal, onData) {
  const reader = (await request(address, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) onData(parseJson(line.slice(6)));
  }
}
