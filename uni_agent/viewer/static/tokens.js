// The tokens of a gateway run, coloured by mask and logprob. Only the stretches near the window are drawn token by token.
import { card, empty, fact, fill, h, stamped } from "./dom.js";
import { count, percent } from "./format.js";
import { here, setQuery } from "./links.js";

const STRETCH = 500;
const DRAWN_AROUND = 3; // stretches on each side of a token that is jumped to
const MAP_BINS = 160;
const LEVELS = [
  [0.9, "over 90%"],
  [0.5, "50–90%"],
  [0.1, "10–50%"],
  [0.01, "1–10%"],
  [0, "under 1%"],
];
const level = (logprob) =>
  Math.max(
    0,
    LEVELS.findIndex(([least]) => Math.exp(logprob) >= least),
  );
const mean = (values) => (values.length ? values.reduce((sum, each) => sum + each) / values.length : null);

export async function tokens(folder) {
  const [file, names] = await Promise.all([
    folder.json("tokens.json"),
    folder.json("token_texts.json").catch(() => null),
  ]);
  const all = file?.trajectories ?? [];
  if (!all.length) return h(".card", empty("No tokens were sampled."));
  const box = stamped(folder.stamp(["tokens.json"]) + Boolean(names), h(".page"));
  const show = (index) => {
    const onclick = (at) => () => {
      setQuery({ trajectory: at + 1 });
      show(at);
    };
    const label = (at) => `Trajectory ${at + 1}${at === all.length - 1 ? " (main)" : ""}`;
    const choices = all.map((_, at) => h("button", { onclick: onclick(at), "aria-current": at === index }, label(at)));
    fill(
      box,
      all.length > 1 && h("span.switch", choices),
      trajectory(all[index], names?.format_version === 1 ? names.texts : {}),
    );
  };
  const wanted = Number(here().query.trajectory) - 1;
  show(all[wanted] ? wanted : all.length - 1);
  return box;
}

function trajectory(
  { prompt_ids: prompt, response_ids: response, response_mask: mask, response_logprobs: logprobs, logprobs_kind },
  texts,
) {
  const ids = prompt.concat(response);
  const logprob = (at) => (mask[at - prompt.length] ? logprobs[at - prompt.length] : null); // null if not sampled
  const label = (id) => texts[id] || `${id} `;

  function token(at) {
    const tone = logprob(at) != null ? `p${level(logprob(at))}` : at < prompt.length ? "prompt" : "masked";
    return h(`span.token.${tone}`, { "data-at": at }, label(ids[at]).replaceAll("\n", "↵\n"));
  }

  function describe(at) {
    const origin = at < prompt.length ? "prompt" : `response[${at - prompt.length}] · mask ${mask[at - prompt.length]}`;
    const chance = logprob(at) != null && `logprob ${logprob(at).toFixed(4)} (${percent(Math.exp(logprob(at)))})`;
    const text = texts[ids[at]] != null && JSON.stringify(texts[ids[at]]);
    fill(readout, [`token ${count(at)}`, text, `id ${ids[at]}`, origin, chance].filter(Boolean).join(" · "));
  }

  const { stream, goTo } = tokenStream(ids, label, token);
  const readout = h(".readout", "Point at a token for its id and logprob.");
  stream.addEventListener("mouseover", ({ target }) => target.dataset.at && describe(Number(target.dataset.at)));

  const sampled = logprobs.filter((_, at) => mask[at]);
  const facts = h(
    ".facts",
    fact("Prompt", count(prompt.length)),
    fact("Sampled (mask 1)", count(sampled.length)),
    fact("Given (mask 0)", count(response.length - sampled.length)),
    fact("Mean logprob", mean(sampled)?.toFixed(3) ?? "–"),
    fact("Kind of logprobs", logprobs_kind ?? "not recorded"),
  );
  const key = h(
    ".token-key",
    h("span.token.prompt", "prompt"),
    h("span.token.masked", "mask 0"),
    h("span.muted", "sampled, with a probability of"),
    LEVELS.map(([, text], at) => h(`span.token.p${at}`, text)),
  );
  const jump = (at) => {
    goTo(at);
    describe(at);
  };
  const aside = Object.keys(texts).length ? "" : "shown as ids: the run has no token_texts.json";
  return card("Tokens", aside, facts, map(ids.length, logprob, jump), key, readout, stream);
}

function tokenStream(ids, label, token) {
  const stream = h(".tokens");
  const draw = (stretch) => {
    if (stretch.firstElementChild) return;
    observer.unobserve(stretch);
    fill(
      stretch,
      Array.from({ length: stretch.end - stretch.start }, (_, at) => token(stretch.start + at)),
    );
  };
  const observer = new IntersectionObserver(
    (entries) => entries.forEach(({ target, isIntersecting }) => isIntersecting && draw(target)),
    { root: stream, rootMargin: "300px" },
  );
  for (let start = 0, end; start < ids.length; start = end) {
    end = Math.min(ids.length, start + STRETCH);
    const latest = Math.min(ids.length, end + STRETCH);
    while (end < latest && !label(ids[end - 1]).endsWith("\n")) end++; // a stretch starts a new line
    // Plain text until then: it holds the place, and the browser's search finds it.
    const stretch = Object.assign(h("", ids.slice(start, end).map(label).join("")), { start, end });
    stream.append(stretch);
    observer.observe(stretch);
  }
  return { stream, goTo: (at) => goToToken(stream, at, draw) };
}

/** Mark a token and scroll to it. The stretches around it get their real height first, or they would push it away. */
function goToToken(stream, at, draw) {
  const stretches = [...stream.children];
  const index = stretches.findIndex((each) => each.end > at);
  stretches.forEach((each, other) => {
    if (each.classList.toggle("near", Math.abs(other - index) <= DRAWN_AROUND)) draw(each);
  });
  const chosen = stretches[index].children[at - stretches[index].start];
  stream.querySelector("[aria-current]")?.removeAttribute("aria-current");
  chosen.setAttribute("aria-current", true);
  stream.scrollBy(0, chosen.getBoundingClientRect().top - stream.getBoundingClientRect().top - 6);
}

/** The whole trajectory in one strip. The taller a bar, the less likely its sampled tokens were. */
function map(length, logprob, jump) {
  const width = Math.ceil(length / MAP_BINS);
  const means = Array.from({ length: Math.ceil(length / width) }, (_, bin) => {
    const sampled = Array.from({ length: width }, (_, at) => logprob(bin * width + at)).filter((each) => each != null);
    return mean(sampled);
  });
  const lowest = Math.min(-0.1, ...means);
  const bar = (value, bin) => {
    const title = `From token ${count(bin * width)}${value == null ? "" : `: mean logprob ${value.toFixed(2)}`}`;
    const style = { height: `${15 + (85 * value) / lowest}%` };
    return h(
      "",
      { title, onclick: () => jump(bin * width) },
      value == null ? h("span.masked") : h(`span.p${level(value)}`, { style }),
    );
  };
  return h(".token-map", means.map(bar));
}
