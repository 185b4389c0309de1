// Keeping the end of a growing log or conversation in view, for a reader who has scrolled there.
import { redraw } from "./redraw.js";

/** Redraw a tab. A log that is new opens at its end. */
export function redrawAndFollow(content, body) {
  const page = document.scrollingElement;
  const followsPage = content.querySelector(".conversation") && page.scrollTop > 0 && isFollowing(page);
  const held = [...content.querySelectorAll(".log")].filter((log) => !isFollowing(log));
  redraw(content, body);
  for (const log of content.querySelectorAll(".log")) if (!held.includes(log)) scrollToEnd(log);
  if (followsPage) scrollToEnd(page);
}

/** Whether a reader has scrolled to the end, and so wants to see what is added. Selected text holds the place. */
function isFollowing(scroller) {
  const selection = getSelection();
  if (!selection.isCollapsed && scroller.contains(selection.anchorNode)) return false;
  return scroller.scrollTop + scroller.clientHeight >= scroller.scrollHeight - 8;
}

const scrollToEnd = (scroller) => scroller.scrollTo(0, scroller.scrollHeight);
