"""BigQuery's official client, without its own long retries: the stage's policy decides those."""

import os
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from google.api_core.exceptions import Forbidden, GoogleAPICallError, MethodNotImplemented, NotFound, PreconditionFailed
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
from google.cloud import bigquery

from coldchain.core import progress
from coldchain.core.errors import ColdchainError, TransientError
from coldchain.core.records import digest_of
from coldchain.core.retrying import with_retries
from coldchain.releases.warehouse.imports import Origin
from coldchain.targets.bigquery_names import ModelName

REQUEST_SECONDS = 60
POLL_DELAYS = [0.5, 1, 2]  # after polls that fail, while a job that may change a model is awaited
MARK = "Imported by coldchain from "
# The status does not tell: a rate limit and a missing permission are both 403.
TRANSIENT_REASONS = {
    "backendError", "badGateway", "internalError", "rateLimitExceeded",
    "jobBackendError", "jobInternalError", "jobRateLimitExceeded", "stopped",
}  # fmt: skip
FIXES = {
    "accessDenied": "The account needs to run jobs in the project, to edit the dataset and to read the bucket.",
    "notFound": "Create the dataset, or correct the target's `bigquery`.",
    "quotaExceeded": "Run again when the quota has been renewed or raised.",
}


class MissingError(ColdchainError):
    """The project, dataset or model is not there."""


class BigQueryModel:
    """One model name in BigQuery, whether or not a model has it yet."""

    def __init__(self, name: ModelName) -> None:
        self.name = name
        self.quoted = f"`{name}`"  # its parts have been validated
        self._job_prefix = f"coldchain_{digest_of(name)[:16]}_"

    def origin(self) -> Origin | None:
        """Where the model was imported from, with no path if that is unknown. None if there is no such model."""
        with self._client() as client:
            model = self._get(client)
        return model and _origin_of(model)

    def create(self, origin: Origin) -> None:
        # Statements that define things take no parameters.
        options = f"MODEL_TYPE = {literal(origin.model_type)}, MODEL_PATH = {literal(origin.path)}"
        job, _ = self._query(f"CREATE OR REPLACE MODEL {self.quoted} OPTIONS ({options})")
        self._mark(origin, job)

    def drop(self) -> None:
        self._query(f"DROP MODEL IF EXISTS {self.quoted}")

    def predict(self, rows: Sequence[bigquery.StructQueryParameter]) -> list[dict[str, Any]]:
        sql = f"SELECT * FROM ML.PREDICT(MODEL {self.quoted}, (SELECT * FROM UNNEST(@examples)))"
        return self._query(sql, bigquery.ArrayQueryParameter("examples", "STRUCT", rows))[1]

    def await_jobs(self, cancel: bool = False) -> None:
        """A job outlives the process that started it, and would replace the model at some later time."""
        for job_id, location in self._unfinished().items():
            self._await(job_id, location, cancel)

    def _unfinished(self) -> dict[str, str | None]:
        """Their locations by id, as far as the account may list its jobs."""
        with self._client() as client, suppress(Forbidden, MethodNotImplemented):
            return {
                job.job_id: job.location
                for state in ("pending", "running")  # in this order, so that one that starts meanwhile is seen
                for job in client.list_jobs(state_filter=state, retry=None, timeout=REQUEST_SECONDS)
                if job.job_id.startswith(self._job_prefix)
            }
        return {}

    def _await(self, job_id: str, location: str | None, cancel: bool) -> None:
        """BigQuery only tries to cancel, so the job may still succeed."""
        where: dict[str, Any] = {"location": location, "retry": None, "timeout": REQUEST_SECONDS}

        def has_ended() -> bool:
            with self._client() as client, suppress(NotFound):
                if cancel:
                    client.cancel_job(job_id, **where)
                return bool(client.get_job(job_id, **where).state == "DONE")
            return True

        while not with_retries(has_ended, POLL_DELAYS):
            progress.say(f"waiting for the BigQuery job {job_id}")
            time.sleep(POLL_DELAYS[0])

    def _query(self, sql: str, *parameters: bigquery.ArrayQueryParameter) -> tuple[Any, list[dict[str, Any]]]:
        job, job_id = None, f"{self._job_prefix}{uuid.uuid4().hex}"
        try:
            with self._client() as client:
                settings = bigquery.QueryJobConfig(query_parameters=parameters, use_query_cache=False)
                job = client.query(sql, settings, job_id=job_id, retry=None, job_retry=None, timeout=REQUEST_SECONDS)
                return job, [dict(row) for row in job.result(retry=None, job_retry=None)]
        except BaseException as error:
            refused = isinstance(error, ColdchainError) and not isinstance(error, TransientError)
            if not parameters and (job.state != "DONE" if job else not refused):  # it may yet change the model
                with suppress(ColdchainError):  # whoever next reads the model waits for it
                    self._await(job_id, job.location if job else self._unfinished().get(job_id), cancel=True)
            raise

    def _get(self, client: bigquery.Client) -> Any:
        reference = bigquery.DatasetReference(self.name.project, self.name.dataset).model(self.name.model)
        with suppress(NotFound):
            return client.get_model(reference, retry=None, timeout=REQUEST_SECONDS)
        return None

    def _mark(self, origin: Origin, job: Any) -> None:
        """If the model does not say where it came from, write that in its description."""
        with self._client() as client, suppress(PreconditionFailed):
            model = self._get(client)
            if model and _origin_of(model) != origin:
                replaced_since = model.created and job.ended and model.created > job.ended
                if not replaced_since:
                    model.description = f"{MARK}{origin.path}"
                    client.update_model(model, ["description"], retry=None, timeout=REQUEST_SECONDS)

    @contextmanager
    def _client(self) -> Iterator[bigquery.Client]:
        try:
            with _connect(self.name.project) as client:
                yield client
        except GoogleAPICallError as error:
            raise _explained(error, self.name) from None  # with its cause, it would be retried by its status
        except (OSError, TransportError) as error:
            raise TransientError(f"BigQuery could not be reached for {self.name}: {error}") from None
        except (DefaultCredentialsError, RefreshError) as error:
            raise ColdchainError(
                f"There are no working Google credentials for {self.name}: {error} "
                "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
            ) from None


def literal(text: str) -> str:
    """A GoogleSQL string that holds exactly this text."""
    escaped = (f"\\U{ord(each):08x}" if each in "\\'\"" or not each.isprintable() else each for each in text)
    return f"'{''.join(escaped)}'"


def _origin_of(model: Any) -> Origin:
    """The form of `modelUri` is not documented: it may name the folder, a pattern or a file, or be missing."""
    if (model.description or "").startswith(MARK):
        return Origin(model.model_type, model.description.removeprefix(MARK))
    options = model.training_runs[-1].get("trainingOptions", {}) if model.training_runs else {}
    folder = re.sub(r"/(\*|[^/]*\.\w+)?$", "", options.get("modelUri", ""))
    return Origin(model.model_type, folder and f"{folder}/*")


def _connect(project: str) -> bigquery.Client:
    if emulator := os.environ.get("BIGQUERY_EMULATOR_HOST"):
        endpoint = emulator if "://" in emulator else f"http://{emulator}"
        return bigquery.Client(project, AnonymousCredentials(), client_options={"api_endpoint": endpoint})
    return bigquery.Client(project)


def _explained(error: GoogleAPICallError, name: ModelName) -> ColdchainError:
    first: dict[str, str] = next(iter(error.errors), {})
    reason = first.get("reason", "")
    text = f"BigQuery refused {name} ({reason or error.code}): {(first.get('message') or error.message).rstrip('.')}."
    busy = error.code is not None and (error.code == 429 or error.code >= 500)
    if reason in TRANSIENT_REASONS or (busy and not reason):
        return TransientError(text)
    return (MissingError if reason == "notFound" else ColdchainError)(f"{text} {FIXES.get(reason, '')}".strip())
