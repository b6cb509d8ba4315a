"""Re-checks the output directory of a run or of an audit."""

import os
from pathlib import Path

from verifier.checker.batch import NamedCheck
from verifier.errors import InputError
from verifier.extensions.references import allow_uninstalled_extensions
from verifier.jobs.checking import check_run
from verifier.jobs.storage import store


def check_folder(
    folder: str | os.PathLike[str], job: str | os.PathLike[str] | None = None
) -> list[NamedCheck]:
    """Check each instance of the run, or each item of the audit's evidence, in `folder`.

    `job` is needed only if the output directory has moved relative to the job or audit file.
    """
    directory = Path(folder)
    job_path = Path(job) if job else None
    try:
        is_audit = (directory / "audit.json").exists()
        is_run = any((directory / name).exists() for name in (store.RESULTS, store.RUNS))
        if not is_audit and not is_run:
            raise InputError(f"{directory}: contains neither {store.RESULTS} nor audit.json")
        with allow_uninstalled_extensions():
            checks = check_run(directory, job_path) if is_run else []
            if is_audit:
                from verifier.audit.checking import check_audit

                checks += [NamedCheck(*item) for item in check_audit(directory, job_path)]
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OSError) as error:
        raise InputError(f"{directory}: its records are damaged: {error!r}") from error
    if not checks:
        raise InputError(f"{directory}: contains no verdict to check")
    return checks
