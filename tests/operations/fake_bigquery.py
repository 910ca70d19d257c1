"""The part of BigQuery's REST API that imports and calls models: jobs.insert, jobs.get, jobs.getQueryResults and
models.get. It downloads a model's files from the GCS emulator and runs them in TensorFlow or LiteRT."""

import base64
import json
import re
import tempfile
from dataclasses import dataclass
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


class BigQuery(Service):
    def __init__(self, storage, datasets):
        super().__init__()
        self.storage = storage
        self.datasets = datasets
        self.models = {}
        self.jobs = {}
        self.statements = []
        self.job_fault = lambda sql: None  # the reason to fail a job with
        self.distort = lambda name, outputs: outputs

    def answer(self, request):
        if len(request.body) > 10_000_000:
            return google_error(413, "requestTooLarge")
        match [request.method, *request.path.removeprefix("/bigquery/v2/projects/").split("/")]:
            case ["POST", _, "jobs"]:
                return as_json(self._insert(json.loads(request.body)))
            case ["GET", _, "jobs", job]:
                return as_json(self.jobs[job][0])
            case ["GET", _, "queries", job]:
                resource, results = self.jobs[job]
                return as_json({"jobReference": resource["jobReference"], "jobComplete": True, **results})
            case ["GET", project, "datasets", dataset, "models", name]:
                if not (model := self.models.get(f"{project}.{dataset}.{name}")):
                    return google_error(404, "notFound", f"Not found: Model {project}:{dataset}.{name}")
                reference = {"projectId": project, "datasetId": dataset, "modelId": name}
                runs = [{"trainingOptions": {"modelUri": model.path} if model.path else {}}]
                return as_json({"modelReference": reference, "modelType": model.type, "trainingRuns": runs})
        return google_error(501, "notImplemented")

    def _insert(self, job):
        query, status, results = job["configuration"]["query"], {"state": "DONE"}, {"totalRows": "0"}
        self.statements.append(query["query"])
        try:
            assert query["useLegacySql"] is False
            results = self._run(query["query"], query.get("queryParameters", [])) or results
        except JobError as error:
            failure = dict(zip(("reason", "message"), error.args, strict=True))
            status |= {"errorResult": failure, "errors": [failure]}
        job["jobReference"]["location"] = "US"
        self.jobs[job["jobReference"]["jobId"]] = job | {"status": status}, results
        return job | {"status": {"state": "RUNNING"}}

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
        feeds = {key: columns[key].astype(dtype).reshape(rows, *shape) for key, (dtype, shape) in model.inputs.items()}
        table = self.distort(name, model.call(feeds)) | columns
        schema = [
            {"name": key, "type": COLUMN_TYPES[array.dtype.kind], "mode": "REPEATED" if array.ndim > 1 else "NULLABLE"}
            for key, array in table.items()
        ]
        backwards = [{"f": [_cell(array[row, ...]) for array in table.values()]} for row in reversed(range(rows))]
        return {"schema": {"fields": schema}, "rows": backwards, "totalRows": str(rows)}


def _columns(parameter):
    columns = {}
    for field in parameter["parameterType"]["arrayType"]["structTypes"]:
        cells = [row["structValues"][field["name"]] for row in parameter["parameterValue"]["arrayValues"]]
        sql_type = field["type"].get("arrayType", field["type"])["type"]
        read = READERS[sql_type]
        values = [
            [read(each["value"]) for each in cell["arrayValues"]] if "arrayValues" in cell else read(cell["value"])
            for cell in cells
        ]
        columns[field["name"]] = np.array(values, object if sql_type in ("STRING", "BYTES") else None)
    return columns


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
