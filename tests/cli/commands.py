import contextlib
import io
from unittest import mock

from adaroll_jax.cli.main import main


def without_pictures():
    """For a report whose charts nothing looks at. They are still plotted, but not rendered."""
    from matplotlib.figure import Figure

    class Unrendered(Figure):
        def savefig(self, file, **_):
            file.write(b"<svg/>")

    return mock.patch("adaroll_jax.study.report.Figure", Unrendered)


def adaroll(*words):
    """The exit status, standard output and standard error."""
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = main(list(map(str, words)))
    return status, output.getvalue(), errors.getvalue()
