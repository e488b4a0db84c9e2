# A Ray cluster on hosts that you can reach by SSH; see docs/performance.md#clusters-and-gpus.
# Fill in the addresses and the user, `pip install 'ray[default]'`, `ray up` this file, `ray attach`
# it, and there `export RAY_ADDRESS=HEAD_ADDRESS:6379`.
# The file passes Ray's schema, but `ray up` has never been run with it.
# Whoever holds its token can run any code on all of them, and read all data that a run sends.
cluster_name: bladenet
auth_mode: token # `ray up` copies ~/.ray/auth_token to every host, and makes it if need be.

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [FIRST_WORKER_ADDRESS, SECOND_WORKER_ADDRESS]

auth:
  ssh_user: USER
  ssh_private_key: ~/.ssh/id_ed25519 # Ray copies it to the head, which sets the workers up.

# Run `ray up` in the repository's root, after `pip wheel --no-deps --wheel-dir dist .`
file_mounts:
  ~/bladenet/dist: dist
  ~/bladenet/constraints.txt: constraints.txt

setup_commands:
  - python3.14 -m venv ~/bladenet/venv
  - ~/bladenet/venv/bin/pip install -c ~/bladenet/constraints.txt "$(ls ~/bladenet/dist/bladenet-*.whl)[ray]" 'ray[default]'
  # Ray's own tools expect `ray` on the PATH.
  - grep -q bladenet/venv ~/.bashrc || echo 'export PATH=~/bladenet/venv/bin:$PATH' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - >-
    RAY_USAGE_STATS_ENABLED=0
    ray start --head --port=6379 --include-dashboard=false
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - RAY_USAGE_STATS_ENABLED=0 ray start --address=$RAY_HEAD_IP:6379
