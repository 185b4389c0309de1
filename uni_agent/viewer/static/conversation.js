// The steps of trajectory.json. As it grows, steps are added below, so that what the reader has opened stays open.
import { add, h, longText } from "./dom.js";
import { count, duration } from "./format.js";

export async function conversation(folder, kept) {
  const { steps } = await folder.json("trajectory.json");
  const list = (kept.list ??= h(".conversation"));
  const following = list.isConnected && scrollY > 0 && innerHeight + scrollY >= document.body.scrollHeight - 40;
  const seen = (kept.seen ??= []);
  let number = 0;
  steps.forEach((step, at) => {
    number += step.source === "agent";
    const mark = `${step.timestamp} ${step.observation?.results?.length}`;
    if (seen[at] === mark) return;
    seen[at] = mark;
    const element = step.source === "agent" ? agentStep(step, number) : message(step);
    if (list.children[at]) list.children[at].replaceWith(element);
    else add(list, element);
  });
  for (seen.length = steps.length; list.children.length > steps.length;) list.lastChild.remove();
  if (following) scrollTo(0, document.body.scrollHeight);
  return list;
}

const message = (step) =>
  h(
    "article.step.given",
    h("header", h("strong", step.source === "system" ? "System" : "User")),
    longText(".prose", step.message, 10),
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
    step.reasoning_content
      ? h(".reasoning", h("span.label", "Reasoning"), longText(".prose", step.reasoning_content, 8))
      : null,
    step.message ? longText(".prose", step.message) : null,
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
  result.content ? longText("pre.result", result.content) : h("pre.result.muted", "(no output)");
