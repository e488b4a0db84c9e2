// Serves Ganache, prints the port, and stops when standard input closes.
// Ganache's own server answers any web page and cannot be told not to, so this one replaces it.
const http = require("node:http");
const { json } = require("node:stream/consumers");
const [modules, folder, host, port, chainId, blockSeconds] = process.argv.slice(2);

// Loading warns that µWS has no build for this Node.js. Only Ganache's own server uses it, and
// standard error must hold nothing but the cause of a failure.
const { warn } = console;
console.warn = () => {};
const ganache = require(`${modules}/ganache`);
console.warn = warn;

const provider = ganache.provider({
  chain: { chainId: Number(chainId), networkId: Number(chainId), hardfork: "shanghai" },
  database: { dbPath: folder },
  logging: { quiet: true },
  miner: { blockTime: Number(blockSeconds) },
  wallet: { totalAccounts: 0 },
});

const inFlight = new Set();

async function answer({ id, method, params }) {
  const request = provider.request({ method, params });
  inFlight.add(request);
  try {
    return { jsonrpc: "2.0", id, result: (await request) ?? null };
  } catch ({ code = -32000, message, data }) {
    return { jsonrpc: "2.0", id, error: { code, message, data } };
  } finally {
    inFlight.delete(request);
  }
}

const server = http.createServer({ keepAliveTimeout: 0 }, async (request, response) => {
  // Browsers put an Origin on every POST, and other clients do not.
  if (request.method !== "POST" || request.headers.origin) return response.writeHead(403).end();
  try {
    const body = await json(request);
    const reply = await (Array.isArray(body) ? Promise.all(body.map(answer)) : answer(body));
    response.setHeader("Content-Type", "application/json").end(JSON.stringify(reply));
  } catch {
    response.writeHead(400).end();
  }
});

async function start() {
  const call = (method, ...params) => provider.request({ method, params });
  // The database does not keep the clock's offset.
  const { timestamp } = await call("eth_getBlockByNumber", "latest", false);
  await call("evm_setTime", Math.max(Date.now(), (Number(timestamp) + 1) * 1000));
  await new Promise((listening) => server.listen(Number(port), host, listening));
  console.log(server.address().port);
}

async function stop() {
  // A block that is being written gets to finish, but a request that hangs cannot keep us alive.
  setTimeout(process.exit, 5000);
  server.close();
  await started;
  await Promise.allSettled(inFlight);
  await provider.disconnect();
  process.exit();
}

process.on("uncaughtException", (error) => {
  console.error(error.message);
  process.exit(1);
});
const started = start();
process.on("SIGTERM", stop);
process.stdin.on("end", stop).resume();
