// Picks the page for the address, and keeps it fresh.
// A page loads its data, and returns a function that draws it.

import { dialog, go, refresh, toast } from "./actions.js";
import { get, openSession, session, setToken, token } from "./api.js";
import { h, render } from "./dom.js";
import { deadLetterPage, deadLettersPage } from "./pages/dead-letters.js";
import { jobPage, jobsPage } from "./pages/jobs.js";
import { overviewPage } from "./pages/overview.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { schedulePage, schedulesPage } from "./pages/schedules.js";
import { alert, empty, facts, runHref } from "./parts.js";

const REFRESH_MS = 2000;
const SECTIONS = {
  "": { title: "Overview", key: "o", list: overviewPage },
  runs: { title: "Runs", key: "r", list: runsPage, one: runPage },
  jobs: { title: "Jobs", key: "j", list: jobsPage, one: jobPage },
  schedules: { title: "Schedules", key: "s", list: schedulesPage, one: schedulePage },
  "dead-letters": { title: "Dead letters", key: "d", list: deadLettersPage, one: deadLetterPage },
};
const main = document.getElementById("main");
let view, timer, lastKey;

function navigate() {
  const [address, search] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, id] = address.split("/");
  const moved = view && view.address !== address;
  view?.left.abort();
  view = { address, name, id, query: Object.fromEntries(new URLSearchParams(search)), left: new AbortController() };
  document.title = `${SECTIONS[name]?.title ?? "Not found"} · Heartbeat Orchestrator`;
  if (moved) {
    main.replaceChildren();
    main.focus();
    scrollTo(0, 0);
  }
  update();
}

async function update() {
  clearTimeout(timer);
  const mine = view;
  const turn = (mine.turn = Symbol());
  let trouble;
  const content = await load(mine).catch((error) => void (trouble = error));
  if (mine !== view || turn !== mine.turn) return;
  if (trouble?.status === 401) session.access = null;
  drawHeader();
  if (trouble?.status === 401) return render(main, signIn());
  mine.trouble = trouble;
  draw(mine, trouble?.status < 500 ? null : (content ?? mine.content));
  if (!document.hidden) timer = setTimeout(update, REFRESH_MS);
}

async function load(mine) {
  if (!session.access) await openSession();
  const page = SECTIONS[mine.name]?.[mine.id ? "one" : "list"];
  if (!page) return () => empty("There is no such page");
  return page({
    id: mine.id && decodeURIComponent(mine.id),
    query: mine.query,
    memory: (mine.memory ??= {}),
    signal: mine.left.signal,
    redraw: () => mine === view && mine.content && draw(mine, mine.content),
  });
}

function draw(mine, content) {
  mine.content = content;
  const remedy = content && "What you see may be out of date. Trying again.";
  const banner = mine.trouble && alert({ level: "error", title: mine.trouble.message, remedy });
  render(main, h("div", { role: "alert", "data-key": "trouble" }, banner), content?.());
}

function drawHeader() {
  const item = ([name, { title }]) => h("a", { href: `#/${name}`, "aria-current": name === view.name && "page" }, title);
  render(document.getElementById("header"),
    h("a.brand", { href: "#/" }, h("img", { src: "static/icon.svg", alt: "" }), "Heartbeat",
      session.access && session.namespace !== "orchestrator" && h("span.badge", session.namespace)),
    session.access && [
      h("nav.sections", { "aria-label": "Sections" }, Object.entries(SECTIONS).map(item)),
      h("form", { role: "search", onsubmit: findRun },
        h("input", { id: "find", type: "search", required: true, pattern: ".*\\S.*", placeholder: "Run or command id", "aria-label": "Find a run" })),
    ],
    h("div.actions",
      session.access === "read" && h("span.badge", "Read-only"),
      h("button.quiet", { onclick: switchTheme, "aria-label": "Switch between light and dark" }, h("span.theme")),
      h("button.quiet.keys", { onclick: showKeys, "aria-label": "Keyboard shortcuts" }, "?"),
      session.access && token() && h("button.quiet", { onclick: () => changeToken(null) }, "Sign out")));
}

async function findRun(event) {
  event.preventDefault();
  const form = event.target;
  try {
    go(runHref((await get("search", { text: form.find.value.trim() })).run_id));
    form.reset();
  } catch (error) {
    toast(error.message, "error");
  }
}

function changeToken(value, remember) {
  setToken(value, remember);
  refresh();
}

function signIn() {
  const refused = token() !== null;
  setToken(null);
  const onsubmit = (event) => {
    event.preventDefault();
    changeToken(event.target.token.value.trim(), event.target.remember.checked);
  };
  return h("form.card.sign-in", { onsubmit },
    h("h1", "Sign in"),
    h("label.field", h("span", "Token"),
      h("input", { name: "token", type: "password", required: true, pattern: "[ -~]+", autofocus: true, autocomplete: "current-password" })),
    h("p.note", "The value of ORCHESTRATOR_CONSOLE_TOKEN, or of the read-only token."),
    h("label.check", h("input", { name: "remember", type: "checkbox" }), "Remember on this device"),
    h("p.bad", { role: "alert" }, refused && "That token was not accepted."),
    h("button.primary", "Sign in"));
}

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("orchestrator theme", (root.dataset.theme = dark ? "light" : "dark"));
}

function showKeys() {
  const keys = Object.values(SECTIONS).map(({ title, key }) => [title, [h("kbd", "g"), " ", h("kbd", key)]]);
  const rows = [h("kbd", "j"), " ", h("kbd", "k")];
  dialog("Keyboard shortcuts", (close) => [
    facts({ "Find a run": h("kbd", "/"), "Next, previous row": rows, ...Object.fromEntries(keys) }),
    h("div.actions.end", h("button", { onclick: close }, "Close")),
  ]);
}

function moveRow(step) {
  const links = [...main.querySelectorAll("tbody td:first-child a")];
  links[Math.max(0, links.indexOf(document.activeElement) + step)]?.focus();
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, textarea, select, dialog")) return;
  const section = lastKey === "g" && Object.entries(SECTIONS).find(([, { key }]) => key === event.key);
  const shortcuts = {
    "/": () => document.getElementById("find")?.focus(), "?": showKeys, j: () => moveRow(1), k: () => moveRow(-1),
  };
  const shortcut = section ? () => go(`#/${section[0]}`) : shortcuts[event.key];
  lastKey = event.key;
  if (shortcut) {
    event.preventDefault();
    shortcut();
  }
});
addEventListener("hashchange", navigate);
addEventListener("refresh", update);
// A hidden tab lets go of its event stream, as a browser allows only six connections to one server.
document.addEventListener("visibilitychange", () => (document.hidden ? view.left.abort() : navigate()));
const theme = localStorage.getItem("orchestrator theme");
if (theme) document.documentElement.dataset.theme = theme;
navigate();
