// A training run: curves over its steps, and a table whose lines lead to each step's own page.
import { withoutEscapes } from "./ansi.js";
import { card, empty, h, notice, table } from "./dom.js";
import { badge, count, date, fixed, percent, several, words } from "./format.js";
import { link, unfolding } from "./links.js";

const decimal = (value) => fixed(value, 3);
const CURVES = [
  ["Reward", (step) => step.reward, decimal],
  ["Resolved", (step) => step.resolve_rate_graded, percent],
  ["Errors", (step) => step.counts.error / step.rollouts, percent],
  ["No variance", (step) => step.no_variance, percent],
  ["Turns", (step) => step.turns.mean, (value) => fixed(value, 1)],
  ["Length in tokens", (step) => step.trajectory_tokens.mean, count],
];
const PARTITIONS = { train: ["training", "model"], val: ["validation", "resolved"] }; // each one's name and tone
const HEADS = ["Step", ">Rollouts", ">Reward", ">No variance", ">Turns", ">Sampled", ">Length", "Stop reasons", "Errors"];

export function training(run) {
  const steps = run.by_step;
  const facts = [`Training of ${run.model}`, several(run.planned, "rollout"), `started ${date(run.started_at)}`];
  const lines = (some) => table(HEADS, some.map(line.bind(null, run.run_id)));
  return [
    h("header.title", h("", h("h1", run.run_id, badge(run.state)), h("p.muted", facts.join(" · ")))),
    run.stopped && notice(`The run stopped early: ${withoutEscapes(run.stopped)}`),
    steps.length > 0 && h(".cards.curves", CURVES.map(curve.bind(null, steps))),
    h(
      "section.card.flush.steps",
      h("header", h("h2", "Steps"), h("span.muted", "Newest first. Errors are in no mean.")),
      steps.length ? unfolding("steps", steps.toReversed(), 100, lines) : empty("No prompt has ended yet."),
    ),
  ];
}

function line(runId, step) {
  const href = (query) => link(["run", `${runId}@${step.name}`], query);
  const counted = (counts, key) =>
    Object.entries(counts).map(([name, times]) =>
      h("", h("a.nowrap", { href: href({ [key]: name }) }, `${count(times)} ${words(name)}`)),
    );
  return [
    h("a.strong.nowrap", { href: href() }, step.name),
    count(step.rollouts),
    decimal(step.reward),
    percent(step.no_variance),
    fixed(step.turns.mean, 1),
    count(step.sampled_tokens.mean),
    count(step.trajectory_tokens.mean),
    counted(step.stop_reasons, "stop_reason"),
    counted(step.errors, "error_kind"),
  ];
}

function curve(steps, [title, value, format]) {
  const known = steps.filter((step) => Number.isFinite(value(step)));
  const values = known.map(value);
  const low = values.reduce((a, b) => Math.min(a, b), 0);
  const high = values.reduce((a, b) => Math.max(a, b), 0) || 1;
  const [first, last] = [steps[0].step, steps.at(-1).step];
  const x = (step) => (100 * (step.step - first)) / (last - first || 1);
  const y = (step) => 100 - (100 * (value(step) - low)) / (high - low);
  const plot = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title });
  const keys = [];
  for (const [partition, [name, tone]] of Object.entries(PARTITIONS)) {
    const own = known.filter((step) => step.partition === partition);
    if (!own.length) continue;
    const points = own.map((step) => `${x(step)},${y(step)}`);
    const dots = own.length > 50 ? "" : points.map((point) => `M${point}h0`).join("");
    plot.append(svg("polyline", { points: points.join(" "), "data-tone": tone }));
    plot.append(svg("path", { d: dots, "data-tone": tone }));
    keys.push(h("span", { "data-tone": tone }, h("span.name", name), format(value(own.at(-1)))));
  }
  const axis = h(".axis", h("span", `step ${count(first)}`), h("span"), h("span", count(last)));
  return card(title, `${format(low)} to ${format(high)}`, h(".curve", plot, axis), h(".keys", keys));
}

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
