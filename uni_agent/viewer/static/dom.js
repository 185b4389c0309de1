// Building elements. Strings only ever become text nodes, and the server's policy forbids every other way.

/** h("a.chip.small", {href}, ...children). Children may be nested lists; null and false are skipped. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (value == null) continue;
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  return add(element, children);
}

export function add(element, ...children) {
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren();
  return add(element, children);
}

export const card = (title, aside, ...body) =>
  h("section.card", h("header", h("h2", title), aside ? h("span.muted", aside) : null), body);

export const notice = (...body) => h("p.notice", body);

export const empty = (...body) => h("p.empty", body);

export const fact = (label, value) => h(".fact", h("span.label", label), h("span.value", value));

/** `heads` are labels; one that starts with ">" is a column of numbers. `rows` are lists of cells. */
export function table(heads, rows) {
  const kind = (at) => (heads[at].startsWith(">") ? ".number" : "");
  const head = h(
    "tr",
    heads.map((label, at) => h(`th${kind(at)}`, label.replace(/^>/, ""))),
  );
  const body = rows.map((cells) =>
    h(
      "tr",
      cells.map((cell, at) => h(`td${kind(at)}`, [cell])),
    ),
  );
  return h(".scroll", h("table", h("thead", head), h("tbody", body)));
}

/** The first `step` items, in what `wrap` makes of them, and a button for more. */
export function inSteps(items, step, wrap) {
  const box = h("");
  const show = (end) => {
    const more = () => show(end * 4);
    const label = `Show more (${(items.length - end).toLocaleString("en")} left)`;
    fill(box, wrap(items.slice(0, end)), end < items.length && h("button.more", { onclick: more }, label));
  };
  show(step);
  return box;
}

/** Text that is cut when long, with a button for the rest. */
export function longText(selector, value, mostLines = 24) {
  const text = typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? "");
  const start = text
    .slice(0, mostLines * 200)
    .split("\n", mostLines)
    .join("\n");
  if (text.length - start.length < 200) return h(selector, text);
  const box = stamped(text, h(selector, start));
  const label = `Show all ${text.length.toLocaleString("en")} characters`;
  return add(box, h("button.more", { onclick: () => unfold(box) }, label));
}

/** All the text of a `longText`, folded or not. */
export const wholeText = (box) => box.stamp ?? box.textContent;

export function unfold(box) {
  box.firstChild.appendData(wholeText(box).slice(box.firstChild.length));
  box.querySelector("button").remove();
}

/** A live update leaves this element alone while the stamp is the same, and replaces it when the stamp differs. */
export const stamped = (stamp, element) => Object.assign(element, { stamp });
