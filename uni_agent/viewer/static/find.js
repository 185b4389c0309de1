// Search in a conversation. It finds folded text too, and marks matches without changing the elements.
import { h, unfold, wholeText } from "./dom.js";
import { count } from "./format.js";
import { here, setQuery } from "./links.js";

const MOST_MATCHES = 10_000; // a single letter may occur millions of times
const MARKED_AROUND = 500; // matches before and after the current one
const SEARCHED = ".prose, pre:not(.muted), code";

export class Finder {
  matches = []; // each is {node, start, end}, in the order of the page
  at = 0;

  constructor(content) {
    this.content = content;
    this.input = h("input", {
      type: "search",
      placeholder: "Find in the conversation",
      "aria-label": "Find in the conversation",
      oninput: () => {
        setQuery({ find: this.input.value });
        this.restart();
      },
      onkeydown: (event) => event.key === "Enter" && this.go(this.at + (event.shiftKey ? -1 : 1)),
    });
    this.status = h("span.muted", { role: "status" });
    const button = (sign, label, step) =>
      h("button", { "aria-label": label, title: label, onclick: () => this.go(this.at + step) }, sign);
    const buttons = [button("↑", "Previous match", -1), button("↓", "Next match", 1)];
    this.element = h(".finder", { hidden: "" }, this.status, this.input, buttons);
  }

  /** Call after the content has changed. The page moves only if the search is a new one. */
  refresh(shown) {
    this.element.hidden = !shown;
    const wanted = (shown && here().query.find) || "";
    if (wanted !== this.input.value) {
      this.input.value = wanted;
      return this.restart();
    }
    const current = this.matches[this.at];
    this.matches = search(this.content, wanted);
    const isCurrent = ({ node, start }) => node === current?.node && start === current.start;
    this.at = Math.max(0, this.matches.findIndex(isCurrent));
    this.mark();
  }

  restart() {
    this.matches = search(this.content, this.input.value);
    this.go(0);
  }

  go(at) {
    this.at = (at + this.matches.length) % this.matches.length || 0;
    const match = this.matches[this.at];
    if (match) {
      if (match.end > match.node.length) unfold(match.node.parentElement);
      match.node.parentElement.scrollIntoView(); // a step far from the window has no layout before this
      scrollBy(0, range(match).getBoundingClientRect().top - innerHeight / 2);
    }
    this.mark();
  }

  mark() {
    const { matches, at } = this;
    const highlight = (some) => new Highlight(...some.filter(({ node, end }) => end <= node.length).map(range));
    CSS.highlights.set("match", highlight(matches.slice(Math.max(0, at - MARKED_AROUND), at + MARKED_AROUND)));
    CSS.highlights.set("current-match", highlight(matches.slice(at, at + 1)));
    const step = matches[at]?.node.parentElement.closest(".step").querySelector("strong").textContent;
    const all = `${matches.length === MOST_MATCHES ? "the first " : ""}${count(matches.length)}`;
    const found = matches.length ? `${count(at + 1)} of ${all} · ${step}` : "No matches";
    this.status.textContent = this.input.value && found;
  }
}

/** The text is taken literally, and case is ignored. */
function search(content, text) {
  if (!text) return [];
  const pattern = new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");
  const matches = [];
  for (const box of content.querySelectorAll(SEARCHED)) {
    for (const found of wholeText(box).matchAll(pattern)) {
      matches.push({ node: box.firstChild, start: found.index, end: found.index + found[0].length });
      if (matches.length === MOST_MATCHES) return matches;
    }
  }
  return matches;
}

function range({ node, start, end }) {
  const made = new Range();
  made.setStart(node, start);
  made.setEnd(node, end);
  return made;
}
