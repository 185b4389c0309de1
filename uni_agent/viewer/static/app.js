// Picks the page that the address names, and keeps it up to date.
//
// A page is {element, crumbs, api, update(data), queryChanged(), keepsPlace}; the last four are optional.
// A page that keeps its place is drawn whole by `update`, which is also called when its query has changed.
import { comparePage } from "./compare.js";
import { fill, h } from "./dom.js";
import { here, path } from "./links.js";
import { asLeft, goToPlace, route, savePlace } from "./place.js";
import { request, sleep } from "./request.js";
import { rolloutPage } from "./rollout.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";

const PAUSE = 1000;
const main = document.querySelector("main");
let current, scrolling;

const problem = (message) =>
  h("section.card.problem", h("h2", "Nothing to show"), h("p", message), h("a", { href: "#/" }, "All runs"));

function pageFor([kind, first, second]) {
  if (kind === "") return runsPage();
  if (kind === "run" && first) return second ? rolloutPage(first, second) : runPage(first);
  if (kind === "compare" && first && second) return comparePage(first, second);
  return { element: problem("There is no such page."), crumbs: [] };
}

function navigate() {
  clearTimeout(scrolling);
  if (current?.route === route()) return queryChanged();
  current = { ...pageFor(here().parts), route: route() };
  const crumbs = [["Runs", "#/"], ...current.crumbs];
  fill(
    document.getElementById("crumbs"),
    crumbs.map(([label, href]) => h(href ? "a" : "span", { href: asLeft(href) }, label)),
  );
  document.title = `${crumbs.at(-1)[0]} · Uni-Agent`;
  fill(main, current.api ? h("p.empty", "Loading…") : current.element);
  scrollTo(0, 0);
  if (current.api) follow(current);
}

const isShown = () => current.keepsPlace && current.element.isConnected && current.route === route();

function queryChanged() {
  if (!isShown()) return current.queryChanged?.();
  current.update(current.data);
  goToPlace();
}

function notePlace() {
  if (isShown()) savePlace();
}

async function follow(page) {
  while (page === current) {
    const started = performance.now();
    if (!document.hidden || !page.version) await refresh(page).catch(reportError);
    // A large run is asked less often, so that watching it takes little from it.
    const pause = Math.min(15 * PAUSE, Math.max(PAUSE, 8 * (performance.now() - started)));
    await sleep(pause);
  }
}

async function refresh(page) {
  const answer = await request(`api/${path(...page.api)}?known=${page.version ?? ""}`);
  if (!answer || page !== current) return;
  if (!answer.ok) {
    page.version = "";
    const message = `${answer.text} This page keeps trying.`;
    if (main.querySelector(".problem p")?.textContent !== message) fill(main, problem(message));
    return;
  }
  const data = JSON.parse(answer.text); // null when nothing has changed
  if (!data) return;
  const isNew = !page.element.isConnected;
  if (isNew) fill(main, page.element);
  page.update((page.data = data));
  page.version = data.version;
  if (isNew && page.keepsPlace) goToPlace();
}

history.scrollRestoration = "manual";
addEventListener("scroll", () => {
  clearTimeout(scrolling);
  scrolling = setTimeout(notePlace, 200);
});
for (const type of ["click", "input", "keyup"]) addEventListener(type, notePlace);
addEventListener("unfold", () => current.update(current.data));
addEventListener("hashchange", navigate);
navigate();
