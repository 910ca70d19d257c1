# Prefect workers with coldchain, the examples' packages, git and Node. This recipe has not been built or run.
#
#   docker build -f deployments/Dockerfile -t coldchain .
#   docker run --init --user "$(id -u):$(id -g)" -e PREFECT_API_URL -e HF_TOKEN \
#       -v "$PWD:/project" -v coldchain:/var/lib/coldchain -v "$HOME/.config/gcloud:/gcloud:ro" coldchain
#
# `--user` lets it write to the mounted project. /gcloud carries the result of `gcloud auth application-default login`;
# for a service account, mount its key and set GOOGLE_APPLICATION_CREDENTIALS. On Google Cloud, neither is needed.
# Deploy with COLDCHAIN_PROJECT=/project. Any other command works too, and the digits model must be trained once:
# `... coldchain python examples/digits/train.py`.
FROM python:3.12-slim-bookworm

# git is for Prefect's git_clone step.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git nodejs npm \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY coldchain /source/coldchain
COPY flows /source/flows
COPY tasks /source/tasks
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[dask,examples]" && rm -rf /source
COPY deployments/start-workers /usr/local/bin/

# A user given by `--user` has no home and no name of its own, and Prefect, npm and Hugging Face need them.
ENV COLDCHAIN_HOME=/var/lib/coldchain HOME=/var/lib/coldchain USER=coldchain CLOUDSDK_CONFIG=/gcloud DO_NOT_TRACK=1

# Install TF.js now, so that validation needs no network. A new named volume starts with a copy, for whichever user.
RUN useradd coldchain && install -d -o coldchain /project \
    && python -c "from coldchain.targets.tfjs.packages import setup; setup()" \
    && rm -rf /var/lib/coldchain/.npm && chmod -R a+rwX /var/lib/coldchain
USER coldchain
VOLUME /var/lib/coldchain

WORKDIR /project
CMD ["start-workers"]
