# From the repository's root: docker build -f deploy/Dockerfile -t bladenet .
FROM node:26-trixie-slim AS nodejs

FROM python:3.14-slim-trixie AS build
# PyPI's torch brings several GB of CUDA libraries. Name PyTorch's CPU index here to avoid them.
ARG PIP_EXTRA_INDEX_URL=""
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY bladenet bladenet
RUN python -m venv /opt/bladenet \
    && /opt/bladenet/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.14-slim-trixie AS base
COPY --from=build /opt/bladenet /opt/bladenet
ENV PATH=/opt/bladenet/bin:$PATH HOME=/tmp
# A new volume takes the owner and mode of the folder that it is mounted on.
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin bladenet \
    && install -d -o bladenet -g bladenet -m 700 /state /exchange
WORKDIR /state
USER 10001
ENTRYPOINT ["bladenet"]

# For compose.yaml. Its network has no way out, so the chain is installed now.
FROM base AS practice
COPY --from=nodejs /usr/local/bin/node /usr/local/bin/node
COPY --from=nodejs /usr/local/lib/node_modules/npm /usr/local/lib/node_modules/npm
COPY --chmod=755 deploy/practice-peer /usr/local/bin/practice-peer
ENV XDG_CACHE_HOME=/opt/cache
USER 0
RUN apt-get update && apt-get install --yes --no-install-recommends libatomic1 \
    && rm -rf /var/lib/apt/lists \
    && ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm \
    && python -c "from bladenet.chain.install import ensure_node_modules as install; install('ganache')" \
    && chmod -R a+rX /opt/cache \
    && rm -rf /tmp/.npm
USER 10001

FROM base AS member
EXPOSE 7445
CMD ["node", "run", "/state/node"]
