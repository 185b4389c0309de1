// Numbers, times and outcomes as the pages write them.
import { h } from "./dom.js";

export const OUTCOMES = ["resolved", "wrong_answer", "timeout", "error", "running", "pending"];

const plain = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (value) => plain.format(value);
export const compact = (value) => short.format(value);
export const several = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? "–" : `${(share * 100).toFixed(1)}%`);
export const points = (share) => `${share < 0 ? "−" : "+"}${Math.abs(share * 100).toFixed(1)}`;
export const words = (name) => String(name ?? "–").replaceAll("_", " ");
export const date = (seconds) =>
  seconds ? new Date(seconds * 1000).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" }) : "–";

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function size(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  return bytes < 2 ** 20 ? `${(bytes / 1024).toFixed(1)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

export const badge = (state) => h("span.badge", { "data-tone": state }, words(state));
export const flags = (names) => (names ?? []).map((name) => h("span.flag", words(name)));
