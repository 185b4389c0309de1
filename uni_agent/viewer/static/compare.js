// Two runs, paired by task.
import { bars, meter, range } from "./charts.js";
import { card, empty, fact, fill, h, inSteps, longText, notice, table } from "./dom.js";
import { count, percent, points, several } from "./format.js";
import { link, rolloutLinks } from "./links.js";

const VERDICTS = {
  better: "B is better than A, at the 5% level.",
  worse: "B is worse than A, at the 5% level.",
  undecided: "Chance could explain this, at the 5% level. That does not show that the runs are equal.",
};

export function comparePage(a, b) {
  const element = h(".page");
  const named = (label, id) => [h("span.side", label), h("a", { href: link(["run", id]) }, id)];

  function tasks(title, names, links) {
    const row = (name) => [name, rolloutLinks(a, links[name].a), rolloutLinks(b, links[name].b)];
    const list = inSteps(names, 25, (some) => table(["Task", "A", "B"], some.map(row)));
    return card(title, several(names.length, "task"), names.length ? list : empty("None."));
  }

  const update = (data) =>
    fill(
      element,
      h(
        "header.title",
        h("h1", named("A", a), h("span.muted", "→"), named("B", b)),
        h("a.button", { href: link(["compare", b, a]) }, "Swap"),
      ),
      data.notes.length > 0 && notice(data.notes.map((note) => h("span", note))),
      h(".cards", difference(data), rates(data)),
      card("What differs in the manifests", "", manifests(data.manifest)),
      h(".cards.tops", tasks("Gained", data.gained, data.links), tasks("Lost", data.lost, data.links)),
    );

  return { element, crumbs: [["Compare"]], api: ["compare", a, b], update };
}

function difference({ delta, ci95, paired, verdict }) {
  const most = Math.ceil(Math.max(...ci95.map(Math.abs)) * 20) / 20;
  return card(
    "B minus A",
    `over ${several(paired, "paired task")}`,
    h(".score", h("strong", points(delta)), h("span", `points, 95% interval ${ci95.map(points).join(" to ")}`)),
    range(delta, ci95, { least: -most, most, labels: [points(-most), "0", points(most)] }),
    h("p.verdict", { "data-tone": verdict }, VERDICTS[verdict]),
  );
}

function rates({ a, b, p_value, gained, lost, paired }) {
  const bar = (label, side) => ({
    label: `${label}  ${side.name}`,
    bar: meter(side.paired_rate, "model"),
    text: percent(side.paired_rate),
  });
  return card(
    "Resolve rate",
    "on the paired tasks",
    bars([bar("A", a), bar("B", b)]),
    h(
      ".facts",
      fact("Paired test", p_value < 1e-4 ? "p < 0.0001" : `p = ${+p_value.toPrecision(3)}`),
      fact("Gained", count(gained.length)),
      fact("Lost", count(lost.length)),
      fact("Unchanged", count(paired - gained.length - lost.length)),
    ),
    h(
      "p.foot",
      `Over all that each run planned, A resolved ${percent(a.resolve_rate)} and B ${percent(b.resolve_rate)}.`,
    ),
  );
}

function manifests(differences) {
  if (!differences?.length) return empty(differences ? "Nothing." : "A run has no manifest.");
  const value = (text) => (text == null ? h("span.muted", "not set") : longText("pre.bare", text, 4));
  return table(
    ["Setting", "A", "B"],
    differences.map((each) => [h("code", each.key), value(each.a), value(each.b)]),
  );
}
