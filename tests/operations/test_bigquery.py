from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from operations.candidates import candidate_of, config_for, validated
from operations.fake_bigquery import BigQuery, Model
from operations.loopback import HANG_UP, google_error
from operations.project import Project

from coldchain.core.errors import ColdchainError, ConfigError, GateError, TransientError
from coldchain.core.records import Example
from coldchain.pipeline.run import Run
from coldchain.releases.operating import promote, rollback
from coldchain.releases.publishing import publish
from coldchain.releases.switching import mend
from coldchain.releases.warehouse import checking, client
from coldchain.releases.warehouse.imports import Origin
from coldchain.store import blobs
from coldchain.store.arrays import put_arrays
from coldchain.store.home import scratch
from coldchain.targets import bigquery_names
from coldchain.tasks.publish import publish as publish_stage
from coldchain.tensorflow.startup import import_tensorflow

NAMES = {"saved": "my-project.models.saved", "lite": "my-project.models.lite"}
SAVED = {"saved": NAMES["saved"]}
FORMATS = {"saved": "saved_model", "lite": "tflite"}


@pytest.fixture
def bigquery(gcs, monkeypatch):
    monkeypatch.setattr(client, "POLL_DELAYS", [0, 0])
    with BigQuery(gcs, datasets={"my-project.models"}) as fake:
        monkeypatch.setenv("BIGQUERY_EMULATOR_HOST", fake.url)
        yield fake


def config_with(place, models=NAMES, **options):
    targets = {name: {"format": FORMATS[name], "bigquery": model} for name, model in models.items()}
    return config_for(place.to, **options, **targets)


def exported(function, inputs, outputs, targets):
    """A candidate whose files TensorFlow's own tools wrote."""
    import_tensorflow()
    import tensorflow as tf

    specs = [tf.TensorSpec([None, *array.shape[1:]], tf.as_dtype(array.dtype), name) for name, array in inputs.items()]
    files = {}
    with scratch() as folder:
        tf.saved_model.save(tf.Module(), str(folder), tf.function(function).get_concrete_function(*specs))
        if "lite" in targets:
            files["lite"] = {
                "model.tflite": blobs.put_bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert())
            }
        files["saved"] = blobs.take_folder(folder)
    return candidate_of(
        *(validated(name, FORMATS[name], files[name]) for name in targets),
        examples=[Example(entry="serving_default", inputs=put_arrays(inputs))],
        outputs=[put_arrays(outputs)],
    )


@cache
def scaling(factor):
    def model(x, count):
        return {"scaled": x * factor, "next": count + 1}

    inputs = {
        "x": np.random.default_rng(0).normal(size=(5, 2, 3)).astype("float32"),
        "count": np.arange(5, dtype="int32"),
    }
    return exported(model, inputs, model(**inputs), NAMES)


def releases_in(bigquery):
    """The release that each model came from. A staging model that was left behind would show here."""
    return {name: model.path.split("/")[-3] for name, model in bigquery.models.items()}


def all_at(release):
    return dict.fromkeys(NAMES.values(), release)


def test_both_formats_are_checked_under_a_staging_name_and_then_go_live(bucket, bigquery):
    release = publish(config_with(bucket), scaling(2)).release
    assert {name: (model.type, model.path) for name, model in bigquery.models.items()} == {
        NAMES["saved"]: ("TENSORFLOW", f"{bucket.to}/model/{release}/saved/*"),
        NAMES["lite"]: ("TENSORFLOW_LITE", f"{bucket.to}/model/{release}/lite/*"),
    }
    steps = [(sql.split()[0], "_staging_" in sql) for sql in bigquery.statements]
    assert steps == [("CREATE", True), ("SELECT", True), ("DROP", True)] * 2 + [("CREATE", False)] * 2
    bigquery.statements.clear()
    assert publish(config_with(bucket), scaling(2)).status == "unchanged"
    assert not bigquery.statements


def test_a_whole_run_takes_a_jax_model_into_bigquery(bucket, bigquery, tmp_path):
    targets = {name: {"format": FORMATS[name], "bigquery": NAMES[name], "quantize": "float16"} for name in NAMES}
    project = Project(tmp_path, targets=targets, publish={"to": bucket.to})
    assert all_at(project.run()["release"]) == releases_in(bigquery)
    for model in bigquery.models.values():
        np.testing.assert_allclose(model.call({"x": project.x})["output"], project.expected, atol=1e-2)


def test_an_unchanged_release_is_imported_when_bigquery_is_added_or_its_model_is_dropped(bucket, bigquery):
    release = publish(config_with(bucket, dict.fromkeys(NAMES)), scaling(2)).release
    assert not bigquery.requests
    publish(config_with(bucket), scaling(2))
    assert releases_in(bigquery) == all_at(release)
    assert sum("ML.PREDICT" in sql for sql in bigquery.statements) == 2
    del bigquery.models[NAMES["lite"]]
    publish(config_with(bucket), scaling(2))
    assert releases_in(bigquery) == all_at(release)


@pytest.mark.parametrize(
    ("distort", "words"),
    [
        (lambda scaled: {"scaled": scaled * 1.001}, "has an error of .*, over max_error 0.0001"),
        (lambda scaled: {"scaled": scaled * np.nan}, "is nan at"),
        (lambda scaled: {"scaled": scaled[:, 0]}, "has 15 values where the source model's has 30"),
        (lambda scaled: {}, "is missing"),
    ],
)
def test_wrong_answers_from_the_last_target_change_nothing(bucket, bigquery, distort, words):
    config = config_with(bucket)
    live = publish(config, scaling(2)).release
    bigquery.distort = lambda name, out: {"next": out["next"], **distort(out["scaled"])} if ".lite" in name else out
    with pytest.raises(GateError, match=f"'scaled' of lite {words}"):
        publish(config, scaling(3))
    assert (bucket.live, releases_in(bigquery)) == (live, all_at(live))
    assert promote(config).release == live


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize("failing", ["second model", "latest.json"])
def test_a_late_failure_puts_back_the_models_already_replaced(bucket, bigquery, gcs, failing, first_release):
    config = config_with(bucket)
    before = {} if first_release else all_at(publish(config, scaling(2)).release)
    if failing == "second model":
        bigquery.job_fault = lambda sql: f"CREATE OR REPLACE MODEL `{NAMES['lite']}`" in sql and "accessDenied"
    else:
        gcs.fault = lambda request: str(request.uploads).endswith(failing) and google_error(403, "forbidden")
    with pytest.raises(ColdchainError, match=r"accessDenied|Forbidden"):
        publish(config, scaling(3))
    assert releases_in(bigquery) == before
    assert "latest.json" not in bucket.listing() if first_release else all_at(bucket.live) == before
    bigquery.job_fault = gcs.fault = lambda _: None
    assert all_at(publish(config, scaling(3)).release) == releases_in(bigquery) == all_at(bucket.live)


def test_a_model_that_cannot_be_put_back_is_named(bucket, bigquery):
    config = config_with(bucket)
    live = publish(config, scaling(2)).release
    bigquery.job_fault = lambda sql: (f"`{NAMES['lite']}`" in sql or live in sql) and "backendError"
    with pytest.raises(TransientError, match=f"{NAMES['saved']} may now differ from the live release"):
        publish(config, scaling(3))
    bigquery.job_fault = lambda sql: None
    assert publish(config, scaling(2)).status == "unchanged"
    assert releases_in(bigquery) == all_at(live)


def test_rollback_hold_and_promote_move_the_models_too(bucket, bigquery):
    config = config_with(bucket)
    first, _ = (publish(config, scaling(factor)).release for factor in (2, 3))
    rollback(config)
    assert releases_in(bigquery) == all_at(first)
    bigquery.statements.clear()
    held = publish(config, scaling(4))
    assert (held.status, releases_in(bigquery)) == ("held", all_at(first))
    assert ["_staging_" in sql for sql in bigquery.statements] == [True] * 6
    promote(config)
    assert releases_in(bigquery) == all_at(held.release) == all_at(bucket.live)


def test_a_run_that_loses_a_race_with_a_rollback_leaves_the_held_models(bucket, bigquery, gcs):
    config = config_with(bucket)
    first, _ = (publish(config, scaling(factor)).release for factor in (2, 3))

    def overtake(request):
        if str(request.uploads).endswith("history.json"):
            gcs.fault = lambda request: None
            rollback(config)

    gcs.fault = overtake
    assert publish(config, scaling(4)).status == "held"
    assert (bucket.live, releases_in(bigquery)) == (first, all_at(first))


@pytest.mark.parametrize(
    ("answer", "reason", "transient"),
    [
        (google_error(403, "rateLimitExceeded"), None, True),
        (google_error(403, "accessDenied"), None, False),
        (google_error(403, "quotaExceeded"), None, False),
        (google_error(501, "notImplemented"), None, False),
        ((503, {}, b"busy"), None, True),
        (HANG_UP, None, True),
        (None, "jobBackendError", True),
        (None, "invalidQuery", False),
        (None, "aReasonThatTheClientCalls500", False),
    ],
)
def test_the_reason_decides_a_retry_and_the_client_makes_none(bucket, bigquery, answer, reason, transient):
    bigquery.fault, bigquery.job_fault = lambda request: answer, lambda sql: reason
    with pytest.raises(ColdchainError) as raised:
        publish(config_with(bucket), scaling(2))
    assert isinstance(raised.value, TransientError) == transient
    assert sum(b"CREATE" in request.body for request in bigquery.requests) == 1


def live_import(bigquery):
    """The running job, if it replaces a live model."""
    statements = [job.resource["configuration"]["query"]["query"] for job in bigquery.running]
    return any(sql.startswith("CREATE") and "_staging_" not in sql for sql in statements)


@pytest.mark.parametrize("cancels_in_time", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("lost", ["its first poll", "the answer to its insert"])
def test_a_job_that_was_lost_sight_of_is_stopped_or_undone(bucket, bigquery, lost, cancels_in_time):
    config = config_with(bucket, SAVED)
    live = publish(config, scaling(2)).release
    bigquery.cancels_in_time = cancels_in_time

    def lose(request):
        inserts = b"CREATE" in request.body and b"_staging_" not in request.body
        if live_import(bigquery) if lost == "its first poll" else inserts and bigquery.answer(request):
            bigquery.fault = lambda request: None
            return google_error(503, "backendError")
        return None

    bigquery.fault = lose
    with pytest.raises(TransientError):
        publish(config, scaling(3))
    bigquery.let_time_pass()
    assert (bucket.live, releases_in(bigquery)) == (live, {NAMES["saved"]: live})


@pytest.mark.parametrize("then", ["the run is cancelled", "another run comes"])
def test_a_job_whose_worker_was_killed_does_not_land_later(bucket, bigquery, then, monkeypatch):
    config = config_with(bucket, SAVED)
    _, left = (publish(config, scaling(factor)).release for factor in (2, 3))
    live = rollback(config).release
    bigquery.cancels_in_time = False
    with monkeypatch.context() as patch:  # leaves the job running, as kill -9 does
        patch.setattr("google.cloud.bigquery.QueryJob.result", lambda *_, **__: [])
        patch.setattr(client.BigQueryModel, "_mark", lambda *_: None)
        origin = Origin("TENSORFLOW", f"{bucket.to}/model/{left}/saved/*")
        client.BigQueryModel(bigquery_names.parse(NAMES["saved"])).create(origin)
    assert live_import(bigquery)
    if then == "another run comes":
        publish(config, scaling(2))
    else:

        def interrupt(*_):
            raise KeyboardInterrupt

        step = SimpleNamespace(config=config, run=Run(config), pool=SimpleNamespace(call=interrupt))
        with pytest.raises(KeyboardInterrupt):
            publish_stage.body(step, scaling(3))
    bigquery.let_time_pass()
    assert releases_in(bigquery) == {NAMES["saved"]: live}


def test_a_first_release_that_was_cancelled_leaves_no_model(bucket, bigquery):
    config = config_with(bucket, SAVED)
    publish(config, scaling(2))
    bucket.delete("history.json", "latest.json")  # as when it was stopped just after its import
    mend(config)
    assert not bigquery.models


def test_an_unchanged_rerun_that_races_a_rollback_leaves_the_held_model(bucket, bigquery):
    config = config_with(bucket, SAVED)
    first, _ = (publish(config, scaling(factor)).release for factor in (2, 3))

    def overtake(request):
        if "/models/saved" in request.path:
            bigquery.fault = lambda request: None
            rollback(config)

    bigquery.fault = overtake
    publish(config, scaling(3))
    assert (bucket.live, releases_in(bigquery)) == (first, {NAMES["saved"]: first})


@pytest.mark.parametrize("reported", [lambda path: None, lambda path: "gs://a-copy-of-its-own/1"])
def test_where_a_model_came_from_is_known_whatever_uri_is_reported(bucket, bigquery, gcs, reported):
    config, bigquery.reported_uri = config_with(bucket, SAVED), reported
    _, live = (publish(config, scaling(factor)).release for factor in (2, 3))
    bigquery.statements.clear()
    assert (publish(config, scaling(3)).status, bigquery.statements) == ("unchanged", [])
    gcs.fault = lambda request: str(request.uploads).endswith("history.json") and google_error(403, "forbidden")
    with pytest.raises(ColdchainError, match="Forbidden"):
        rollback(config)
    assert releases_in(bigquery) == {NAMES["saved"]: live}


def test_an_account_that_may_not_list_jobs_still_releases(bucket, bigquery):
    bigquery.fault = lambda each: (
        each.method == "GET" and each.path.endswith("/jobs") and google_error(403, "accessDenied")
    )
    assert publish(config_with(bucket, SAVED), scaling(2)).status == "released"


def test_a_target_judged_by_kl_alone_is_still_checked(bucket, bigquery):
    plain = scaling(2)
    lenient = plain.targets["saved"].model_copy(update={"max_error": np.inf, "max_kl": 0.1})
    bigquery.distort = lambda name, out: out | {"scaled": out["scaled"] * np.nan}
    with pytest.raises(GateError, match="is nan at"):
        publish(config_with(bucket, SAVED), plain.model_copy(update={"targets": {"saved": lenient}}))


def test_a_missing_dataset_and_a_trained_model_are_explained(bucket, bigquery):
    with pytest.raises(ColdchainError, match=r"Not found: Dataset my-project\.absent\. Create the dataset"):
        publish(config_with(bucket, {"saved": "my-project.absent.saved"}), scaling(2))
    bigquery.models[NAMES["saved"]] = trained = Model("LINEAR_REGRESSION")
    with pytest.raises(ColdchainError, match="LINEAR_REGRESSION model that was not imported"):
        publish(config_with(bucket), scaling(2))
    assert bigquery.models == {NAMES["saved"]: trained}


def test_text_stays_text_in_paths_and_values(bucket, bigquery, monkeypatch):
    import_tensorflow()
    import tensorflow as tf

    monkeypatch.setenv("BIGQUERY_EMULATOR_HOST", bigquery.url.removeprefix("http://"))
    inputs = {"text": np.array([b"it's", "é`;".encode()], object), "raw": np.array([b"\xff\0", b""], object)}
    outputs = {"twice": inputs["text"] * 2, "empty": np.array([False, True])}
    strings = exported(lambda text, raw: {"twice": text + text, "empty": tf.equal(raw, "")}, inputs, outputs, ["saved"])
    bucket.to += "/o'brien é"
    release = publish(config_with(bucket, {"saved": NAMES["saved"]}), strings).release
    assert bigquery.models[NAMES["saved"]].path == f"{bucket.to}/model/{release}/saved/*"
    assert not any("it's" in sql or "o'brien" in sql for sql in bigquery.statements)
    with pytest.raises(ColdchainError, match="has no target 'lite'"):
        promote(config_with(bucket))


def test_rows_are_split_to_fit_a_request(bucket, bigquery, monkeypatch):
    monkeypatch.setattr(checking, "REQUEST_BYTES", 100)
    with pytest.raises(GateError, match="One row of the examples takes"):
        publish(config_with(bucket), scaling(2))
    monkeypatch.setattr(checking, "REQUEST_BYTES", 1800)
    assert publish(config_with(bucket), scaling(2)).status == "released"
    assert sum("ML.PREDICT" in sql for sql in bigquery.statements) == 6


def test_integer_inputs_are_refused_before_any_work():
    with pytest.raises(ConfigError, match="Remove integer_io"):
        config_for(
            "gs://bucket/a", lite={"format": "tflite", "quantize": "int8", "integer_io": True, "bigquery": "p.d.m"}
        )


def test_names():
    assert bigquery_names.parse("example.com:my-project.data_1.Model") == ("example.com:my-project", "data_1", "Model")
    for bad in (
        "d.m",
        "p.d.m.x",
        "p..m",
        "My_Project.d.m",
        "p.d-1.m",
        "p.d.m`",
        "p.d.m\n",
        "p.d.é",
        "p.d." + "m" * 1001,
    ):
        with pytest.raises(ValueError, match="is not a BigQuery"):
            bigquery_names.parse(bad)
