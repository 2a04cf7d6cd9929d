// One run's story.

import { action, go, refresh } from "../actions.js";
import { follow, get, path, post, withQuery } from "../api.js";
import { h } from "../dom.js";
import { count, duration, exactly, now, number, when } from "../format.js";
import {
  alert, badge, card, facts, heading, jobLink, json, link, note, pager, progressBar, progressWords, runBadge, runHref,
  runLink, runTable, scheduleLink, settled, stat, table,
} from "../parts.js";
import { letterTable } from "./dead-letters.js";
import { jobSwitch } from "./jobs.js";

const SHOWN = 10;
const RATE_WINDOW_MS = 30000;
const EVENTS = { Retrying: "warning", PageFailed: "error", Crashed: "error", Failed: "error", Completed: "ok" };

export async function runPage({ id, query, memory, signal, redraw }) {
  const story = await get(path`runs/${id}/story`);
  const { run_id } = story.run;
  const limit = SHOWN + 1;
  const [causes, errors, timeline, letters, children] = await Promise.all([
    get(`runs/${run_id}/causes`, { limit }),
    get(`runs/${run_id}/errors`, { limit, after: query.after }),
    get(`runs/${run_id}/timeline`, { limit, before: query.before }),
    get("dead-letters", { limit, run_id }),
    get("holdups", { limit, parent_id: run_id }),
  ]);
  observe(memory, story.run);
  if (!story.run.finished_at && !memory.following) {
    memory.following = true;
    follow(`runs/${run_id}/events`, signal, (run) => {
      const changedState = run.state !== memory.run.state;
      observe(memory, run);
      (changedState ? refresh : redraw)();
    })
      .catch(() => {}) // The next refresh reports the trouble, and follows again.
      .finally(() => (memory.following = false));
  }
  const here = runHref(run_id);
  return () => {
    const { run } = memory;
    const { holdup, lanes, actions } = story;
    return [
      heading([run.job, runBadge(run, holdup)], h("span.mono", run_id), actions.map((name) => button(name, run))),
      h("section.alerts",
        holdup && alert(holdup, holdup.kind === "job_paused" && jobSwitch({ job: run.job, paused: true })),
        run.state === "failed" && alert({
          level: "error", title: "This run failed", cause: run.message,
          remedy: actions.includes("replay") && "Fix the cause, then replay. What succeeded is not repeated.",
        })),
      progress(run, holdup, memory.samples),
      h("div.split",
        h("div.stack",
          causes.length > 0 && card("Errors by cause", causeList(causes, run)),
          lanes.length > 0 && card("Lanes", laneTable(lanes)),
          letters.length > 0 && card("Dead letters", letterTable(letters.slice(0, SHOWN)),
            link(withQuery("#/dead-letters", { run_id }), "All of them")),
          children.length > 0 && card("Follow-ups", runTable(children.slice(0, SHOWN)),
            link(withQuery("#/runs", { parent_id: run_id }), "All of them")),
          card("Timeline", [timelineList(run, timeline, query), pager(here, query, "before", timeline, (one) => one.id, SHOWN)]),
          errors.length > 0 &&
            card("Failed records", [errorTable(errors), pager(here, query, "after", errors, (one) => one.id, SHOWN)])),
        h("div.stack",
          card("Details", details(run)),
          Object.keys(run.params).length > 0 && card("Parameters", json(run.params)))),
    ];
  };
}

/** Keeps the newest state of the run, and the recent counts from which its rate comes. */
function observe(memory, run) {
  if (memory.run?.sequence > run.sequence) return;
  memory.run = run;
  const recent = (memory.samples ?? []).filter(({ at }) => at > now() - RATE_WINDOW_MS);
  memory.samples = run.state === "running" ? [...recent, { at: now(), done: settled(run) }] : [];
}

function progress(run, holdup, samples) {
  const done = settled(run);
  const seconds = ((run.finished_at ? Date.parse(run.finished_at) : now()) - Date.parse(run.created_at)) / 1000;
  const [first, last] = [samples[0], samples.at(-1)];
  const recent = first && last.at - first.at > 3000 && last.done > first.done;
  const rate = recent ? (1000 * (last.done - first.done)) / (last.at - first.at) : done / Math.max(seconds, 0.001);
  const moving = !run.finished_at && !holdup;
  const left = moving && rate > 0 && run.total > done ? duration(Math.ceil((run.total - done) / rate)) : "–";
  return h("section.card", { "aria-label": "Progress", "data-key": "progress" },
    (run.total > 0 || done > 0) && h("div.progress",
      h("div.progress-words", h("strong", progressWords(run)),
        h("span.muted", run.total >= done ? `${Math.floor((100 * done) / run.total)}%` : "total unknown")),
      progressBar(run)),
    h("div.stats.plain",
      stat("Succeeded", number(run.success)),
      stat("Failed", number(run.failed), null, run.failed > 0 && "error"),
      stat("Skipped", number(run.skipped)),
      stat("Rate", done && (moving || run.finished_at) ? `${number(rate)}/s` : "–"),
      stat(run.finished_at ? "Took" : "Elapsed", duration(seconds)),
      run.finished_at ? stat("Pages", number(run.pages)) : stat("Time left", left)));
}

function button(name, run) {
  const send = () => post(`runs/${run.run_id}/${name}`);
  return {
    pause: () => action("Pause", send),
    resume: () => action("Resume", send, { style: "primary" }),
    cancel: () => action("Cancel run", send, {
      style: "danger", question: "Pages under way are rolled back. A replay can take up what is left.",
    }),
    replay: () => action("Replay", async () => go(runHref((await send()).run_id)), {
      style: "primary", question: "A linked run takes up the failed records and those not yet read.",
    }),
  }[name]();
}

const details = (run) =>
  facts({
    Job: jobLink(run.job),
    "Command id": run.command_id,
    "Unique key": run.unique_key,
    Schedule: scheduleLink(run.schedule),
    "Scheduled for": exactly(run.scheduled_for),
    Parent: runLink(run.parent_id),
    "Replayed by": runLink(run.replay_id),
    Started: exactly(run.created_at),
    Ended: exactly(run.finished_at),
    Pages: number(run.pages),
    "Last event": [run.phase, ", ", when(run.updated_at)],
    "Last error": run.last_error,
  });

function causeList(causes, run) {
  const shown = causes.slice(0, SHOWN);
  const others = run.failed - shown.reduce((sum, { records }) => sum + records, 0);
  return [
    shown.map(({ cause, records, key, message, traceback }) =>
      h("details.cause-group", { "data-key": cause },
        h("summary", badge(count(records, "record"), "error"), h("span.mono", cause)),
        note("First seen on ", h("code", key)),
        h("pre", { tabindex: 0 }, traceback ?? message))),
    causes.length > SHOWN && h("p.note.padded", `${count(others, "more record")} failed for rarer causes.`),
  ];
}

function laneDetail({ state, reason, worker, due_at }) {
  if (state === "waiting") return ["Next try ", when(due_at), h("div.note.clip", { title: reason }, reason)];
  return state === "ready" ? ["Ready ", when(due_at)] : (worker ?? "–");
}

const laneTable = (lanes) =>
  table(lanes, ({ lane }) => lane, {
    Lane: ({ lane }) => `Lane ${lane}`,
    State: ({ state }) => badge(state),
    ">Page": ({ step, page }) => (step === "finish" ? "Finish" : number(page)),
    ">Attempt": ({ attempt }) => attempt,
    Detail: laneDetail,
  });

const errorTable = (errors) =>
  table(errors.slice(0, SHOWN), ({ id }) => id, {
    Record: ({ key }) => h("span.mono", key),
    Error: ({ message, replay_id }) => [message, replay_id && note("Replayed by ", runLink(replay_id))],
    ">Page": ({ page }) => number(page),
    ">Attempt": ({ attempt }) => attempt,
  });

function timelineList(run, incidents, query) {
  const events = [
    run.finished_at && !query.before && { event: run.phase, at: run.finished_at, message: run.message },
    ...incidents.slice(0, SHOWN),
    incidents.length <= SHOWN && { event: "Started", at: run.created_at },
  ];
  return h("ol.timeline", events.filter(Boolean).map(({ id, event, at, lane, page, attempt, message, traceback }) =>
    h("li", { class: EVENTS[event], "data-key": id ?? event },
      h("div.event",
        h("strong", event === "PageFailed" ? "Page failed" : event),
        h("span.note", page != null && `lane ${lane}, page ${page}, attempt ${attempt}`),
        when(at)),
      message && message !== event && h("p.cause", message),
      traceback && h("details", h("summary", "Traceback"), h("pre", { tabindex: 0 }, traceback)))));
}
