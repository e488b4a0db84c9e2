// Runs Anvil's native binary, prints the port, and stops it when standard input closes.
const { spawn } = require("node:child_process");
const fs = require("node:fs");
const readline = require("node:readline");
const [modules, folder, host, port, chainId, blockSeconds, fate] = process.argv.slice(2);

// Anvil overwrites its dump in place, so a kill can tear it. Only a whole dump replaces the state.
const [state, dump] = [`${folder}/state.json`, `${folder}/dump.json`];
try {
  JSON.parse(fs.readFileSync(dump));
  fs.renameSync(dump, state);
} catch {
  fs.rmSync(dump, { force: true });
}

const [native] = fs.readdirSync(`${modules}/@foundry-rs`).filter((name) => name.startsWith("anvil-"));
const anvil = spawn(
  `${modules}/@foundry-rs/${native}/bin/anvil`,
  [
    ...["--host", host, "--port", port, "--no-cors", "--accounts", "0"],
    ...["--chain-id", chainId, "--hardfork", "shanghai"],
    ...(Number(blockSeconds) ? ["--block-time", blockSeconds] : []),
    // With this, old states are dropped rather than written to the home folder.
    ...["--prune-history", "64"],
    // Each dump holds the whole history, so a chain that will be thrown away writes none.
    ...(fate === "keep" ? ["--dump-state", dump, "--state-interval", "10"] : []),
    ...(fs.existsSync(state) ? ["--load-state", state] : []),
  ],
  { stdio: ["ignore", "pipe", "inherit"] },
);
anvil.on("exit", (code, signal) => {
  if (signal) console.error(`it was killed by ${signal}`);
  if (code === 0 && fs.existsSync(dump)) fs.renameSync(dump, state);
  process.exit(code ?? 1);
});

async function announce(bound) {
  const call = async (method, ...params) => {
    const response = await fetch(`http://${host === "0.0.0.0" ? "127.0.0.1" : host}:${bound}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ jsonrpc: "2.0", id: 1, method, params }),
    });
    return (await response.json()).result;
  };
  // The state does not keep the clock's offset.
  const { timestamp } = await call("eth_getBlockByNumber", "latest", false);
  await call("evm_setTime", Math.max(Math.floor(Date.now() / 1000), Number(timestamp)));
  console.log(bound);
}

readline.createInterface(anvil.stdout).on("line", (line) => {
  const listening = /^Listening on [\d.]+:(\d+)/.exec(line);
  if (listening) announce(listening[1]);
});

const stop = () => anvil.kill("SIGTERM");
process.on("uncaughtException", (error) => {
  console.error(error.message);
  if (!stop()) process.exit(1);
});
process.on("SIGTERM", stop);
process.stdin.on("end", stop).resume();
