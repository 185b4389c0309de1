// The list of runs, and the choice of two to compare.
import { outcomeParts, stack } from "./charts.js";
import { empty, h, notice, table } from "./dom.js";
import { badge, count, date, percent } from "./format.js";
import { link } from "./links.js";
import { redraw } from "./redraw.js";

export function runsPage() {
  const [folder, list] = [h("p.muted"), h("")];
  const chosen = new Set();
  let runs = [];
  const onclick = () => {
    const ids = runs.map((run) => run.run_id).filter((id) => chosen.has(id));
    location.hash = link(["compare", ...ids.reverse()]); // the older is the baseline
  };
  const button = h("button.primary", { onclick, disabled: "" }, "Tick two to compare");

  function tick(id) {
    const onchange = () => {
      if (!chosen.delete(id)) chosen.add(id);
      button.disabled = chosen.size !== 2;
      button.textContent = button.disabled ? "Tick two to compare" : "Compare";
    };
    return h("input", {
      type: "checkbox",
      "aria-label": `Choose ${id}`,
      checked: chosen.has(id) ? "" : null,
      onchange,
    });
  }

  const row = (run) => [
    tick(run.run_id),
    [h("a.strong", { href: link(["run", run.run_id]) }, run.run_id), h(".muted.small", run.model ?? "no model")],
    badge(run.state),
    h("span.nowrap", date(run.started_at)),
    `${count(run.num_prompts)} × ${run.n}`,
    stack(outcomeParts(run.counts)),
    count(run.counts.error),
    [h("strong", percent(run.resolve_rate)), h(".muted.small", run.ci95.map(percent).join(" to "))],
  ];

  function update(data) {
    runs = data.runs.sort((a, b) => b.started_at - a.started_at);
    redraw(folder, data.log_dir);
    button.hidden = runs.length < 2;
    const heads = ["", "Run", "State", "Started", ">Tasks × n", "Outcomes", ">Errors", ">Resolve rate"];
    const none = empty("No runs yet. One that is started with this --log-dir appears here.");
    redraw(
      list,
      data.unread.map((text) => notice(text)),
      h(".card.flush", runs.length ? table(heads, runs.map(row)) : none),
    );
  }

  const element = h(".page", h("header.title", h("", h("h1", "Runs"), folder), button), list);
  return { element, crumbs: [], api: ["runs"], update, keepsPlace: true };
}
