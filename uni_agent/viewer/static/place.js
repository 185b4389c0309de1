// How far a page is scrolled. It is kept in the address, so that going back, a breadcrumb and a shared link all have it.
//
// A place is a card's heading and the pixels from its top, such as "Rollouts:120". That holds in a window of another
// size, and when the cards above it have grown.
import { here, link, path, setQuery } from "./links.js";

const cards = () => [...document.querySelectorAll("main section.card")];
const heading = (card) => card?.querySelector("h2")?.textContent ?? "";
const top = (card) => card?.getBoundingClientRect().top ?? -scrollY;

export function savePlace() {
  const { parts, query } = here();
  const card = scrollY > 0 ? cards().find((each) => each.getBoundingClientRect().bottom > innerHeight / 2) : null;
  const isPlain = scrollY === 0 && Object.keys(query).every((key) => key === "place");
  setQuery({ place: isPlain ? "" : `${heading(card)}:${Math.round(-top(card))}` });
  sessionStorage.setItem(link(parts), location.hash);
}

/** An address with a query and no place, as a link to some of a run's rollouts is, leads to the card for that query. */
export function goToPlace() {
  const { query } = here();
  const usual = query.find ? "Conversations" : Object.keys(query).length ? "Rollouts" : "";
  const [name, pixels = name ? -16 : 0] = (query.place ?? usual).split(":");
  const card = cards().find((each) => name && heading(each) === name);
  scrollBy(0, top(card) + (Number(pixels) || 0));
}

/** The address with which this tab last left the page that `href` names. */
export const asLeft = (href) => (href && sessionStorage.getItem(href)) ?? href;

export const route = () => path(...here().parts);
