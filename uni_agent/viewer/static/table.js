// The table of a run's rollouts. All rows are filtered and sorted in memory, and one page of them is drawn.
import { withoutEscapes } from "./ansi.js";
import { empty, fill, h } from "./dom.js";
import { OUTCOMES, badge, compact, count, dollars, duration, flags, words } from "./format.js";
import { here, link, setQuery } from "./links.js";
import { redraw } from "./redraw.js";

const PAGE = 25;
const FILTERS = {
  outcome: "outcome",
  repo: "repository",
  stop_reason: "stop reason",
  error_kind: "error",
  cause: "cause",
  failures: "failure",
  flags: "flag",
};
const COLUMNS = [
  ["instance_id", "Task"],
  ["outcome", "Outcome"],
  ["why", "How it ended"],
  ["attempts", "Attempts", count],
  ["steps", "Steps", count],
  ["tokens", "Tokens", compact],
  ["seconds", "Time", duration],
  ["cost", "Cost", dollars],
];
const byName = new Intl.Collator("en", { numeric: true }).compare;

export function rolloutTable(runId) {
  let rows = [];
  let sorted = {};
  let source, page;
  const byLogId = new Map(); // in the order of the run's plan
  const set = (query) => {
    setQuery({ page: "", ...query });
    draw();
  };
  const control = (selector, key, properties) =>
    h(selector, { name: key, oninput: (event) => set({ [key]: event.target.value }), ...properties });
  const search = control("input", "q", {
    type: "search",
    placeholder: "Search tasks, errors, flags",
    "aria-label": "Search",
  });
  const selects = Object.entries(FILTERS).map(([key, label]) => control("select", key, { "aria-label": label }));
  const retried = control("select", "retried", { "aria-label": "attempts" });
  fill(retried, h("option", { value: "" }, "Any attempts"), h("option", { value: "yes" }, "Retried verdicts"));
  const controls = [search, ...selects, retried];
  const [body, pager] = [h(".scroll"), h("footer.pager")];
  const element = h(
    "section.card.flush.rollouts",
    h("header", h("h2", "Rollouts"), h(".filters", controls)),
    body,
    pager,
  );

  /** Take in the server's rows, and return the table's. A `partial` answer has only those that have changed. */
  function receive({ columns, rows: lists, partial }) {
    if (source === lists) return rows;
    if (!partial) byLogId.clear();
    for (const row of lists.map((list) => toRow(columns, list))) byLogId.set(row.log_id, row);
    [source, rows, sorted] = [lists, [...byLogId.values()], {}];
    return rows;
  }

  function update() {
    retried.hidden = !here().query.retried && !rows.some((row) => row.attempts > 1);
    offerChoices();
    draw();
  }

  function offerChoices() {
    for (const select of selects) {
      const labels = choices(rows, select.name);
      const chosen = here().query[select.name];
      if (chosen && !labels.has(chosen)) labels.set(chosen, words(chosen));
      const offered = [...labels].sort((a, b) => byName(a[1], b[1]));
      const options = offered.map(([value, label]) => h("option", { value }, label));
      redraw(select, h("option", { value: "" }, `Any ${FILTERS[select.name]}`), options);
      select.hidden = !labels.size;
    }
  }

  function draw() {
    const { query } = here();
    for (const each of controls) if (each.value !== (query[each.name] ?? "")) each.value = query[each.name] ?? "";
    const order = query.sort ?? "";
    if (sorted.order !== order) sorted = { order, rows: sort(rows, order) };
    const found = sorted.rows.filter(matcher(query));
    page = Math.max(1, Math.min(parseInt(query.page) || 1, Math.ceil(found.length / PAGE)));
    const shown = found.slice((page - 1) * PAGE, page * PAGE);
    const many = rows.some((row) => row.rollout_index > 0);
    const columns = rows.some((row) => row.cost != null) ? COLUMNS : COLUMNS.slice(0, -1);
    const lines = h("tbody", shown.map(line.bind(null, runId, columns, many)));
    redraw(body, found.length ? h("table", h("thead", heads(columns, set)), lines) : empty("No rollout matches."));
    const turn = (label, by, can) =>
      h("button", { onclick: () => set({ page: page + by }), disabled: can ? null : "" }, label);
    const span =
      found.length > PAGE ? `${count((page - 1) * PAGE + 1)}–${count((page - 1) * PAGE + shown.length)} of ` : "";
    redraw(
      pager,
      h(
        "span.muted",
        span + count(found.length),
        found.length < rows.length ? ` matching, of ${count(rows.length)}` : " in all",
      ),
      found.length < rows.length && h("a", { href: link(["run", runId], { sort: order, place: "Rollouts" }) }, "Clear filters"),
      found.length > PAGE &&
        h("span.turns", turn("Previous", -1, page > 1), turn("Next", 1, page * PAGE < found.length)),
    );
  }

  return { element, receive, update, rowOf: (logId) => byLogId.get(logId) };
}

/** The values that a filter can take, each with its label. A cause is chosen in the card of errors, so only that one is. */
function choices(rows, key) {
  const labels = new Map();
  if (key === "cause") {
    const example = here().query.cause && rows.find((row) => row.cause === here().query.cause);
    return example ? labels.set(example.cause, example.error?.slice(0, 100) ?? example.cause) : labels;
  }
  const add = (value) => value == null || labels.has(value) || labels.set(value, key === "repo" ? value : words(value));
  for (const row of rows) Array.isArray(row[key]) ? row[key].forEach(add) : add(row[key]);
  return labels;
}

function toRow(columns, list) {
  const row = {};
  columns.forEach((name, at) => (row[name] = list[at]));
  row.error = withoutEscapes(row.error);
  row.why = row.error_kind ?? row.stop_reason ?? "";
  return row;
}

function matcher(query) {
  const terms = words(query.q ?? "")
    .toLowerCase()
    .split(/\s+/)
    .filter(Boolean);
  const keys = Object.keys(FILTERS).filter((key) => query[key]);
  const text = (row) =>
    (row.text ??= words(
      [row.instance_id, row.repo, row.outcome, row.why, row.error, row.flags].join("\n"),
    ).toLowerCase());
  return (row) =>
    keys.every((key) => (Array.isArray(row[key]) ? row[key].includes(query[key]) : row[key] === query[key])) &&
    (!query.retried || (row.attempts > 1 && row.outcome !== "error")) &&
    terms.every((term) => text(row).includes(term));
}

function sort(rows, order) {
  const [key, sign] = order.startsWith("-") ? [order.slice(1), -1] : [order, 1];
  const column = COLUMNS.find(([name]) => name === key);
  if (!column) return rows;
  const rank = key === "outcome" ? (row) => OUTCOMES.indexOf(row.outcome) : column[2] && ((row) => row[key] ?? -1);
  return rows.toSorted((a, b) => sign * (rank ? rank(a) - rank(b) : byName(a[key], b[key])));
}

function heads(columns, set) {
  const order = () => here().query.sort;
  const head = ([key, label, numeric]) => {
    const [first, second] = numeric ? [`-${key}`, key] : [key, `-${key}`];
    const direction = order() === key ? "ascending" : order() === `-${key}` ? "descending" : null;
    const button = h("button", { onclick: () => set({ sort: order() === first ? second : first }) }, label);
    return h(numeric ? "th.number" : "th", { "aria-sort": direction }, button);
  };
  return h("tr", columns.map(head));
}

function line(runId, columns, many, row) {
  const ended = !["running", "pending"].includes(row.outcome);
  const name = h("a.strong", { href: link(["run", runId, row.log_id]) }, row.instance_id);
  return h(
    "tr",
    h("td", name, many && h("span.muted", ` #${row.rollout_index}`)),
    h("td", badge(row.outcome)),
    h("td", h("span.muted", { title: row.error }, words(row.why)), flags(row.flags)),
    columns.slice(3).map(([key, , format]) => h("td.number", ended ? format(row[key]) : "")),
  );
}
