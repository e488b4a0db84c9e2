# What the services of the practice federation extend.
services:
  confined:
    build: {context: .., dockerfile: deploy/Dockerfile, target: practice}
    init: true
    restart: unless-stopped
    stop_grace_period: 1m
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  peer:
    extends: confined
    entrypoint: [practice-peer]
    networks: [inside]
    volumes: ["exchange:/exchange"]
    environment:
      BLADENET_PASSWORD: only for practice
      RPC: http://chain:8545
      INIT_OPTIONS: ${INIT_OPTIONS:-}
      CREATE_OPTIONS: ${CREATE_OPTIONS:-}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:7446/health', timeout=5)"]
      start_period: 5m
