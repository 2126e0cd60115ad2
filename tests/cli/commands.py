import contextlib
import io

from adaroll_jax.cli.main import main


def adaroll(*words):
    """The exit status, standard output and standard error."""
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = main(list(map(str, words)))
    return status, output.getvalue(), errors.getvalue()
