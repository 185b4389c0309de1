// Requests to the viewer's server.
import { route } from "./place.js";

const LONGEST_WAIT = 120_000;
const LONGEST_PAUSE = 5000;

export const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

/** The server's answer as {ok, text}. A request that fails is tried again, until the reader leaves the page (null). */
export async function request(url) {
  const page = route();
  for (let pause = 250; page === route(); pause = Math.min(2 * pause, LONGEST_PAUSE)) {
    const response = await fetch(url, { signal: AbortSignal.timeout(LONGEST_WAIT) }).catch(() => null);
    const text = response?.status < 500 ? await response.text().catch(() => null) : null;
    document.getElementById("offline").hidden = text != null;
    if (text != null) return { ok: response.ok, text };
    await sleep(pause);
  }
  return null;
}
