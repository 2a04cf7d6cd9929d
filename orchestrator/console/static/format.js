// Numbers and times in words.

import { session } from "./api.js";
import { h } from "./dom.js";

export const now = () => Date.now() + session.clockOffset;
export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
export const compact = (value) => value.toLocaleString("en", { notation: "compact" });
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const capital = (word) => word[0].toUpperCase() + word.slice(1);
export const clockTime = (at) => new Date(at).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit" });

export function duration(seconds) {
  if (seconds < 1) return `${number(Math.max(0, seconds) * 1000)}ms`;
  if (seconds < 59.5) return `${number(seconds)}s`;
  const whole = Math.round(seconds);
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const first = parts.findIndex(([value]) => value >= 1);
  const shown = parts.slice(first, first + 2).filter(([value]) => value >= 1);
  return shown.map(([value, unit]) => Math.floor(value) + unit).join(" ");
}

/** "3m 20s ago" or "in 5s", with the exact time on hover. */
export function when(at) {
  if (!at) return "–";
  const seconds = Math.round((Date.parse(at) - now()) / 1000);
  const words = seconds === 0 ? "now" : seconds > 0 ? `in ${duration(seconds)}` : `${duration(-seconds)} ago`;
  return h("time", { datetime: at, title: new Date(at).toString() }, words);
}

export const exactly = (at) =>
  at && h("time", { datetime: at }, new Date(at).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }));
