import { action } from "../actions.js";
import { get, path, post, withQuery } from "../api.js";
import { h } from "../dom.js";
import { count, duration, number } from "../format.js";
import {
  alert, badge, card, charts, empty, facts, heading, jobLink, link, note, runTable, stat, table, windowTabs,
} from "../parts.js";
import { askToStart } from "../start-form.js";

const NEAR = 0.8;

export const jobSwitch = ({ job, paused }) =>
  paused
    ? action("Resume job", () => post(path`jobs/${job}/resume`))
    : action("Pause job", () => post(path`jobs/${job}/pause`), {
        question: `No page of ${job} begins, in any run, until you resume it.`,
      });

const startButton = (job, style) => action("Start", () => askToStart(job), { style });
const jobBadge = (job) => (job.paused ? badge("paused") : job.workers ? badge("active") : badge("no worker", "error"));

export async function jobsPage() {
  const [jobs, usages] = await Promise.all([get("jobs"), get("usage")]);
  const usageOf = (job) => usages.find((usage) => usage.job === job.job);
  const used = (cell) => (job) => (usageOf(job) ? cell(usageOf(job), job) : "–");
  const columns = () => ({
    Job: (job) => [h("strong", jobLink(job.job)), h("div.note.clip", job.definition.description.split("\n")[0])],
    State: (job) => [jobBadge(job), nearLimits(job, usageOf(job)).length > 0 && note("Near its budget")],
    ">Pages": used((usage) => number(usage.pages)),
    ">Mean page": used((usage) => duration(usage.seconds / usage.pages)),
    ">Longest": used((usage) => duration(usage.max_seconds)),
    ">Queries a page": used((usage) => number(usage.queries / usage.pages)),
    ">Rows a page": used((usage) => number(usage.rows_written / usage.pages)),
    ">": (job) => startButton(job),
  });
  return () => [
    heading("Jobs", "Figures are for the last 24 hours."),
    h("section.card",
      jobs.length
        ? table(jobs, ({ job }) => job, columns())
        : empty("No jobs yet", "Workers register them. Run `orchestrator dev APP` or `orchestrator worker APP`.")),
  ];
}

/** The limits of which pages have used more than 80%. */
function nearLimits({ definition: { budget, timeout } }, usage) {
  if (!usage) return [];
  const longest = `The longest page took ${duration(usage.max_seconds)}`;
  const [queries, rows] = [usage.queries / usage.pages, usage.rows_written / usage.pages];
  const smaller = "Lower `page_size`, or raise the limit.";
  return [
    [usage.max_seconds, timeout, `${longest} of its ${duration(timeout)} timeout`, smaller],
    [usage.max_seconds, budget.duration, `${longest} of its ${duration(budget.duration ?? 0)} budget`, smaller],
    [queries, budget.queries, `Pages use ${number(queries)} of ${budget.queries} queries`, "Read in bulk, or raise the limit."],
    [rows, budget.rows, `Pages write ${number(rows)} of ${budget.rows} rows`, smaller],
  ]
    .filter(([used, limit]) => limit !== null && used > NEAR * limit)
    .map(([, , title, remedy]) => ({ level: "warning", title, remedy }));
}

export async function jobPage({ id, query }) {
  const hours = query.hours ?? 1;
  const [job, usages, buckets, rows] = await Promise.all([
    get(path`jobs/${id}`), get("usage", { hours }), get("throughput", { hours, job: id }), get("holdups", { job: id, limit: 10 }),
  ]);
  const usage = usages.find((one) => one.job === id);
  const { definition } = job;
  return () => [
    heading([id, jobBadge(job)], definition.description, windowTabs(path`#/jobs/${id}`, query), jobSwitch(job),
      startButton(job, "primary")),
    h("section.alerts", nearLimits(job, usage).map((warning) => alert(warning))),
    usage && costs(usage, definition, buckets),
    charts(buckets),
    h("div.split", { "data-key": "about" },
      card("Recent runs", rows.length ? runTable(rows) : empty("No runs yet", `Press Start, or run \`orchestrator start ${id}\`.`),
        link(withQuery("#/runs", { job: id }), "All runs")),
      card("Definition", facts({
        Source: [definition.source ?? "None: one page", definition.table && ` ${definition.table}`],
        "Page size": definition.source && number(definition.page_size),
        Lanes: definition.lanes,
        Attempts: definition.attempts,
        Timeout: duration(definition.timeout),
        Queue: job.queue,
        Priority: definition.priority,
        Resource: definition.resource,
        Workers: job.workers,
      }))),
  ];
}

function costs(usage, { budget, timeout, source }, buckets) {
  const within = (limit, show = number) => (limit === null ? "no budget" : `budget ${show(limit)}`);
  return h("div.stats", { "data-key": "costs" },
    stat("Pages", number(usage.pages), `${number(usage.retries)} retried`),
    stat("Mean page", duration(usage.seconds / usage.pages), within(budget.duration, duration)),
    stat("Longest page", duration(usage.max_seconds), `timeout ${duration(timeout)}`),
    stat("Queries a page", number(usage.queries / usage.pages), within(budget.queries)),
    stat("Rows a page", number(usage.rows_written / usage.pages), within(budget.rows)),
    source
      ? stat("Succeeded", number(usage.success), `${count(usage.failed, "record")} failed`)
      : stat("Failed runs", number(buckets.reduce((sum, bucket) => sum + bucket.failed_runs, 0))));
}
