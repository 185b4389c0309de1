// Two runs, paired by task.
import { bars, meter, range } from "./charts.js";
import { card, empty, fact, h, notice, table } from "./dom.js";
import { count, percent, points, several, significant } from "./format.js";
import { link, rolloutLinks, unfolding } from "./links.js";
import { redraw, sharedEnds } from "./redraw.js";

const CONTEXT = 80; // characters shown on each side of a difference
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
    const list = unfolding(title.toLowerCase(), names, 25, (some) => table(["Task", "A", "B"], some.map(row)));
    return card(title, several(names.length, "task"), names.length ? list : empty("None."));
  }

  const update = (data) =>
    redraw(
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

  return { element, crumbs: [["Compare"]], api: ["compare", a, b], update, keepsPlace: true };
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
      fact("Paired test", p_value < 1e-4 ? "p < 0.0001" : `p = ${significant(p_value)}`),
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
  const row = ({ key, a, b }) => {
    const areTexts = [a, b].every((json) => json?.startsWith('"'));
    if (areTexts) [a, b] = [JSON.parse(a), JSON.parse(b)];
    return [h("code", key), setting(a, b), setting(b, a)];
  };
  return table(["Setting", "A", "B"], differences.map(row));
}

/** A value with what differs from the other marked. Long stretches that both have are left out until it is unfolded. */
function setting(text, other) {
  if (text == null) return h("span.muted", "not set");
  const parts = differingParts(text, other ?? "");
  const shown = parts.map((part, at) => (at % 2 ? h("mark", part) : shorten(part)));
  const isCut = parts.some((part, at) => at % 2 === 0 && shown[at] !== part);
  return [h("pre.setting", shown), isCut && h("details", h("summary.small", "Whole value"), h("pre.setting", text))];
}

const shorten = (text) => (text.length > 3 * CONTEXT ? `${text.slice(0, CONTEXT)} […] ${text.slice(-CONTEXT)}` : text);

/** The text in parts that the other has and lacks, in turn. It starts and ends with a part that both have. */
function differingParts(text, other) {
  const [start, end] = text.length > CONTEXT ? sharedEnds(text, other) : [0, 0]; // a short value is marked whole
  const middle = (whole) => whole.slice(start, whole.length - end).split(/(?<=\n)/);
  const [lines, others] = [middle(text), new Set(middle(other))];
  const areOnlyMoved = lines.every((line) => others.has(line));
  const parts = [text.slice(0, start)];
  for (const line of lines) {
    if (others.has(line) && !areOnlyMoved) parts[parts.length - 1] += line;
    else parts.push(line, "");
  }
  parts[parts.length - 1] += text.slice(text.length - end);
  return parts;
}
