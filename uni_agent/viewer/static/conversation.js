// The steps of trajectory.json.
import { withoutEscapes } from "./ansi.js";
import { h, longText } from "./dom.js";
import { count, duration } from "./format.js";

export async function conversation(folder) {
  const { steps } = await folder.json("trajectory.json");
  let number = 0;
  return h(
    ".conversation",
    steps.map((step) => (step.source === "agent" ? agentStep(step, ++number) : message(step))),
  );
}

const prose = (text, mostLines) => longText(".prose", withoutEscapes(text), mostLines);

const message = (step) =>
  h(
    "article.step.given",
    h("header", h("strong", step.source === "system" ? "System" : "User")),
    prose(step.message, 10),
  );

function agentStep(step, number) {
  const { prompt_tokens: read, completion_tokens: written } = step.metrics ?? {};
  const facts = [
    read != null && `${count(read)} in`,
    written != null && `${count(written)} out`,
    step.extra?.seconds != null && duration(step.extra.seconds),
  ];
  const results = new Set(step.observation?.results);
  const answered = (call) => {
    const result = [...results].find((each) => each.source_call_id === call.tool_call_id);
    results.delete(result);
    return toolCall(call, result);
  };
  return h(
    "article.step",
    h("header", h("strong", `Step ${number}`), h("span.muted", facts.filter(Boolean).join(" · "))),
    step.reasoning_content ? h(".reasoning", h("span.label", "Reasoning"), prose(step.reasoning_content, 8)) : null,
    step.message ? prose(step.message) : null,
    (step.tool_calls ?? []).map(answered),
    [...results].map((result) => h(".call", output(result))),
  );
}

function toolCall(call, result) {
  const entries = Object.entries(call.arguments ?? {});
  const value = (each) => (typeof each === "string" ? each : JSON.stringify(each));
  const argument = ([name, each]) => [h("span.label", name), longText("pre.bare", value(each), 16)];
  return h(
    ".call",
    h(
      "header",
      h("code", [call.function_name]),
      h("span.muted", result ? duration(result.extra?.seconds) : "no result"),
    ),
    entries.length > 0 && h(".arguments", entries.map(argument)),
    result && output(result),
  );
}

const output = (result) =>
  result.content ? longText("pre.result", withoutEscapes(result.content)) : h("pre.result.muted", "(no output)");
