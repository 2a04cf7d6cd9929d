import { get, path, withQuery } from "../api.js";
import { h } from "../dom.js";
import { count, duration, number, when } from "../format.js";
import { alert, badge, card, charts, empty, heading, link, note, runHref, runTable, stat, table, windowTabs } from "../parts.js";
import { jobSwitch } from "./jobs.js";

export async function overviewPage({ query }) {
  const [overview, buckets] = await Promise.all([get("overview"), get("throughput", { hours: query.hours })]);
  const { problems, live, workers, resources } = overview;
  return () => [
    heading("Overview", problems.length === 0 && "Nothing needs attention.", windowTabs("#/", query)),
    problems.length > 0 &&
      h("section.alerts", { "aria-label": "Needs attention" }, problems.map((one) => alert(one, nextStep(one)))),
    vitals(overview),
    charts(buckets),
    card("Live runs",
      live.length ? runTable(live) : empty("No run is under way", "Start one from Jobs, or with `orchestrator start JOB`."),
      link("#/runs", "All runs")),
    h("div.columns", { "data-key": "capacity" },
      card("Workers", workers.length ? workerTable(workers) : empty("No worker is up", "Start `orchestrator worker APP`.")),
      resources.length > 0 && card("Resources", resourceTable(resources))),
  ];
}

function nextStep({ kind, job, run_id, schedule }) {
  const button = (href, label) => h("a.button", { href }, label);
  if (run_id) return button(runHref(run_id), kind === "failed" ? "Open latest" : "Open");
  if (kind === "job_paused") return jobSwitch({ job, paused: true });
  if (job) return button(withQuery("#/runs", { job, state: "running" }), "Show runs");
  if (schedule) return button(path`#/schedules/${schedule}`, "Open");
  return kind === "dead_letters" && button("#/dead-letters", "Review");
}

function vitals(overview) {
  const capped = (value) => number(value) + (value >= overview.count_limit ? "+" : "");
  const tone = (...kinds) => overview.problems.find(({ kind }) => kinds.includes(kind))?.level;
  const age = (seconds) => (seconds < 1 ? "Clear" : duration(seconds));
  const alive = overview.workers.filter((worker) => worker.alive);
  const sum = (name) => number(alive.reduce((total, worker) => total + worker[name], 0));
  const beat = overview.heartbeat_age === null ? "none yet" : `last ${duration(overview.heartbeat_age)} ago`;
  return h("div.stats", { "data-key": "vitals" },
    stat("Running", capped(overview.running_runs), `${capped(overview.paused_runs)} paused`),
    stat("Backlog age", age(overview.backlog_age), `${capped(overview.ready_pages)} pages ready`, tone("backlog", "no_worker")),
    stat("Workers", alive.length, `${sum("busy")} of ${sum("concurrency")} slots busy`, !alive.length && "error"),
    stat("Dead letters", capped(overview.open_dead_letters), "open", tone("dead_letters")),
    stat("Heartbeat", tone("no_core") ? "Stopped" : "Beating", beat, tone("no_core")),
    stat("Outbox age", age(overview.outbox_age), "oldest unsent event", tone("outbox")));
}

const workerTable = (workers) =>
  table(workers, (worker) => worker.name + worker.started_at, {
    Worker: (worker) => [worker.name, note(`${count(worker.jobs.length, "job")} on ${worker.queues.join(", ")}`)],
    ">Busy": (worker) => (worker.alive ? `${worker.busy} of ${worker.concurrency}` : badge("lost")),
    ">Started": (worker) => when(worker.started_at),
  });

const rate = (calls) => (calls >= 1 ? `${number(calls)} calls a second` : `One call in ${duration(1 / calls)}`);

const resourceTable = (resources) =>
  table(resources, (resource) => resource.name, {
    Resource: (resource) => [resource.name, note(resource.rate ? rate(resource.rate) : "No rate limit")],
    ">In use": ({ in_use, concurrency }) => (concurrency ? `${in_use} of ${concurrency}` : in_use),
    ">Breaker": ({ open_until }) => (open_until ? [badge("open", "error"), note("probe ", when(open_until))] : badge("closed")),
  });
