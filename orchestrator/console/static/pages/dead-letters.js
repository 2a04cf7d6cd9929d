import { action, toast } from "../actions.js";
import { get, path, post, withQuery } from "../api.js";
import { h } from "../dom.js";
import { capital, count, exactly, when } from "../format.js";
import { PAGE_SIZE, badge, card, empty, facts, filter, heading, jobLink, note, pager, runLink, table, tabs } from "../parts.js";

const BASE = "#/dead-letters";
const STATES = { Open: "", Replayed: "replayed", Discarded: "discarded", All: "all" };

function buttons({ id, state, replayable }) {
  const send = (verb, notice) => () => post(`dead-letters/${id}/${verb}`).then(() => notice);
  return state === "open" && [
    replayable && action("Replay", send("replay", "Replayed.")),
    action("Discard", send("discard", "Discarded."), { style: "danger", question: "It is closed without another try." }),
  ];
}

function subject({ kind, job, subscriber, page }) {
  const owner = subscriber ?? job;
  return capital(kind) + (kind === "page" && page !== null ? ` ${page}` : "") + (owner ? ` of ${owner}` : "");
}

export const letterTable = (letters) =>
  table(letters, ({ id }) => id, {
    "Dead letter": (letter) => [
      h("a.strong", { href: `${BASE}/${letter.id}` }, subject(letter)),
      note(when(letter.time), letter.records > 0 && ` · ${count(letter.records, "record")}`),
    ],
    Reason: ({ reason }) => h("div.clip.cause", reason),
    ">": (letter) => h("div.actions.end.tight", buttons(letter) || badge(letter.state)),
  });

function bulkButton(verb, { kind, job, run_id }, style) {
  const scope = [kind && `of the kind ${kind}`, job && `of the job ${job}`, run_id && `of the run ${run_id}`].filter(Boolean);
  async function perform() {
    const { done, refused } = await post("dead-letters/resolve", { action: verb, kind, job, run_id });
    if (refused.length) toast(`${count(refused.length, "dead letter")} stayed open. ${refused[0].error}`, "error");
    return `${capital(verb)}ed ${count(done, "dead letter")}.`;
  }
  const question = `This covers ${["every open dead letter", ...scope].join(" ")}, including those not on this page.`;
  return action(`${capital(verb)} all`, perform, { style, question });
}

export async function deadLettersPage({ query }) {
  const [letters, jobs] = await Promise.all([get("dead-letters", { ...query, limit: PAGE_SIZE + 1 }), get("jobs")]);
  const anyOpen = !query.state && letters.length > 0;
  return () => [
    heading("Dead letters", "Pages, commands and deliveries that were given up on.",
      anyOpen && [bulkButton("replay", query, "primary"), bulkButton("discard", query, "danger")]),
    h("div.filters", { "data-key": "filters" },
      tabs(BASE, query, "state", STATES),
      filter(BASE, query, "kind", ["page", "command", "delivery"]),
      filter(BASE, query, "job", jobs.map(({ job }) => job)),
      query.run_id && h("a.button", { href: withQuery(BASE, { ...query, run_id: null }) }, `Run ${query.run_id.slice(-8)} ×`)),
    h("section.card",
      letters.length
        ? letterTable(letters.slice(0, PAGE_SIZE))
        : empty("No dead letters here", "For single failed records, open their run or use `orchestrator runs errors RUN`.")),
    pager(BASE, query, "before", letters, ({ id }) => id),
  ];
}

export async function deadLetterPage({ id }) {
  const letter = await get(path`dead-letters/${id}`);
  return () => [
    heading([subject(letter), badge(letter.state)], h("span.mono", letter.id), buttons(letter)),
    h("div.split",
      card("Reason", h("pre", { tabindex: 0 }, letter.reason)),
      card("Details", facts({
        "Given up": exactly(letter.time),
        Job: jobLink(letter.job),
        Run: runLink(letter.run_id),
        "Replayed by": runLink(letter.replay_id),
        Lane: letter.lane,
        Page: letter.page,
        Attempts: letter.attempt,
        Records: letter.records,
        "Command id": letter.command_id,
        Subscriber: letter.subscriber,
        "Event id": letter.event_id,
        Topic: letter.topic,
        Partition: letter.partition,
        Offset: letter.offset,
      }))),
  ];
}
