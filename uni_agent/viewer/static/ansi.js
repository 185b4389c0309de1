// Output that was written for a terminal.

// The escape sequences of ECMA-48: control sequences (such as colours), strings (titles and links), and the short ones.
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])?/g;

/** The text without its escape sequences. Other values are returned as they are. */
export const withoutEscapes = (value) => (typeof value === "string" ? value.replace(ESCAPES, "") : value);
