import { get, withQuery } from "../api.js";
import { h } from "../dom.js";
import { PAGE_SIZE, empty, filter, heading, pager, runTable, tabs } from "../parts.js";

const STATES = { All: "", Running: "running", Paused: "paused", Completed: "completed", Failed: "failed", Cancelled: "cancelled" };

export async function runsPage({ query }) {
  const [rows, jobs] = await Promise.all([get("holdups", { ...query, limit: PAGE_SIZE + 1 }), get("jobs")]);
  const chip = (name, label) =>
    query[name] && h("a.button", { href: withQuery("#/runs", { ...query, [name]: null }) }, `${label} ${query[name]} ×`);
  return () => [
    heading("Runs"),
    h("div.filters", tabs("#/runs", query, "state", STATES), filter("#/runs", query, "job", jobs.map(({ job }) => job)),
      chip("schedule", "Schedule"), chip("parent_id", "Follow-ups of")),
    h("section.card",
      rows.length
        ? runTable(rows.slice(0, PAGE_SIZE))
        : empty(Object.keys(query).length ? "No run matches" : "No runs yet", "Start one from Jobs, or with `orchestrator start JOB`.")),
    pager("#/runs", query, "before", rows, ({ run }) => run.run_id),
  ];
}
