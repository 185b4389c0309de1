// The files of one attempt.
import { h, notice } from "./dom.js";
import { size } from "./format.js";
import { path } from "./links.js";

const LARGEST_JSON = 128 * 2 ** 20;
const LARGEST_TEXT = 2 ** 20;

/** A file that cannot be shown, for the reason in its message. */
export class Unreadable extends Error {}

export class Folder {
  /** `files` maps a name to {size, changed}. */
  constructor(parts, files) {
    this.parts = parts;
    this.files = files;
  }

  has = (name) => Object.hasOwn(this.files, name);
  url = (name) => `files/${path(...this.parts, name)}`;
  /** Changes when any of these files does. */
  stamp = (names) => JSON.stringify([this.parts, names.map((name) => this.files[name])]);
  rawLink = (name, label = name) => h("a", { href: this.url(name), target: "_blank" }, label);

  async read(name, query = "") {
    const response = await fetch(this.url(name) + query).catch(() => null);
    const text = await response?.text().catch(() => null);
    if (!response?.ok || text == null) throw new Unreadable(`${name} cannot be read.`);
    return text;
  }

  /** Undefined if there is no such file. */
  async json(name) {
    if (!this.has(name)) return undefined;
    if (this.files[name].size > LARGEST_JSON) throw new Unreadable(`${name} is larger than ${size(LARGEST_JSON)}.`);
    const text = await this.read(name);
    try {
      return JSON.parse(text);
    } catch {
      throw new Unreadable(`${name} is not whole: it is being written, or its writer was stopped.`);
    }
  }

  /** The text, cut to its "first" or "last" part if it is large, and a note if so. */
  async text(name, part) {
    const whole = this.files[name].size;
    const cut = `This is the ${part} ${size(LARGEST_TEXT)} of ${size(whole)}. `;
    const note = whole > LARGEST_TEXT && notice(cut, this.rawLink(name, "Open all of it"));
    return [await this.read(name, `?${part}=${LARGEST_TEXT}`), note];
  }
}
