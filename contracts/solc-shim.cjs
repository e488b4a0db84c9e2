#!/usr/bin/env node
// Lets py-solc-x drive npm's solc, whose version the lockfile pins.
const fs = require("fs"), solc = require("solc");
const load = (p) => {
  try { return { contents: fs.readFileSync(require.resolve(p), "utf8") }; }
  catch (e) { return { error: `not found: ${p}` }; }
};
if (process.argv.includes("--version")) console.log("Version: " + solc.version());
else console.log(solc.compile(fs.readFileSync(0, "utf8"), { import: load }));
