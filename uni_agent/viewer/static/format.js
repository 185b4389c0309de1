// Numbers, times and outcomes as the pages write them.
import { h } from "./dom.js";

export const OUTCOMES = ["resolved", "wrong_answer", "timeout", "error", "running", "pending"];

const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

const formats = [];

/** Rounded as Python does it for the terminal: from the number's exact value, and a tie to the even digit. */
export function fixed(value, digits) {
  if (value == null) return "–";
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits, roundingMode: "halfEven" };
  return (formats[digits] ??= new Intl.NumberFormat("en", options)).format(Number(value).toFixed(60));
}

export const count = (value) => fixed(value, 0);
export const significant = (value) => Number(fixed(value, 2 - Math.floor(Math.log10(value))));
export const dollars = (value, digits = value >= 1 ? 2 : 4) => (value == null ? "–" : `$${fixed(value, digits)}`);
export const compact = (value) => short.format(value);
export const several = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? "–" : `${fixed(share * 100, 1)}%`);
export const points = (share) => `${share < 0 ? "−" : "+"}${fixed(Math.abs(share * 100), 1)}`;
export const words = (name) => String(name ?? "–").replaceAll("_", " ");
export const date = (seconds) =>
  seconds ? new Date(seconds * 1000).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" }) : "–";

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return `${fixed(seconds * 1000, 0).replace(",", "")} ms`;
  if (seconds < 120) return `${fixed(seconds, seconds < 10 ? 2 : 1)} s`;
  return seconds < 7200 ? `${fixed(seconds / 60, 1)} min` : `${fixed(seconds / 3600, 1)} h`;
}

export function size(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  return bytes < 2 ** 20 ? `${(bytes / 1024).toFixed(1)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

export const badge = (state) => h("span.badge", { "data-tone": state }, words(state));
export const flags = (names) => (names ?? []).map((name) => h("span.flag", words(name)));
