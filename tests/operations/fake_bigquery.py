"""The part of BigQuery's REST API that imports and calls models: jobs.insert, get, list, cancel and
getQueryResults, and models.get and patch. It runs a model's files from the GCS emulator in TensorFlow or LiteRT."""

import base64
import json
import re
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from operations.loopback import Service, as_json, google_error

from coldchain.tensorflow.startup import import_tensorflow

NAME = r"`([\w.:-]+)`"
STRING = r"'((?:[^'\\]|\\U[0-9a-f]{8})*)'"
CREATE = re.compile(rf"CREATE OR REPLACE MODEL {NAME} OPTIONS \(MODEL_TYPE = {STRING}, MODEL_PATH = {STRING}\)")
DROP = re.compile(rf"DROP MODEL IF EXISTS {NAME}")
PREDICT = re.compile(rf"SELECT \* FROM ML\.PREDICT\(MODEL {NAME}, \(SELECT \* FROM UNNEST\(@(\w+)\)\)\)")
READERS = {
    "FLOAT64": float,
    "INT64": int,
    "BOOL": lambda text: text == "true",
    "STRING": str.encode,
    "BYTES": base64.b64decode,
}
COLUMN_TYPES = {"f": "FLOAT", "i": "INTEGER", "u": "INTEGER", "b": "BOOLEAN", "O": "STRING", "S": "STRING"}


class JobError(Exception):
    """With a reason and a message."""


@dataclass
class Model:
    type: str
    path: str = ""
    inputs: dict = None  # name: (dtype, the shape of a row)
    call: object = None
    description: str = ""
    created: int = field(default_factory=lambda: time.time_ns() // 1_000_000)


@dataclass(eq=False)
class Job:
    resource: dict
    results: dict = field(default_factory=lambda: {"totalRows": "0"})

    def end(self, error=None):
        failure = error and dict(zip(("reason", "message"), error.args, strict=True))
        status = {"state": "DONE"} | ({"errorResult": failure, "errors": [failure]} if error else {})
        self.resource |= {"status": status, "statistics": {"endTime": str(time.time_ns() // 1_000_000)}}


class BigQuery(Service):
    def __init__(self, storage, datasets):
        super().__init__()
        self.storage = storage
        self.datasets = datasets
        self.models = {}
        self.jobs = {}
        self.statements = []
        self.job_fault = lambda sql: None  # the reason to fail a job with
        self.cancels_in_time = True  # the service promises only to try
        self.reported_uri = lambda path: path.removesuffix("*")  # its form is not documented
        self.distort = lambda name, outputs: outputs

    def answer(self, request):
        if len(request.body) > 10_000_000:
            return google_error(413, "requestTooLarge")
        match [request.method, *request.path.removeprefix("/bigquery/v2/projects/").split("/")]:
            case ["POST", _, "jobs"]:
                return as_json(self._insert(json.loads(request.body)).resource)
            case ["GET", _, "jobs"]:
                return as_json({"jobs": [job.resource for job in self.running]})
            case [_, _, "jobs" | "queries", name, *_] if name not in self.jobs:
                return google_error(404, "notFound", f"Not found: Job {name}")
            case ["GET", _, "jobs", name]:
                return as_json(self._polled(self.jobs[name]).resource)
            case ["POST", _, "jobs", name, "cancel"]:
                if self.cancels_in_time and self.jobs[name] in self.running:
                    self.jobs[name].end(JobError("stopped", "Job execution was cancelled: User requested cancellation"))
                return as_json({"job": self.jobs[name].resource})
            case ["GET", _, "queries", name]:
                job = self._polled(self.jobs[name])
                state = {"jobReference": job.resource["jobReference"], "jobComplete": job not in self.running}
                return as_json(state | (job.results if state["jobComplete"] else {}))
            case [method, project, "datasets", dataset, "models", name]:
                if not (model := self.models.get(f"{project}.{dataset}.{name}")):
                    return google_error(404, "notFound", f"Not found: Model {project}:{dataset}.{name}")
                if method == "PATCH":
                    if request.headers.get("If-Match", str(model.created)) != str(model.created):
                        return google_error(412, "conditionNotMet")
                    model.description = json.loads(request.body)["description"]
                uri = model.path and self.reported_uri(model.path)
                return as_json(
                    {
                        "modelReference": {"projectId": project, "datasetId": dataset, "modelId": name},
                        "modelType": model.type,
                        "description": model.description,
                        "creationTime": str(model.created),
                        "etag": str(model.created),
                        "trainingRuns": [{"trainingOptions": {"modelUri": uri} if uri else {}}],
                    }
                )
        return google_error(501, "notImplemented")

    @property
    def running(self):
        return [job for job in self.jobs.values() if job.resource["status"]["state"] != "DONE"]

    def let_time_pass(self):
        for job in self.running:
            self._finish(job)

    def _insert(self, resource):
        query = resource["configuration"]["query"]
        assert query["useLegacySql"] is False
        self.statements.append(query["query"])
        resource["jobReference"]["location"] = "US"
        job = self.jobs[resource["jobReference"]["jobId"]] = Job(resource | {"status": {"state": "RUNNING"}})
        return job

    def _polled(self, job):
        """A job has no effect until it ends, and here it ends when it is asked after."""
        if job in self.running:
            self._finish(job)
        return job

    def _finish(self, job):
        query = job.resource["configuration"]["query"]
        try:
            job.results = self._run(query["query"], query.get("queryParameters", [])) or job.results
            job.end()
        except JobError as error:
            job.end(error)

    def _run(self, sql, parameters):
        if reason := self.job_fault(sql):
            raise JobError(reason, "as the test asked")
        if match := CREATE.fullmatch(sql):
            name, model_type, path = match.groups()
            if name.rpartition(".")[0] not in self.datasets:
                raise JobError("notFound", f"Not found: Dataset {name.rpartition('.')[0]}")
            self.models[name] = self._import(model_type, re.sub(r"\\U(.{8})", lambda code: chr(int(code[1], 16)), path))
        elif match := DROP.fullmatch(sql):
            self.models.pop(match[1], None)
        elif match := PREDICT.fullmatch(sql):
            if match[1] not in self.models:
                raise JobError("notFound", f"Not found: Model {match[1]}")
            return self._predict(match[1], _columns(next(each for each in parameters if each["name"] == match[2])))
        else:
            raise JobError("invalidQuery", f"Syntax error in {sql}")
        return None

    def _import(self, model_type, path):
        if not (match := re.fullmatch(r"gs://([^/]+)/(.*/)\*", path)):
            raise JobError("invalidQuery", "MODEL_PATH is not a Cloud Storage URI that ends in /*")
        bucket, prefix = match.groups()
        with tempfile.TemporaryDirectory() as folder:
            for name in self.storage.names(bucket, prefix):
                file = Path(folder, name.removeprefix(prefix))
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self.storage.read(bucket, name))
            try:
                return Model(model_type, path, *LOADERS[model_type](Path(folder)))
            except Exception as error:
                raise JobError("invalidQuery", f"The model cannot be parsed: {error}") from None

    def _predict(self, name, columns):
        model = self.models[name]
        if missing := model.inputs.keys() - columns.keys():
            raise JobError("invalidQuery", f"Columns {sorted(missing)} are not found in the input data")
        rows = len(next(iter(columns.values())))
        for key, (_, shape) in model.inputs.items():
            if columns[key].ndim - 1 != len(shape):
                raise JobError("invalidQuery", f"Column {key} is not convertible to a tensor of rank {len(shape) + 1}")
        feeds = {key: columns[key].astype(dtype) for key, (dtype, _) in model.inputs.items()}
        table = self.distort(name, model.call(feeds)) | columns
        schema = [
            {"name": key, "type": COLUMN_TYPES[array.dtype.kind], "mode": "REPEATED" if array.ndim > 1 else "NULLABLE"}
            for key, array in table.items()
        ]
        backwards = [{"f": [_cell(array[row, ...]) for array in table.values()]} for row in reversed(range(rows))]
        return {"schema": {"fields": schema}, "rows": backwards, "totalRows": str(rows)}


def _columns(parameter):
    rows = parameter["parameterValue"]["arrayValues"]
    return {
        column["name"]: np.stack([_tensor(column["type"], row["structValues"][column["name"]]) for row in rows])
        for column in parameter["parameterType"]["arrayType"]["structTypes"]
    }


def _tensor(kind, cell):
    """A scalar, an ARRAY, or STRUCT<ARRAY<INT64>, ARRAY<T>>: sizes and values, as ML.DECODE_IMAGE gives them."""
    if kind["type"] == "STRUCT":
        sizes, values = (_tensor(each["type"], cell["structValues"][each["name"]]) for each in kind["structTypes"])
        return values.reshape(sizes)
    sql_type = kind.get("arrayType", kind)["type"]
    read = READERS[sql_type]
    values = [read(each["value"]) for each in cell["arrayValues"]] if "arrayValues" in cell else read(cell["value"])
    return np.array(values, object if sql_type in ("STRING", "BYTES") else None)


def _cell(array):
    if array.ndim:
        return {"v": [_cell(np.asarray(each, array.dtype)) for each in array.flat]}
    value = array.item()
    return {"v": value.decode(errors="replace") if isinstance(value, bytes) else json.dumps(value)}


def _load_saved_model(folder):
    import_tensorflow()
    import tensorflow as tf

    loaded = tf.saved_model.load(str(folder))
    specs = loaded.signatures["serving_default"].structured_input_signature[1]
    inputs = {
        name: (spec.dtype.as_numpy_dtype, [size or -1 for size in spec.shape[1:]]) for name, spec in specs.items()
    }

    def call(feeds):
        outputs = loaded.signatures["serving_default"](**{name: tf.constant(feeds[name]) for name in feeds})
        return {name: value.numpy() for name, value in outputs.items()}

    return inputs, call


def _load_tflite(folder):
    from ai_edge_litert.interpreter import Interpreter

    [file] = folder.glob("*.tflite")
    runner = Interpreter(model_content=file.read_bytes()).get_signature_runner("serving_default")
    details = runner.get_input_details()
    return {name: (each["dtype"], each["shape_signature"][1:]) for name, each in details.items()}, lambda feeds: runner(
        **feeds
    )


LOADERS = {"TENSORFLOW": _load_saved_model, "TENSORFLOW_LITE": _load_tflite}
