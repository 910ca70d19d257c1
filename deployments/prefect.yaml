# Deployments for a Prefect work pool. From the folder that holds `configs/`:
#
#   prefect work-pool create coldchain --type process
#   COLDCHAIN_PROJECT=$PWD prefect deploy --all --prefect-file deployments/prefect.yaml
#   deployments/start-workers
#
# Each worker needs coldchain installed, and the configs and model code at COLDCHAIN_PROJECT.
name: coldchain
prefect-version: 3.10.0

# To fetch the project for every run, put prefect.deployments.steps.git_clone here instead.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $COLDCHAIN_PROJECT }}"

definitions:
  pool: &pool
    name: coldchain
  # A worker with no limit serves this queue, so that a rollback never waits behind a release.
  moves: &moves
    name: coldchain
    work_queue_name: moves

deployments:
  - name: nightly
    description: Release every model in configs/.
    entrypoint: coldchain.flows.batch.batch
    parameters: {configs: [configs]}
    schedules: [{cron: "0 3 * * *", timezone: UTC}]
    work_pool: *pool

  # These three ask for a config when they are run.
  - name: on-request
    description: Convert, check and publish one model.
    entrypoint: coldchain.flows.release.release
    work_pool: *pool

  - name: on-request
    description: Go back to an earlier release, and hold it.
    entrypoint: coldchain.flows.rollback.rollback
    work_pool: *moves

  - name: on-request
    description: Make a release live, and end the hold.
    entrypoint: coldchain.flows.rollback.promote
    work_pool: *moves
