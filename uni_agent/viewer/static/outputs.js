// The tabs of a rollout that show its tests and its logs.
import { withoutEscapes } from "./ansi.js";
import { card, empty, h, inSteps, longText, notice, stamped, table } from "./dom.js";
import { count, size } from "./format.js";

const LOG_AT_FIRST = 2 ** 20; // bytes from a log's end
const LOG_AT_MOST = 8 * 2 ** 20; // as it grows while it is open

const TESTS_TIMED_OUT =
  "The tests timed out: they were stopped at the task's eval_timeout, so the rollout is not resolved.";
const AGENT_TIMED_OUT = "The agent was stopped at its run_timeout, and its work until then did not resolve the task.";

/** Which time limit gave the record its outcome, if one did. */
export const timeoutReason = (record) =>
  record?.outcome === "timeout" && (record.stop_reason === "run_timeout" ? AGENT_TIMED_OUT : TESTS_TIMED_OUT);

export async function tests(folder, { starts, record }) {
  const { failed_tests: failed, timed_out: timedOut, ...details } = (await folder.json("grade.json")) ?? {};
  const names = (some) =>
    h(
      "ul.failed",
      some.map((name) => h("li", String(name))),
    );
  const rows = Object.entries(details).filter(([, value]) => value != null && lines(value) !== "");
  const setting = ([name, value]) => [h("code", name), longText("pre.bare", withoutEscapes(lines(value)), 5)];
  const failures = () => (failed.length ? inSteps(failed, 30, names) : empty("None."));
  return [
    (timedOut || timeoutReason(record) === TESTS_TIMED_OUT) &&
      notice("The tests timed out, so their output ends where they were stopped."),
    Array.isArray(failed) &&
      stamped(folder.stamp(["grade.json"]), card("Failed tests", count(failed.length), failures())),
    rows.length > 0 && card("Grade", "", table(["Detail", "Value"], rows.map(setting))),
    folder.has("test_output.txt") && (await logCard(folder, "test_output.txt", "Test output", starts)),
  ];
}

/** A list or a mapping takes a line for each entry. */
function lines(value) {
  const text = (each) => (typeof each === "string" ? each : JSON.stringify(each));
  if (typeof value !== "object") return text(value);
  return Object.entries(value)
    .map(([key, each]) => (Array.isArray(value) ? "" : `${key}: `) + text(each))
    .join("\n");
}

export async function logs(folder, { starts }) {
  const texts = ["task.log", "framework.log"].filter(folder.has).map((name) => logCard(folder, name, name, starts));
  const rows = Object.entries(folder.files).map(([name, file]) => [folder.rawLink(name), size(file.size)]);
  return [await Promise.all(texts), card("Files", "", table(["Name", ">Size"], rows))];
}

/** The end of a log. `starts` keeps the byte at which each log is shown from, so that it grows only at its end. */
async function logCard(folder, name, heading, starts) {
  const whole = folder.files[name].size;
  if (!(starts[name] < whole && whole - starts[name] <= LOG_AT_MOST)) starts[name] = Math.max(0, whole - LOG_AT_FIRST);
  const start = starts[name];
  const text = withoutEscapes(await folder.read(name, `?from=${start}&first=${whole - start}`));
  const note = `This is the last ${size(whole - start)} of ${size(whole)}. `;
  const body = [
    start > 0 && notice(note, folder.rawLink(name, "Open all of it")),
    text ? h(".log", h("pre.output", text)) : empty("Empty."),
  ];
  return card(heading, folder.rawLink(name, "Open as text"), body);
}
