// All that a page shows is named in the address, so any link can be shared.
import { h } from "./dom.js";
import { count, words } from "./format.js";

export const path = (...parts) => parts.map(encodeURIComponent).join("/");

export function link(parts, query = {}) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return `#/${path(...parts)}${search && "?"}${search}`;
}

export function here() {
  const [, route, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const query = Object.fromEntries(new URLSearchParams(search));
  try {
    return { parts: route.split("/").map(decodeURIComponent), query };
  } catch {
    return { parts: [route], query }; // a link that was cut inside an escape
  }
}

/** The link to this page with some of its query changed. */
export const changed = (query) => link(here().parts, { ...here().query, ...query });

/** Change the address without adding to the history. */
export const setQuery = (query) => history.replaceState(history.state, "", changed(query));

/** The first `step` items, in what `wrap` makes of them, and a button for more. The address keeps how many show. */
export function unfolding(key, items, step, wrap) {
  const shown = () => Math.max(step, parseInt(here().query[key]) || 0);
  const onclick = () => {
    setQuery({ [key]: shown() * 4 });
    dispatchEvent(new Event("unfold"));
  };
  const left = items.length - shown();
  return [wrap(items.slice(0, shown())), left > 0 && h("button.more", { onclick }, `Show more (${count(left)} left)`)];
}

/** One small square for each rollout of a task. */
export const rolloutLinks = (runId, rollouts, current) =>
  h(
    "span.squares",
    rollouts.map(([logId, index, state]) => {
      const label = `Rollout ${index}: ${words(state)}`;
      const marks = { "data-tone": state, title: label, "aria-label": label, "aria-current": logId === current };
      return h("a", { href: link(["run", runId, logId]), ...marks }, index);
    }),
  );
