// Charts, made of plain elements so that they follow the theme and the page's width.
import { h } from "./dom.js";
import { OUTCOMES, count, duration, percent, words } from "./format.js";

const css = (share) => `${share * 100}%`;

/** One bar of `parts`, each {tone, value, text}. */
export function stack(parts) {
  const shown = parts.filter((part) => part.value > 0);
  const total = shown.reduce((sum, part) => sum + part.value, 0);
  const title = (part) => `${words(part.tone)}: ${part.text}`;
  const piece = (part) =>
    h("span", { "data-tone": part.tone, title: title(part), style: { flexGrow: (1000 * part.value) / total } });
  return h(".stack", { role: "img", "aria-label": shown.map(title).join(", ") }, shown.map(piece));
}

/** The bar with a line for each part, which is a link if the part has `href`. */
export function breakdown(parts) {
  const total = parts.reduce((sum, part) => sum + part.value, 0);
  const line = (part) =>
    h(
      part.href ? "a" : "",
      { href: part.href, "data-tone": part.tone },
      h("span.name", words(part.tone)),
      h("span.number", part.text),
      h("span.number.muted", percent(part.share ?? (total ? part.value / total : null))),
    );
  return [stack(parts), h(".legend", parts.map(line))];
}

export const outcomeParts = (counts) =>
  OUTCOMES.filter((tone, at) => at < 4 || counts[tone]).map((tone) => ({
    tone,
    value: counts[tone],
    text: count(counts[tone]),
  }));

export const PHASES = ["sandbox_start", "setup", "held", "queued", "model", "tools", "grading", "other"];

export const timeParts = (seconds) =>
  PHASES.map((tone) => ({ tone, value: seconds[tone] ?? 0, text: duration(seconds[tone] ?? 0) }));

/** A value and its interval, on an axis from `least` to `most`. */
export function range(value, [low, high], { least = 0, most = 1, labels = ["0%", "50%", "100%"] } = {}) {
  const at = (point) => (point - least) / (most - least);
  const band = h("span.band", { style: { left: css(at(low)), width: css(at(high) - at(low)) } });
  const track = h(".track", band, h("span.point", { style: { left: css(at(value)) } }));
  return h(
    ".range",
    { "aria-hidden": true },
    track,
    h(
      ".axis",
      labels.map((label) => h("span", label)),
    ),
  );
}

/** A line for each of `rows`: {label, href, bar, text}. */
export const bars = (rows) =>
  h(
    ".bars",
    rows.map(({ label, href, bar, text }) =>
      h(href ? "a" : "", { href }, h("span.name", { title: label }, label), bar, h("span.number", text)),
    ),
  );

export const meter = (share, tone) => h(".meter", h("span", { "data-tone": tone, style: { width: css(share) } }));
