import { action, go } from "../actions.js";
import { get, path, post, withQuery } from "../api.js";
import { h } from "../dom.js";
import { count, duration, exactly, number, when } from "../format.js";
import {
  PAGE_SIZE, alert, badge, card, empty, facts, heading, jobLink, json, link, note, pager, runHref, runTable, scheduleLink, table,
} from "../parts.js";

function buttons({ name, state }) {
  const send = (verb) => post(path`schedules/${name}/${verb}`);
  return state !== "removed" && [
    state !== "error" && action("Run now", async () => go(runHref((await send("trigger")).run_id))),
    state === "disabled" ? action("Enable", () => send("enable")) : action("Disable", () => send("disable")),
  ];
}

export async function schedulesPage({ query }) {
  const [schedules, total, { problem }] = await Promise.all([
    get("schedules", { ...query, limit: PAGE_SIZE + 1 }), get("schedule-count"), get("schedule-file"),
  ]);
  const onsubmit = (event) => {
    event.preventDefault();
    go(withQuery("#/schedules", { search: event.target.search.value }));
  };
  const columns = {
    Schedule: ({ name, job }) => [h("strong", scheduleLink(name)), note(job)],
    State: ({ state, last_error }) => [badge(state), last_error && h("div.note.clip.bad", { title: last_error }, last_error)],
    Cadence: ({ cadence }) => cadence,
    Next: ({ next_run_at }) => when(next_run_at),
    Last: ({ last_run_id, last_run_at, last_phase }) =>
      last_run_id ? [link(runHref(last_run_id), when(last_run_at)), note(last_phase)] : "Never",
    ">": (schedule) => h("div.actions.end.tight", buttons(schedule)),
  };
  return () => [
    heading("Schedules", count(total, "schedule"), h("form", { onsubmit },
      h("input", { name: "search", type: "search", value: query.search, placeholder: "Filter by name", "aria-label": "Filter by name" }))),
    h("section.alerts", problem && alert({ level: "error", title: "Core cannot use its schedule file", cause: problem })),
    h("section.card",
      schedules.length
        ? table(schedules.slice(0, PAGE_SIZE), ({ name }) => name, columns)
        : empty(total ? "No schedule matches" : "No schedules yet", "Add some with `orchestrator schedules apply FILE`.")),
    pager("#/schedules", query, "after", schedules, ({ name }) => name),
  ];
}

export async function schedulePage({ id }) {
  const [schedule, rows] = await Promise.all([get(path`schedules/${id}`), get("holdups", { schedule: id, limit: 20 })]);
  const title = schedule.state === "error" ? "This schedule cannot run" : "Its latest run had trouble";
  return () => [
    heading([id, badge(schedule.state)], schedule.cadence, buttons(schedule)),
    h("section.alerts", schedule.last_error && alert({ level: "error", title, cause: schedule.last_error })),
    h("div.split",
      card("History", rows.length ? runTable(rows) : empty("It has not run yet", "Press Run now, or use `orchestrator schedules trigger NAME`."),
        link(withQuery("#/runs", { schedule: id }), "All runs")),
      h("div.stack",
        card("Details", facts({
          Job: jobLink(schedule.job),
          Next: exactly(schedule.next_run_at),
          Last: exactly(schedule.last_run_at),
          Cron: schedule.cron && h("code", schedule.cron),
          "Time zone": schedule.timezone,
          Overlap: schedule.overlap,
          Jitter: schedule.jitter ? duration(schedule.jitter) : null,
          "Slots missed": number(schedule.missed),
          "Slots skipped": number(schedule.skipped),
          Source: schedule.source,
        })),
        Object.keys(schedule.params).length > 0 && card("Parameters", json(schedule.params)))),
  ];
}
