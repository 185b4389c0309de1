// The files of one attempt.
import { h } from "./dom.js";
import { size } from "./format.js";
import { path } from "./links.js";

const LARGEST = 128 * 2 ** 20;

/** A file that cannot be shown, for the reason in its message. */
export class Unreadable extends Error {}

export class Folder {
  failed = false; // whether a request has failed, and should be made again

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
    if (response?.ok && text != null) return text;
    this.failed = true;
    throw new Unreadable(`${name} cannot be read. Trying again…`);
  }

  async text(name) {
    if (this.files[name].size <= LARGEST) return this.read(name);
    throw new Unreadable(`${name} is larger than ${size(LARGEST)}. Open it from “Log and files”.`);
  }

  /** Undefined if there is no such file. */
  async json(name) {
    if (!this.has(name)) return undefined;
    const text = await this.text(name);
    try {
      return JSON.parse(text);
    } catch {
      throw new Unreadable(`${name} is not whole: it is being written, or its writer was stopped.`);
    }
  }
}
