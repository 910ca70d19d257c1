"""Replacing live BigQuery models: all of them, or none."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from coldchain.core import progress
from coldchain.core.errors import ColdchainError
from coldchain.releases.warehouse.client import BigQueryModel
from coldchain.releases.warehouse.imports import Import, Origin, model_types


@contextmanager
def replaced(imports: Sequence[Import]) -> Iterator[None]:
    """Import the models that differ. If that or the block fails, put back what was there.

    BigQuery has no transaction for models, but each one remembers where it was imported from.
    """
    touched: list[tuple[BigQueryModel, Origin | None]] = []
    try:
        for each in imports:
            model = BigQueryModel(each.name)
            model.await_jobs()
            before = model.origin()
            if before == each.origin:
                continue
            if before and not _is_imported(before):
                raise ColdchainError(
                    f"{each.name} is a {before.model_type} model that was not imported, so it could not be brought "
                    "back once replaced. Drop it, or give the target's `bigquery` another name."
                )
            progress.say(f"importing {each.name}")
            touched.append((model, before))  # first, since a statement whose answer is lost may still have run
            model.create(each.origin)
        yield
    except BaseException as error:
        failures = [failure for model, before in touched if (failure := _restore(model, before))]
        if failures:
            kind = type(error) if isinstance(error, ColdchainError) else ColdchainError
            raise kind("\n".join([str(error), *failures, "Run the same command again to set that right."])) from None
        raise


def realigned(imports: Sequence[Import], folder: str, checked: Collection[str]) -> bool:
    """Import again the models that came from another release in `folder`, or are `checked`. True if any was."""
    strayed = []
    for each in imports:
        model = BigQueryModel(each.name)
        model.await_jobs()
        now = model.origin()
        is_ours = each.target in checked or (now is not None and now.path.startswith(f"gs://{folder}/"))
        if now != each.origin and is_ours and (now is None or _is_imported(now)):
            strayed.append(each)
            progress.say(f"importing {each.name}")
            model.create(each.origin)
    return bool(strayed)


def _is_imported(origin: Origin) -> bool:
    return bool(origin.path) or origin.model_type in model_types().values()


def _restore(model: BigQueryModel, before: Origin | None) -> str | None:
    try:
        model.await_jobs()
        if model.origin() == before or (before and not before.path):
            return None
        if before:
            model.create(before)
        else:
            model.drop()
    except ColdchainError as error:
        return f"{model.name} may now differ from the live release, as it could not be put back. {error}"
    return None
