// The pieces that pages are made of.

import { go } from "./actions.js";
import { path, withQuery } from "./api.js";
import { h } from "./dom.js";
import { capital, clockTime, compact, number, when } from "./format.js";

export const PAGE_SIZE = 50;
const TONES = {
  running: "info", completed: "ok", active: "ok", replayed: "ok", done: "ok", closed: "ok", paused: "warning",
  waiting: "warning", open: "warning", failed: "error", error: "error", lost: "error",
};

export const badge = (state, tone = TONES[state]) => h("span.badge", { class: tone }, capital(state));
export const link = (href, ...text) => h("a", { href }, text);
export const runHref = (id) => path`#/runs/${id}`;
export const runLink = (id) => id && h("a.mono", { href: runHref(id), title: id }, id.slice(-8));
export const jobLink = (name) => name && link(path`#/jobs/${name}`, name);
export const scheduleLink = (name) => name && link(path`#/schedules/${name}`, name);
export const json = (value) => h("pre", { tabindex: 0 }, JSON.stringify(value, null, 2));
export const note = (...text) => h("div.note", text);

/** Our own advice, in which backticks mark commands. */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

export const heading = (title, subtitle, ...actions) =>
  h("div.heading", h("div", h("h1", title), subtitle && h("p.muted", subtitle)), h("div.actions", actions));

export const card = (title, body, ...extras) =>
  h("section.card", { "data-key": title, "aria-label": title },
    h("div.card-title", h("h2", title), h("div.actions", extras)), body);

export const empty = (title, advice) => h("div.empty", h("strong", title), advice && h("p", prose(advice)));

export const stat = (label, value, detail, tone) =>
  h("div.stat", { class: tone }, h("span.label", label), h("strong", value), h("span.note", detail));

export const facts = (entries) =>
  h("dl.facts",
    Object.entries(entries).map(([name, value]) => (value || value === 0) && [h("dt", name), h("dd", value)]));

export const alert = ({ level, title, cause, remedy, until }, ...actions) =>
  h("div.alert", { class: level, "data-key": title.replace(/\d+/g, "") },
    h("div",
      h("strong", title, until && [" · next try ", when(until)]),
      cause && h("p.cause", cause),
      remedy && h("p.muted", prose(remedy))),
    h("div.actions", actions));

/** `columns` maps each heading to a cell's function. A heading that starts with ">" is aligned right. */
export function table(rows, keyOf, columns) {
  const specs = Object.entries(columns).map(([name, cell]) => ({
    label: name.replace(">", ""), align: name.startsWith(">") && "right", cell,
  }));
  return h("table",
    h("thead", h("tr", specs.map(({ label, align }) => h("th", { scope: "col", class: align }, label)))),
    h("tbody", rows.map((row) =>
      h("tr", { "data-key": keyOf(row) },
        specs.map(({ label, align, cell }) => h("td", { class: align, "data-label": label }, cell(row)))))));
}

export const settled = (run) => run.success + run.failed + run.skipped;

/** With no total, or one that has been passed, it shows only the shares of what is done. */
export function progressBar(run) {
  const done = settled(run);
  const known = run.total !== null && run.total >= done;
  const whole = (known ? run.total : done) || 1;
  const attributes = {
    role: "progressbar", "aria-label": "Progress", class: !known && !run.finished_at && "unknown",
    "aria-valuenow": known && Math.floor((100 * done) / whole),
  };
  const share = (name) => run[name] > 0 && h("span", { class: name, style: `width: ${(100 * run[name]) / whole}%` });
  return h("div.bar", attributes, ["success", "skipped", "failed"].map(share));
}

export const progressWords = (run) =>
  run.total === null ? `${number(settled(run))} so far` : `${number(settled(run))} of ${number(run.total)}`;

export function runBadge(run, holdup) {
  if (run.state === "completed" && run.failed) return badge("completed with errors", "warning");
  if (run.state !== "running" || !holdup || holdup.kind === "slow_page") return badge(run.state);
  return holdup.level === "error" ? badge("stuck", "error") : badge("waiting");
}

function runNote({ run, holdup }) {
  if (holdup && holdup.kind !== "paused") {
    const { kind, title, until, cause } = holdup;
    const detail = kind === "waiting" && cause && `: ${cause}`;
    return h("div.note.clip", title, detail, until && [" · next try ", when(until)]);
  }
  return run.state === "failed" && h("div.note.clip", run.message);
}

export const runTable = (rows) =>
  table(rows, ({ run }) => run.run_id, {
    Run: ({ run }) => [
      h("a.strong", { href: runHref(run.run_id) }, run.job),
      h("div.note.mono.clip", run.command_id ?? run.schedule ?? run.run_id.slice(-8)),
    ],
    State: (row) => [runBadge(row.run, row.holdup), runNote(row)],
    Progress: ({ run }) =>
      run.total || settled(run)
        ? [progressBar(run), note(progressWords(run), run.failed > 0 && h("span.bad", ` · ${number(run.failed)} failed`))]
        : null,
    ">Started": ({ run }) => when(run.created_at),
  });

/** Links that set one value of the query, and return to the first page. */
export const tabs = (base, query, name, choices) =>
  h("nav.tabs", { "aria-label": capital(name) }, Object.entries(choices).map(([label, value]) =>
    h("a", {
      href: withQuery(base, { ...query, before: null, [name]: value }),
      "aria-current": (query[name] ?? "") === value && "true",
    }, label)));

export const filter = (base, query, name, values) =>
  h("select", {
    "aria-label": capital(name), "data-key": `${name} ${query[name]}`,
    onchange: ({ target }) => go(withQuery(base, { ...query, before: null, [name]: target.value })),
  },
  h("option", { value: "" }, `Any ${name}`),
  values.map((value) => h("option", { value, selected: value === query[name], "data-key": value }, value)));

/** `rows` was asked for with one more than `size`, which tells whether there is a next page. */
export function pager(base, query, name, rows, cursorOf, size = PAGE_SIZE) {
  const to = (cursor, label) => h("a.button", { href: withQuery(base, { ...query, [name]: cursor }) }, label);
  const links = [query[name] && to(null, "First page"), rows.length > size && to(cursorOf(rows[size - 1]), "Next page")];
  return links.some(Boolean) && h("div.actions.end.pager", links);
}

/** Stacked bars. `series` maps each field of a bucket to its label, in the plural. */
export function chart(buckets, series) {
  const names = Object.keys(series);
  const peak = Math.max(...buckets.map((bucket) => names.reduce((sum, name) => sum + bucket[name], 0)));
  const unit = 2 * 10 ** Math.max(0, Math.floor(Math.log10(peak / 2)));
  const top = Math.max(2, Math.ceil(peak / unit) * unit);
  const total = (name) => buckets.reduce((sum, bucket) => sum + bucket[name], 0);
  const label = (name, value) => (value === 1 ? series[name].replace(/ies$/, "y").replace(/s$/, "") : series[name]);
  const words = (name, value) => `${number(value)} ${label(name, value)}`;
  const column = (bucket, index) => {
    const hint = `${clockTime(bucket.at)}: ${names.map((name) => words(name, bucket[name])).join(", ")}`;
    let y = 100;
    const bars = names.filter((name) => bucket[name]).map((name) => {
      const height = Math.max(1, (100 * bucket[name]) / top);
      return h("rect", { class: name, x: index * 10 + 1, width: 8, y: (y -= height), height });
    });
    return [bars, h("rect.hover", { x: index * 10, width: 10, y: 0, height: 100 }, h("title", hint))];
  };
  const summary = names.map((name) => words(name, total(name))).join(", ");
  return h("div.chart",
    h("div.legend", names.map((name) =>
      h("span", h("i", { class: name }), h("strong", number(total(name))), ` ${label(name, total(name))}`))),
    h("div.y", [top, top / 2, 0].map((value) => h("span", compact(value)))),
    h("svg", { viewBox: `0 0 ${buckets.length * 10} 100`, preserveAspectRatio: "none", role: "img", "aria-label": summary },
      buckets.map(column)),
    h("div.x", [clockTime(buckets[0].at), clockTime(buckets[buckets.length / 2].at), "now"].map((at) => h("span", at))));
}

/** Jobs with no source settle no records, so where only they have run, throughput is in pages. */
export function charts(buckets) {
  const any = (name) => buckets.some((bucket) => bucket[name] > 0);
  const inPages = any("pages") && !["success", "skipped", "failed"].some(any);
  return h("div.columns", { "data-key": "charts" },
    card("Throughput", chart(buckets, inPages ? { pages: "pages" } : { success: "succeeded", skipped: "skipped" })),
    card("Failures", chart(buckets, { failed: "failed records", retries: "page retries", failed_runs: "failed runs" })));
}

export const windowTabs = (base, query) => tabs(base, query, "hours", { "1h": "", "6h": "6", "24h": "24" });
