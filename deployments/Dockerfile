# A Prefect worker with coldchain and Node. This recipe has not been built or run.
#
#   docker build -f deployments/Dockerfile -t coldchain .
#   docker run --init -e PREFECT_API_URL -v "$PWD:/project" -v coldchain:/var/lib/coldchain coldchain
#
# Deploy with COLDCHAIN_PROJECT=/project. Any other command works too: `... coldchain coldchain run configs`.
FROM python:3.12-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends nodejs npm \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /source/
COPY coldchain /source/coldchain
COPY flows /source/flows
COPY tasks /source/tasks
RUN pip install --no-cache-dir "/source[dask]" && rm -rf /source

RUN useradd --create-home coldchain && install -d -o coldchain /var/lib/coldchain /project
USER coldchain
ENV COLDCHAIN_HOME=/var/lib/coldchain DO_NOT_TRACK=1

# Install TF.js now, so that validation needs no network. A new named volume starts with a copy.
RUN python -c "from coldchain.targets.tfjs.packages import setup; setup()"
VOLUME /var/lib/coldchain

WORKDIR /project
CMD ["prefect", "worker", "start", "--pool", "coldchain", "--type", "process", "--limit", "1"]
