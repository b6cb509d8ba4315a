"""Re-checks a certificate. Nothing here imports a solver or the search."""

import os
from pathlib import Path

from verifier.checker.certificate import Check, check_certificate
from verifier.errors import InputError
from verifier.files import read_bytes
from verifier.numerics.jit import report_compilation
from verifier.packing import MAX_BYTES
from verifier.spec.loading import PropertySource, get_property_file, load_property
from verifier.spec.query import Networks, bind_query


def check(certificate: str | os.PathLike[str], network: Networks, query: PropertySource) -> Check:
    """Check whether the file `certificate` proves its verdict for `network` and `query`."""
    data = read_bytes(Path(certificate), MAX_BYTES)
    bound_query = bind_query(load_property(query), network)
    try:
        with report_compilation():
            return check_certificate(data, bound_query, get_property_file(query))
    except InputError as error:
        raise InputError(f"{certificate}: {error}") from error
