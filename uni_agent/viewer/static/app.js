// Picks the page that the address names, and keeps it up to date.
//
// A page is {element, crumbs, api, update(data), queryChanged()}; the last three are optional.
import { comparePage } from "./compare.js";
import { fill, h } from "./dom.js";
import { here, path } from "./links.js";
import { rolloutPage } from "./rollout.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";

const PAUSE = 1000;
const main = document.querySelector("main");
let current;

const problem = (message) =>
  h("section.card.problem", h("h2", "Nothing to show"), h("p", message), h("a", { href: "#/" }, "All runs"));

function pageFor([kind, first, second]) {
  if (kind === "") return runsPage();
  if (kind === "run" && first) return second ? rolloutPage(first, second) : runPage(first);
  if (kind === "compare" && first && second) return comparePage(first, second);
  return { element: problem("There is no such page."), crumbs: [] };
}

function navigate() {
  const { parts } = here();
  if (current?.route === path(...parts)) return current.queryChanged?.();
  current = { ...pageFor(parts), route: path(...parts) };
  const crumbs = [["Runs", "#/"], ...current.crumbs];
  fill(
    document.getElementById("crumbs"),
    crumbs.map(([label, href]) => h(href ? "a" : "span", { href }, label)),
  );
  document.title = `${crumbs.at(-1)[0]} · Uni-Agent`;
  fill(main, current.api ? h("p.empty", "Loading…") : current.element);
  scrollTo(0, 0);
  if (current.api) follow(current);
}

async function follow(page) {
  while (page === current) {
    const started = performance.now();
    if (!document.hidden || !page.version) await refresh(page);
    // A large run is asked less often, so that watching it takes little from it.
    const pause = Math.min(15 * PAUSE, Math.max(PAUSE, 8 * (performance.now() - started)));
    await new Promise((wake) => setTimeout(wake, pause));
  }
}

async function refresh(page) {
  const response = await fetch(`api/${path(...page.api)}?known=${page.version ?? ""}`).catch(() => null);
  const body = await response?.text().catch(() => null);
  if (page !== current) return;
  document.getElementById("offline").hidden = body != null;
  if (body == null) return;
  if (!response.ok) {
    page.version = "";
    if (main.querySelector(".problem p")?.textContent !== body) fill(main, problem(body));
    return;
  }
  const data = JSON.parse(body); // null when nothing has changed
  if (!data) return;
  page.version = data.version;
  if (!page.element.isConnected) fill(main, page.element);
  page.update(data);
}

addEventListener("hashchange", navigate);
navigate();
