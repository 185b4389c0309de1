// A unified diff, in colour and with line numbers.
import { h, inSteps } from "./dom.js";
import { count } from "./format.js";

const LINES_AT_ONCE = 600;

export function diff(text) {
  return inSteps(parse(text), 20, (files) => h(".page", files.map(file)));
}

function file({ name, lines }) {
  const total = (kind) => count(lines.filter((line) => line.kind === kind).length);
  const line = ({ kind, text, old, fresh }) =>
    h(`.line.${kind}`, h("span.at", old), h("span.at", fresh), h("span.code", text));
  return h(
    "details.card.flush.diff",
    { open: "" },
    h("summary", h("code", name), h("span.plus", `+${total("added")}`), h("span.minus", `−${total("removed")}`)),
    inSteps(lines, LINES_AT_ONCE, (some) => some.map(line)),
  );
}

/** A hunk's header says how long it is, so a removed "-- x" is never taken for the header of a file. */
function parse(text) {
  const files = [];
  let [old, fresh, oldLeft, freshLeft, binary] = [0, 0, 0, 0, false];
  const put = (kind, line, numbers) => {
    if (!files.length) files.push({ name: "Before the first file", lines: [] });
    files.at(-1).lines.push({ kind, text: line, ...numbers });
  };
  for (const line of text.replace(/\n$/, "").split("\n")) {
    const hunk = line.match(/^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@/);
    if (line.startsWith("diff --git ")) {
      files.push({ name: nameOf(line), lines: [], named: true });
      [oldLeft, freshLeft, binary] = [0, 0, false];
    } else if (hunk) {
      [old, oldLeft, fresh, freshLeft] = hunk.slice(1).map((number) => Number(number ?? 1));
      put("hunk", line);
    } else if (line[0] === "+" && freshLeft > 0) {
      put("added", line, { fresh: fresh++ });
      freshLeft--;
    } else if (line[0] === "-" && oldLeft > 0) {
      put("removed", line, { old: old++ });
      oldLeft--;
    } else if (line[0] !== "\\" && oldLeft > 0 && freshLeft > 0) {
      put("same", line, { old: old++, fresh: fresh++ });
      oldLeft--;
      freshLeft--;
    } else if (line === "GIT binary patch") {
      binary = true;
      put("note", "Binary content, not shown");
    } else if (line.startsWith("--- ") && !files.at(-1)?.named) {
      files.push({ name: line.slice(4).replace(/^a\//, ""), lines: [] });
    } else if (!binary && !/^(index|---|\+\+\+) /.test(line)) {
      put("note", line);
    }
  }
  return files;
}

function nameOf(header) {
  const names = header.slice("diff --git ".length);
  return names.match(/^"?a\/(.*?)"? "?b\/\1"?$/s)?.[1] ?? names;
}
