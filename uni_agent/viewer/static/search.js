// Search across the conversations of a run. The server does a short part with each request, and matches show as they come.
import { h, notice, table } from "./dom.js";
import { badge, count, several } from "./format.js";
import { here, link, path, setQuery } from "./links.js";
import { redraw } from "./redraw.js";
import { request } from "./request.js";

const BATCH = 100; // the search pauses after this many rollouts have matched
let search = {}; // it outlasts the page, so that coming back from a match does not start it again

/** `rowOf` gives the table's row for a log id. */
export function conversationSearch(runId, rowOf) {
  const onkeydown = (event) => event.key === "Enter" && submit();
  const label = "Text to find in every conversation";
  const input = h("input", { type: "search", placeholder: label, "aria-label": label, maxlength: 1000, onkeydown });
  const controls = h(".filters", input, h("button", { onclick: submit }, "Find"));
  const body = h("");
  const element = h("section.card.flush.matches", h("header", h("h2", "Conversations"), controls), body);
  let reading; // the search for which a request is under way

  function submit() {
    setQuery({ find: input.value });
    search = {};
    update();
  }

  function update() {
    const text = here().query.find ?? "";
    if (search.runId !== runId || search.text !== text) {
      search = { runId, text, matches: [], searched: 0, unread: 0, wanted: BATCH };
    }
    if (input.shown !== text) input.value = input.shown = text;
    draw();
    if (reading !== search) read((reading = search));
  }

  async function read(mine) {
    while (mine.text && !mine.done && mine.matches.length < mine.wanted) {
      const query = new URLSearchParams({ text: mine.text, start: mine.searched });
      const answer = await request(`api/${path("search", runId)}?${query}`);
      if (!answer || mine !== search || !element.isConnected) break;
      if (answer.ok) addPart(mine, JSON.parse(answer.text));
      else Object.assign(mine, { problem: answer.text, done: true });
      draw();
    }
    if (reading === mine) reading = null;
  }

  function goOn() {
    search.wanted = search.matches.length + BATCH;
    update();
  }

  function draw() {
    if (!search.text || search.problem) return redraw(body, search.problem && notice(search.problem));
    const lines = search.matches.map((match) => line(runId, search.text, match, rowOf(match.log_id)));
    const paused = !search.done && lines.length >= search.wanted;
    redraw(
      body,
      lines.length > 0 && table(["Rollout", "Outcome", ">Matches", "First match"], lines),
      h("footer.pager", h("span.muted", progress(search)), paused && h("button", { onclick: goOn }, "Find more")),
    );
  }

  return { element, update };
}

function addPart(mine, { matches, unread, searched, total }) {
  mine.matches.push(...matches);
  Object.assign(mine, { searched, total, unread: mine.unread + unread, done: searched >= total });
}

function progress({ matches, searched, total, unread, done }) {
  if (total == null) return "Searching…";
  const scope = done ? several(total, "rollout") : `the first ${count(searched)} of ${several(total, "rollout")}`;
  const skipped = unread ? ` ${count(unread)} could not be searched: damaged, being written or over 128 MiB.` : "";
  return `Found in ${count(matches.length)} of ${scope}.${skipped}`;
}

function line(runId, text, { log_id: logId, count: times, excerpt: [before, match, after] }, row) {
  return [
    h("a.strong", { href: link(["run", runId, logId], { find: text }) }, logId.slice(logId.indexOf("@") + 1)),
    row && badge(row.outcome),
    count(times),
    h("span.excerpt", before, h("mark", match), after),
  ];
}
