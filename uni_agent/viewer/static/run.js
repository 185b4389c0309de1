// A run: its score, its charts, its errors and its rollouts.
import { withoutEscapes } from "./ansi.js";
import { PHASES, bars, breakdown, meter, outcomeParts, range, stack, timeParts } from "./charts.js";
import { card, fact, fill, h, inSteps, longText, notice, table } from "./dom.js";
import { badge, compact, count, date, dollars, duration, percent, several, words } from "./format.js";
import { link, unfolding } from "./links.js";
import { redraw } from "./redraw.js";
import { conversationSearch } from "./search.js";
import { rolloutTable } from "./table.js";
import { training } from "./training.js";

const MOST_BARS = 12;

export function runPage(runId) {
  const [top, bottom, manifest] = [h(".page"), h(".cards"), h("details.card")];
  const rollouts = rolloutTable(runId);
  const filtered = (query) => link(["run", runId], query);
  const conversations = conversationSearch(runId, rollouts.rowOf);
  let aboutText;

  function update(answer) {
    const { figures: run, about } = answer;
    if (run.training) return redraw(element, training(run));
    const counts = { ...run.counts, running: 0, pending: 0, error: 0 };
    for (const { outcome } of rollouts.receive(answer)) {
      if (["running", "pending", "error"].includes(outcome)) counts[outcome] += 1;
    }
    const outcomes = outcomeParts(counts).map((part) => ({ ...part, href: filtered({ outcome: part.tone }) }));
    redraw(
      top,
      title(run),
      run.stopped && notice(`The run stopped early: ${withoutEscapes(run.stopped)}`),
      h(
        ".cards",
        score(run),
        card("Outcomes", several(run.planned, "rollout"), breakdown(outcomes), retries(run, filtered)),
        time(run),
      ),
      run.errors.length > 0 && errors(run, filtered),
    );
    rollouts.update();
    conversations.update();
    redraw(bottom, failures(run, filtered), repositories(run, filtered), endings(run, filtered), usage(run), cost(run));
    if (aboutText === (aboutText = JSON.stringify(about))) return;
    const settings = flatten(about).map(([key, value]) => [h("code", key), longText("pre.bare", value, 6)]);
    fill(
      manifest,
      h("summary", "Manifest"),
      inSteps(settings, 200, (some) => table(["Setting", "Value"], some)),
    );
  }

  const element = h(".page", top, rollouts.element, conversations.element, bottom, manifest);
  const [parent, step] = runId.split("@"); // a step of a training run is shown as a run of its own
  const crumbs = step ? [[parent, link(["run", parent])], [step]] : [[runId]];
  return { element, crumbs, api: ["run", runId], update, keepsPlace: true };
}

function title(run) {
  const facts = [
    run.model && `Model ${run.model}`,
    `${several(run.num_prompts, "task")} × ${several(run.n, "rollout")}`,
    `started ${date(run.started_at)}`,
    run.running_seconds > 0 && `${run.state === "running" ? "has run" : "ran"} for ${duration(run.running_seconds)}`,
    run.launches > 1 && `${count(run.launches)} launches`,
  ];
  return h(
    "header.title",
    h("", h("h1", run.run_id, badge(run.state)), h("p.muted", facts.filter(Boolean).join(" · "))),
  );
}

function score(run) {
  const open = run.planned - run.graded;
  return card(
    "Resolve rate",
    `${count(run.counts.resolved)} of ${count(run.planned)}`,
    h(
      ".score",
      h("strong", percent(run.resolve_rate)),
      h("span", `95% interval ${run.ci95.map(percent).join(" to ")}`),
    ),
    range(run.resolve_rate, run.ci95),
    h(
      ".facts",
      fact("Of those graded", percent(run.resolve_rate_graded)),
      run.n > 1 && fact(`pass@${run.n}`, percent(run.pass_at_k[run.n])),
      fact("Tokens", compact(run.prompt_tokens.sum + run.completion_tokens.sum)),
    ),
    run.model === "scripted" && h("p.foot", "The replies were scripted: this is no model's score."),
    open > 0 && h("p.foot", `The rate counts ${several(open, "rollout")} with no verdict as unresolved.`),
  );
}

function retries(run, filtered) {
  const text = `${several(run.retried_verdicts, "verdict")} needed a retry`;
  return h(
    "p.foot",
    run.retried_verdicts ? h("a", { href: filtered({ retried: "yes" }) }, text) : "No verdict needed a retry.",
  );
}

function time({ seconds }) {
  const means = Object.fromEntries(PHASES.map((phase) => [phase, seconds[phase].mean]));
  const share = (phase) => (seconds.total.sum ? seconds[phase].sum / seconds.total.sum : null);
  const parts = timeParts(means).map((part) => ({ ...part, share: share(part.tone) }));
  return card("Where the time went", `${duration(seconds.total.mean)} per rollout`, breakdown(parts));
}

function errors(run, filtered) {
  const cause = ({ cause: id, count: times, message }) =>
    h(
      ".cause",
      h("a.number", { href: filtered({ cause: id }) }, several(times, "rollout")),
      h("pre", withoutEscapes(message)),
    );
  const group = ({ kind, count: times, mend, causes }) =>
    h(
      ".error-group",
      h(
        "",
        h("a.strong", { href: filtered({ error_kind: kind }) }, `${words(kind)} (${count(times)})`),
        h("p.muted.small", mend),
      ),
      h(
        "",
        unfolding(`causes_${kind}`, causes, 10, (some) => some.map(cause)),
      ),
    );
  const next = run.run_id.includes("@") ? "The trainer did not get them." : "Resuming the run tries them again.";
  return card("Errors by cause", `These have no verdict. ${next}`, run.errors.map(group));
}

function failures(run, filtered) {
  const unresolved = run.graded - run.counts.resolved;
  const rows = run.failures.map(({ group, meaning, count: times }) => ({
    label: meaning,
    href: filtered({ failures: group }),
    bar: meter(times / unresolved, "wrong_answer"),
    text: count(times),
  }));
  const note = h("p.foot", "A rollout may be in several groups.");
  return rows.length > 0 && card("Why unresolved", several(unresolved, "rollout"), bars(rows), note);
}

function cost({ usage: used, graded, counts }) {
  if (!used.prompt_tokens && used.cost == null) return null;
  const each = (label, number) => used.cost > 0 && number > 0 && fact(label, dollars(used.cost / number, 4));
  const shares = [each("Per verdict", graded), each("Per resolved rollout", counts.resolved)];
  return card(
    "Cost",
    "of all attempts",
    used.cost != null && h(".facts", fact("In all", dollars(used.cost)), shares),
    h(
      ".facts",
      fact("Prompt tokens", count(used.prompt_tokens)),
      fact("Of those cached", count(used.cached_tokens)),
      fact("Output tokens", count(used.completion_tokens)),
    ),
    used.cost == null && h("p.foot", "The cost in dollars is not known, because the run was given no prices."),
  );
}

function repositories(run, filtered) {
  if (!run.repositories.some((group) => group.repo)) return null;
  const rows = run.repositories.slice(0, MOST_BARS).map(({ repo, planned, counts }) => ({
    label: repo ?? "(none)",
    href: repo && filtered({ repo }),
    bar: stack(outcomeParts(counts)),
    text: `${count(counts.resolved)} / ${count(planned)}`,
  }));
  const all = run.repositories.length;
  return card("By repository", all > MOST_BARS ? `the ${MOST_BARS} largest of ${count(all)}` : "resolved", bars(rows));
}

function endings(run, filtered) {
  const stops = run.stop_reasons.map(({ stop_reason, count: times, counts }) => ({
    label: words(stop_reason),
    href: stop_reason && filtered({ stop_reason }),
    bar: stack(outcomeParts(counts)),
    text: `${count(counts.resolved)} / ${count(times)}`,
  }));
  const flagged = Object.entries(run.flags).map(([flag, times]) => ({
    label: words(flag),
    href: filtered({ flags: flag }),
    bar: meter(times / run.planned, "timeout"),
    text: count(times),
  }));
  return (
    stops.length > 0 &&
    card("Why the agent stopped", "resolved", bars(stops), flagged.length > 0 && [h("h3", "Flags"), bars(flagged)])
  );
}

function usage(run) {
  const labels = { steps: "steps", prompt_tokens: "tokens in", completion_tokens: "tokens out" };
  const rows = Object.entries(labels).map(([name, label]) => [
    label,
    ...["sum", "median", "max"].map((figure) => count(run[name][figure])),
  ]);
  const passes = Object.entries(run.pass_at_k)
    .filter(([k]) => run.n <= 8 || +k === run.n || (k & (k - 1)) === 0)
    .map(([k, rate]) => ({ label: `pass@${k}`, bar: meter(rate, "model"), text: percent(rate) }));
  return card(
    "Usage",
    "of last attempts",
    table(["", ">Sum", ">Median", ">Most"], rows),
    run.n > 1 && [h("h3", "pass@k"), bars(passes)],
  );
}

function flatten(value, key = "") {
  if (value?.constructor !== Object || !Object.keys(value).length) return [[key, value]];
  return Object.entries(value).flatMap(([name, inner]) => flatten(inner, key ? `${key}.${name}` : name));
}
