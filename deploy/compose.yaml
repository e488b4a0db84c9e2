# A practice federation on one host. add_peers.py writes the peers; README.md has the commands.
name: bladenet-practice

services:
  chain:
    extends: {file: templates.yaml, service: confined}
    command: [chain, --practice, /state/chain, --host, 0.0.0.0, --port, "8545"]
    # Its RPC lets anyone rewrite the state, so it publishes no port and has no way out.
    networks: [inside]
    volumes: ["chain:/state"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8545), 5)"]
      interval: 5s
      start_period: 2m

networks:
  inside:
    internal: true

volumes:
  chain:
  exchange:  # Stands in for e-mail: it carries the applications and the federation's folder.
