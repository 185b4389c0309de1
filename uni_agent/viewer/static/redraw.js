// Drawing a live page again. Only what has changed is touched, so that selection, focus and scrolling stay.
//
// An element that stays keeps its first listeners. They must read what they need when they are called.
// An element with a state of its own, such as folded text, has a stamp: see `stamped`.

/** Like `fill`, but the nodes that are already there are kept and brought up to date. */
export function redraw(element, ...children) {
  const old = Map.groupBy(element.childNodes, identity);
  const fresh = children.flat(Infinity).filter((child) => child != null && child !== false);
  const nodes = fresh.map((child) => {
    const node = child instanceof Node ? child : new Text(child);
    return update(old.get(identity(node))?.shift(), node);
  });
  for (const unused of [...old.values()].flat()) unused.remove();
  let next = element.firstChild;
  for (const node of nodes) {
    // Moving a node would clear a selection in it, so the nodes before it move.
    if (node.parentNode === element && getSelection().containsNode(node, true)) {
      while (next !== node) (next = next.nextSibling).previousSibling.remove();
    }
    if (node === next) next = next.nextSibling;
    else element.insertBefore(node, next);
  }
}

/** What tells a node from its siblings, wherever it comes among them. */
function identity(node) {
  if (!(node instanceof Element)) return "text";
  const name = node.matches("section") ? node.querySelector("h2")?.textContent : node.getAttribute("href");
  const leadsTo = node.matches("tr, .cause, .error-group") && node.querySelector("a")?.hash.match(/^[^&]*/)[0];
  return `${node.nodeName}.${node.getAttribute("class")} ${leadsTo || name}`;
}

function update(old, fresh) {
  if (!old) return fresh;
  if (old.stamp !== fresh.stamp) {
    old.remove();
    return fresh;
  }
  if (old.stamp !== undefined || (old instanceof Text && old.data === fresh.data)) return old;
  if (old instanceof Text) {
    const [start, end] = sharedEnds(old.data, fresh.data);
    old.replaceData(start, old.length - start - end, fresh.data.slice(start, fresh.length - end));
    return old;
  }
  for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value; // the server's policy forbids setting the attribute
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  redraw(old, [...fresh.childNodes]);
  return old;
}

/** How many characters two texts share at their start, and how many more at their end. */
export function sharedEnds(a, b) {
  const most = Math.min(a.length, b.length);
  let [start, end] = [0, 0];
  while (start < most && a[start] === b[start]) start += 1;
  while (start + end < most && a.at(-1 - end) === b.at(-1 - end)) end += 1;
  return [start, end];
}
