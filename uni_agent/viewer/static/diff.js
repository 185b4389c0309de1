// A unified diff, in colour and with line numbers.
import { h, inSteps, longText } from "./dom.js";
import { count, several } from "./format.js";

const LINES_AT_ONCE = 600;
const MOST_LINES = 30_000; // of one file. Those after them are only counted.
const C_ESCAPES = { a: "\x07", b: "\b", f: "\f", n: "\n", r: "\r", t: "\t", v: "\v" };

export function diff(text) {
  const files = parse(text);
  const total = (kind) => files.reduce((sum, each) => sum + each[kind], 0);
  return [
    h("p.diff-total", several(files.length, "file"), counts(total("added"), total("removed"))),
    inSteps(files, 20, (some) => h(".page", some.map(file))),
  ];
}

const counts = (added, removed) => [h("span.plus", `+${count(added)}`), h("span.minus", `−${count(removed)}`)];

function file({ name, lines, added, removed, leftOut }) {
  const line = ({ kind, text, old, fresh }) =>
    h(`.line.${kind}`, h("span.at", old), h("span.at", fresh), longText("span.code", text));
  const rest = `${several(leftOut, "more line")} can be read in patch.diff, under “Log and files”.`;
  return h(
    "details.card.flush.diff",
    { open: "" },
    h("summary", h("code", name), counts(added, removed)),
    inSteps(lines, LINES_AT_ONCE, (some) => some.map(line)),
    leftOut > 0 && line({ kind: "note", text: rest }),
  );
}

/** The files of a patch, each with its name, its first lines and its counts. */
function parse(text) {
  const files = [];
  const begin = (name) => files.push({ name, lines: [], added: 0, removed: 0, leftOut: 0 });
  for (const line of classify(text)) {
    if (line.kind === "file") begin(line.text);
    else if (!files.length) begin("Before the first file");
    const last = files.at(-1);
    if (line.kind === "file" || line.kind === "name") last.name = line.text;
    else if (last.lines.length < MOST_LINES) last.lines.push(line);
    else last.leftOut++;
    if (line.kind === "added" || line.kind === "removed") last[line.kind]++;
  }
  return files;
}

/** A hunk's header says how long it is, so a removed "-- x" is never taken for the header of a file. */
function* classify(text) {
  let [old, fresh, oldLeft, freshLeft, binary, fromGit, source] = [0, 0, 0, 0, false, false, ""];
  for (const line of text.replace(/\n$/, "").split("\n")) {
    const hunk = line.match(/^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@/);
    if (line.startsWith("diff --git ")) {
      [oldLeft, freshLeft, binary, fromGit] = [0, 0, false, true];
      yield { kind: "file", text: gitName(line.slice("diff --git ".length)) };
    } else if (hunk) {
      [old, oldLeft, fresh, freshLeft] = hunk.slice(1).map((number) => Number(number ?? 1));
      yield { kind: "hunk", text: line };
    } else if (line[0] === "+" && freshLeft > 0) {
      freshLeft--;
      yield { kind: "added", text: line, fresh: fresh++ };
    } else if (line[0] === "-" && oldLeft > 0) {
      oldLeft--;
      yield { kind: "removed", text: line, old: old++ };
    } else if (line[0] !== "\\" && oldLeft > 0 && freshLeft > 0) {
      [oldLeft, freshLeft] = [oldLeft - 1, freshLeft - 1];
      yield { kind: "same", text: line, old: old++, fresh: fresh++ };
    } else if (line === "GIT binary patch") {
      binary = true;
      yield { kind: "note", text: "Binary content, not shown" };
    } else if (/^(rename|copy) (from|to) /.test(line)) {
      const [, how, end, name] = line.match(/^(\w+) (\w+) (.*)/s);
      if (end === "from") source = unquote(name);
      else yield { kind: "name", text: `${source} → ${unquote(name)}${how === "copy" ? " (copy)" : ""}` };
    } else if (/^(---|\+\+\+) /.test(line)) {
      const name = unquote(line.slice(4).split("\t")[0]).replace(/^[ab]\//, "");
      if (!fromGit && line[0] === "-") yield { kind: "file", text: name };
      else if (!fromGit && name !== "/dev/null") yield { kind: "name", text: name };
    } else if (!binary && !line.startsWith("index ")) {
      yield { kind: "note", text: line };
    }
  }
}

/** The header holds one name twice, which may have spaces. A file that moved is named by the lines that follow. */
const gitName = (names) => unquote(names.slice(Math.floor(names.length / 2) + 1)).replace(/^b\//, "");

/** Git quotes an unusual name as a C string, with its bytes outside ASCII in octal. */
function unquote(name) {
  if (!name.startsWith('"')) return name;
  const bytes = (octal) => Uint8Array.from(octal.match(/\d+/g), (digits) => parseInt(digits, 8));
  const plain = (_, octal, letter) => (octal ? new TextDecoder().decode(bytes(octal)) : (C_ESCAPES[letter] ?? letter));
  return name.slice(1, -1).replace(/((?:\\[0-7]{3})+)|\\(.)/g, plain);
}
