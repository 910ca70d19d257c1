"""BigQuery's official client, without its own long retries: the stage's policy decides those."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from google.api_core.exceptions import GoogleAPICallError, NotFound
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
from google.cloud import bigquery

from coldchain.core.errors import ColdchainError, TransientError
from coldchain.releases.warehouse.imports import Origin
from coldchain.targets.bigquery_names import ModelName

REQUEST_SECONDS = 60
# The status does not tell: a rate limit and a missing permission are both 403.
TRANSIENT_REASONS = {
    "backendError", "badGateway", "internalError", "rateLimitExceeded",
    "jobBackendError", "jobInternalError", "jobRateLimitExceeded",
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

    def origin(self) -> Origin | None:
        """Where the model was imported from. None if there is no such model."""
        with self._client() as client:
            reference = bigquery.DatasetReference(self.name.project, self.name.dataset).model(self.name.model)
            try:
                model = client.get_model(reference, retry=None, timeout=REQUEST_SECONDS)
            except NotFound:
                return None
        options = model.training_runs[-1].get("trainingOptions", {}) if model.training_runs else {}
        return Origin(model.model_type, options.get("modelUri", ""))

    def create(self, origin: Origin) -> None:
        # Statements that define things take no parameters.
        options = f"MODEL_TYPE = {literal(origin.model_type)}, MODEL_PATH = {literal(origin.path)}"
        self._query(f"CREATE OR REPLACE MODEL {self.quoted} OPTIONS ({options})")

    def drop(self) -> None:
        self._query(f"DROP MODEL IF EXISTS {self.quoted}")

    def predict(self, rows: Sequence[bigquery.StructQueryParameter]) -> list[dict[str, Any]]:
        sql = f"SELECT * FROM ML.PREDICT(MODEL {self.quoted}, (SELECT * FROM UNNEST(@examples)))"
        return self._query(sql, bigquery.ArrayQueryParameter("examples", "STRUCT", rows))

    def _query(self, sql: str, *parameters: bigquery.ArrayQueryParameter) -> list[dict[str, Any]]:
        with self._client() as client:
            settings = bigquery.QueryJobConfig(query_parameters=parameters, use_query_cache=False)
            job = client.query(sql, settings, retry=None, job_retry=None, timeout=REQUEST_SECONDS)
            return [dict(row) for row in job.result(retry=None, job_retry=None)]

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
